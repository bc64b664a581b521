"""Views with arithmetic operators, so that rules read like their formulas."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradgrad._backend.lower.builder import FLOATS, INTEGERS, Builder
from gradgrad._backend.lower.views import View
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Number, Unsupported

_COMPARISONS = ("lt", "le", "eq", "ne")
_FOR_INTEGERS = ("add", "sub", "mul", "neg", *_COMPARISONS)
_FOR_BOOLEANS = ("and", "or", "xor", "eq", "ne")
_ALLOWED = {**dict.fromkeys(INTEGERS, _FOR_INTEGERS), torch.bool: _FOR_BOOLEANS}


def _binary(function: str, swapped: bool = False) -> Callable[["Array", Any], "Array"]:
    def method(self: "Array", other: Any) -> "Array":
        return self.like(other).apply(function, self) if swapped else self.apply(function, other)

    return method


@dataclass(frozen=True, eq=False)
class Array:
    builder: Builder
    view: View

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.view.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @property
    def rank(self) -> int:
        return len(self.view.dims)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def seen(self, view: View) -> "Array":
        return Array(self.builder, view)

    def permute(self, order: Sequence[int]) -> "Array":
        return self.seen(self.view.permute(order))

    def like(self, other: Any) -> "Array":
        """`other`, an array or a number, in this array's dtype."""
        if isinstance(other, Array):
            return other.to(self.dtype)
        return self.seen(self.builder.number(other, self.dtype))

    def to(self, dtype: torch.dtype) -> "Array":
        if dtype == self.dtype:
            return self
        if isinstance(self.view.base, Number):
            return self.seen(self.builder.number(self.view.base.value, dtype).expand(self.shape))
        if dtype == torch.bool:
            return self.ne(0)
        if self.dtype in FLOATS and dtype not in FLOATS:
            raise Unsupported  # out of range, the result is each processor's own
        return self.seen(self.builder.map("cast", [self.view], dtype))

    def apply(self, function: str, *others: Any) -> "Array":
        allowed = _ALLOWED.get(self.dtype)
        if function not in allowed if allowed else function in _FOR_BOOLEANS[:3]:
            raise Unsupported
        views = [self.view, *(self.like(other).view for other in others)]
        dtype = torch.bool if function in _COMPARISONS else self.dtype
        return self.seen(self.builder.map(function, views, dtype))

    def reduce(
        self, function: str, axes: Collection[int], *, times: "Array | None" = None
    ) -> "Array":
        """Combined over `axes`, which keep a length of 1."""
        if self.dtype not in FLOATS:
            raise Unsupported
        views = [self.view] if times is None else [self.view, self.like(times).view]
        return self.seen(self.builder.reduce(function, views, axes))

    def __neg__(self) -> "Array":
        return self.apply("neg")

    def __invert__(self) -> "Array":
        return self.apply("xor", True)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    __and__, __or__ = _binary("and"), _binary("or")
    eq, ne = _binary("eq"), _binary("ne")


def where(condition: Array, chosen: Any, otherwise: Any) -> Array:
    """At least one of `chosen` and `otherwise` is an array; the first gives the dtype."""
    model = chosen if isinstance(chosen, Array) else otherwise
    views = [condition.to(torch.bool).view, model.like(chosen).view, model.like(otherwise).view]
    return model.seen(model.builder.map("where", views, model.dtype))
