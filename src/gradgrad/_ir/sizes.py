"""Arithmetic on sizes. Results are canonical, so `==` compares them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import sympy

from gradgrad._ir.graph import Size


@lru_cache(maxsize=8192)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def canonical(size: Size) -> Size:
    return size if isinstance(size, int) else _expanded(size)


def product(sizes: Iterable[Size]) -> Size:
    return canonical(math.prod(sizes))


@lru_cache(maxsize=8192)
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a whole number for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    if size == divisor:
        return 1
    ratio = sympy.factor_terms(size) / sympy.factor_terms(divisor)
    # SymPy writes (n - 1) / 2 as n/2 - 1/2, a sum whose `denom` is 1.
    return canonical(ratio) if ratio.as_numer_denom()[1] == 1 else None


def row_major(shape: Sequence[Size], unit: Size = 1) -> list[Size]:
    """The strides of a dense array whose last axis has stride `unit`."""
    strides = []
    for extent in reversed(shape):
        strides.append(unit)
        unit = canonical(unit * extent)
    return strides[::-1]


class Estimate:
    """Typical values of sizes. They steer speed alone: a plan is right at any size."""

    def __init__(self, symbols: Mapping[sympy.Symbol, int]) -> None:
        self._symbols = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
        self._known: dict[sympy.Expr, int] = {}

    def __call__(self, *sizes: Size) -> int:
        """The product of `sizes`."""
        total = 1
        for size in sizes:
            if not isinstance(size, int):
                if size not in self._known:
                    self._known[size] = int(size.xreplace(self._symbols))
                size = self._known[size]
            total *= size
        return total
