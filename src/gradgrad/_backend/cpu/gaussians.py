"""Gaussian bases, carried in float64 as far as the products that they feed.

A basis such as `exp(-(distance - centres) ** 2)` has tails in float32's subnormal range, and
Intel's processors take about a hundred cycles for each multiplication of such a number. Flushing
them to zero would change results. In float64 they are ordinary numbers, and only more precise.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from gradgrad._backend.prune import prune
from gradgrad._ir.graph import Graph, Node, Value, map_values

aten = torch.ops.aten

_SCALINGS = frozenset({aten.mul, aten.div, aten.neg})
_VIEWS = frozenset({aten.t, aten.transpose, aten.reshape, aten.expand, aten.alias, aten.detach})
_SUMS = frozenset({aten.add, aten.sub})
_PRODUCTS = frozenset({aten.mm, aten.addmm, aten.bmm})
# The exponent is a square of a difference, with at most a few factors and terms around it.
_ON_THE_WAY, _DEPTH = _SCALINGS | _SUMS | _VIEWS, 4
_MOST_CENTRES = 128


def with_wide_gaussians(graph: Graph) -> Graph:
    promoter = _Promoter()
    for node in graph.nodes:
        promoter.add(node)
    return prune(replace(graph, nodes=promoter.nodes)) if promoter.has_met_a_product else graph


def _kind(node: Node | None) -> Any:
    return getattr(node and node.op, "overloadpacket", None)


class _Promoter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.has_met_a_product = False
        self._makers: dict[Value | None, Node] = {}
        self._tiny: dict[Value, Value] = {}  # The float64 form of each value that has such tails.

    def add(self, node: Node) -> None:
        self._makers.update(dict.fromkeys(node.results, node))
        result = node.results[0] if len(node.results) == 1 else None
        if result is None or result.dtype is not torch.float32 or node.kwargs.get("dtype"):
            self.nodes.append(node)
        elif self._is_basis(node, result) or self._keeps_tails(node, result):
            self._tiny[result] = self._in_float64(node, result)
        elif _kind(node) in _PRODUCTS and any(x in self._tiny for x in node.reads()):
            self.has_met_a_product = True
            self._in_float64(node, result)
        else:
            self.nodes.append(node)

    def _is_basis(self, node: Node, result: Value) -> bool:
        if node.op is not aten.exp.default or len(result.shape) < 2:
            return False
        is_narrow = isinstance(result.shape[-1], int) and result.shape[-1] <= _MOST_CENTRES
        return is_narrow and self._has_a_square(node.args[0], _DEPTH)

    def _has_a_square(self, x: Value, depth: int) -> bool:
        if (node := self._makers.get(x)) is None or not depth:
            return False
        kind, reads = _kind(node), node.reads()
        is_square = node.args[1] == 2 if kind is aten.pow else kind is aten.mul and len(reads) == 2
        if is_square and all(self._is_from_centres(each, _DEPTH) for each in reads):
            return True
        return kind in _ON_THE_WAY and any(self._has_a_square(each, depth - 1) for each in reads)

    def _is_from_centres(self, x: Value, depth: int) -> bool:
        """Whether `x` is one number for each row, minus several. An activation's input is not."""
        if (node := self._makers.get(x)) is None or not depth or _kind(node) not in _ON_THE_WAY:
            return False
        if _kind(node) in _SUMS:
            return sum(each.shape[-1:] == (1,) for each in node.reads()) == 1
        return any(self._is_from_centres(each, depth - 1) for each in node.reads())

    def _keeps_tails(self, node: Node, result: Value) -> bool:
        if not (tiny := [x for x in node.reads() if x in self._tiny]):
            return False
        if _kind(node) is aten.sum:  # The basis may yet be divided by it.
            return True
        if math.prod(result.shape) not in [math.prod(x.shape) for x in tiny]:
            return False
        if _kind(node) in _SUMS:
            return len(tiny) == 2
        return _kind(node) in _VIEWS or (_kind(node) in _SCALINGS and not node.kwargs)

    def _in_float64(self, node: Node, result: Value) -> Value:
        """The float32 result is made too, and is pruned if nothing reads it."""

        def operand(x: Value) -> Value:
            if x in self._tiny or x.dtype is not torch.float32:
                return self._tiny.get(x, x)
            return self._cast(x, replace(x, dtype=torch.float64))

        args, wide = map_values(operand, node.args), replace(result, dtype=torch.float64)
        self.nodes.append(Node(node.op, args, node.kwargs, (wide,), node.where))
        self._cast(wide, result)
        return wide

    def _cast(self, x: Value, result: Value) -> Value:
        self.nodes.append(Node(aten._to_copy.default, (x,), {"dtype": result.dtype}, (result,)))
        return result
