"""PyTorch's symbolic sizes, with a memory.

Autograd asks the same few questions about the same few sizes at every node, and sympy takes up to
a millisecond over each. Here each size is one object, which answers each question once.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ARITHMETIC = (
    *("add", "sub", "mul", "mod", "int_floordiv", "int_truediv", "float_truediv", "neg"),
    *("eq", "ne", "gt", "lt", "le", "ge", "and_", "or_", "sym_not", "sym_min", "sym_max"),
    "sym_float",
)
_LAYOUT_QUESTIONS = (
    *("is_contiguous", "is_non_overlapping_and_dense"),
    *("is_channels_last_contiguous_2d", "is_channels_last_contiguous_3d"),
    *("is_channels_last_strides_2d", "is_channels_last_strides_3d"),
)
# The first answer to one of these records the condition under which it stays true.
DECISIONS = (
    *("guard_bool", "guard_int", "expect_true", "guard_or_false", "guard_or_true"),
    *("guard_size_oblivious", "statically_known_true"),
)


class CachingSymNode(SymNode):
    answers: dict[Any, Any]
    sizes: "Sizes"

    def maybe_as_int(self) -> int | None:
        expr = self.expr
        return int(expr) if expr.is_Integer else None


def _remember(name: str, key: Callable[..., Any]) -> None:
    method: Any = getattr(SymNode, name, None)

    def remembered(self: CachingSymNode, *args: Any) -> Any:
        question = name, key(*args)
        known = self.answers.get(question)
        if known is None:
            answer = method(self, *args)
            if isinstance(answer, SymNode):
                answer = self.sizes.unique(answer)
            # Holding the arguments keeps their `id`s their own.
            known = self.answers[question] = answer, args
        return known[0]

    if method is not None:
        setattr(CachingSymNode, name, remembered)


for _name in _ARITHMETIC:
    _remember(_name, lambda other=None: id(other))
for _name in _LAYOUT_QUESTIONS:
    _remember(_name, lambda sizes, strides: (*map(id, sizes), *map(id, strides)))
for _name in DECISIONS:
    _remember(_name, lambda *source_line: None)
for _name in ("wrap_int", "wrap_bool"):
    _remember(_name, lambda number: number)


class _UnloggedShapeEnv(ShapeEnv):
    def _get_user_frame(self) -> None:
        """Only PyTorch's logs show this, and the first search imports most of its compiler."""


class Sizes:
    """The symbolic sizes of one trace, and what the trace has assumed about them."""

    def __init__(self) -> None:
        self.symbols: dict[sympy.Symbol, int] = {}
        self._nodes: dict[Any, CachingSymNode] = {}
        self._products: dict[tuple[int, tuple[sympy.Symbol, ...]], Any] = {}

    @cached_property
    def env(self) -> ShapeEnv:
        return _UnloggedShapeEnv(duck_shape=False)

    def product(self, factor: int, symbols: tuple[sympy.Symbol, ...]) -> Any:
        if (key := (factor, symbols)) not in self._products:
            self._products[key] = self.symbolic(sympy.Mul(factor, *symbols))
        return self._products[key]

    def new(self, traced: int) -> torch.SymInt:
        """A size that may be any number from 2 up, and is `traced` in this call."""
        source = ConstantSource(f"size{len(self.symbols)}")
        symbol = self.env.create_symbol(traced, source, DimDynamic.DYNAMIC)
        self.symbols[symbol] = traced
        return self.settled(self.env.create_symintnode(symbol, hint=traced))

    def unique(self, node: Any) -> CachingSymNode:
        key = node.expr, node.pytype, node.constant is None
        if key not in self._nodes:
            twin = self._nodes[key] = CachingSymNode.__new__(CachingSymNode)
            vars(twin).update(vars(node), answers={}, sizes=self)
        return self._nodes[key]

    def settled(self, size: Any) -> Any:
        """`size` as a plain integer if it can only have one value by now."""
        if type(size) is int:
            return size
        fixed = size.node.maybe_as_int()
        return torch.SymInt(self.unique(size.node)) if fixed is None else fixed

    def symbolic(self, expr: Any) -> Any:
        """The size whose sympy form is `expr`."""
        if type(expr) is int:
            return expr
        traced = expr.xreplace(self.symbols)
        hint = None if getattr(traced, "free_symbols", None) else int(traced)
        return self.settled(self.env.create_symintnode(expr, hint=hint))

    def resolved(self, expr: sympy.Basic) -> Any:
        """`expr` in the fewest symbols, or as a Python number if none is left."""
        expr = self.env.replace(expr)
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.free_symbols:
            return expr
        return int(expr) if expr.is_Integer else float(expr)

    def conditions(self) -> list[sympy.Basic]:
        """What must hold of `symbols`, besides being 2 or more, for the trace to be valid."""
        if "env" not in vars(self):
            return []
        resolved = (self.resolved(guard.expr) for guard in self.env.guards)
        return list(dict.fromkeys(condition for condition in resolved if condition is not True))

    def assumes_about_data(self) -> bool:
        """Whether a size that depends on data has been taken to equal some other size."""
        asserts = (a.expr for group in self.env.deferred_runtime_asserts.values() for a in group)
        return any(symbol not in self.symbols for symbol in self.env.replacements) or any(
            isinstance(self.resolved(expr), sympy.Eq) for expr in asserts
        )


def expression(size: Any) -> Any:
    """The sympy form of a symbolic number. Anything else comes back as it is."""
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def traced_value(size: Any, unknown: int = 1 << 20) -> int:
    """What `size` is in the traced call. Asking assumes nothing."""
    hint = size if type(size) is int else size.node.hint
    return unknown if hint is None else hint
