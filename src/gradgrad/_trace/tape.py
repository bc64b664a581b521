"""The growing list of functional nodes, and the graphs that are cut from it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from gradgrad._ir.dump import DUMPED
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._ir.liveness import needed
from gradgrad._torch.schemas import schema
from gradgrad._torch.standins import Shapes, TracedLayout
from gradgrad._torch.symbolic import SYMBOLIC, expression
from gradgrad._trace.lines import SourceLines

aten = torch.ops.aten

# A back end picks its own strides, so nodes must not depend on the traced ones or on lazy bits.
_RECORDED_AS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._conj.default: aten._conj_physical.default,
    aten._neg_view.default: aten.neg.default,
    aten._efficientzerotensor.default: aten.zeros.default,
}


class Ref(NamedTuple):
    """A value on the tape, with the layout that the traced function sees."""

    value: Value
    layout: TracedLayout


def new_ref(layout: TracedLayout) -> Ref:
    return Ref(Value(layout.shape, layout.dtype, layout.device, layout.order), layout)


class Tape:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.nodes: list[Node] = []
        self.constants: dict[Value, Tensor] = {}
        self._lines = SourceLines() if DUMPED else None

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Record the functional `op`, with `Ref`s in place of tensors in arguments and result."""
        shapes = self.shapes
        key = op, signature(args), tuple(kwargs), signature(tuple(kwargs.values()))
        layouts = shapes.known.get(key)
        if layouts is None:
            described = {name: _layouts(item) for name, item in kwargs.items()}
            layouts = shapes.infer(op, _layouts(args), described)
            if not schema(op).shape_depends_on_data:
                shapes.known[key] = layouts
        if type(layouts) is bool:
            return layouts
        results: list[Value | None] = []
        refs = None if layouts is None else _refs(layouts, results)
        self.append(_RECORDED_AS.get(op, op), args, kwargs, results)
        return refs

    def append(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Value | None]
    ) -> None:
        named = {name: _recorded(item) for name, item in kwargs.items()}
        where = self._lines.next() if self._lines else None
        self.nodes.append(Node(op, _recorded(args), named, tuple(results), where))

    def graph(
        self, inputs: Sequence[Value], outputs: Sequence[Value], effects: Iterable[Node] = ()
    ) -> Graph:
        """The nodes that take `inputs` to `outputs`, and `effects`, in their final sizes."""
        nodes = needed(self.nodes, outputs, given=inputs, effects=effects)
        read = dict.fromkeys([*(value for node in nodes for value in node.reads()), *outputs])
        constants = {value: self.constants[value] for value in read if value in self.constants}
        sizes = self.shapes.sizes
        graph = _Resolver(sizes.resolved).graph(
            Graph(list(inputs), nodes, list(outputs), {}, constants)
        )
        graph.sizes = {s: n for s, n in sizes.symbols.items() if sizes.resolved(s) == s}
        return graph


class _Resolver:
    """Copies a graph, with every size in the fewest symbols."""

    def __init__(self, resolved: Any) -> None:
        self._resolved = resolved
        self._copies: dict[Any, Any] = {}

    def graph(self, graph: Graph) -> Graph:
        copy = self._copy
        nodes = [
            Node(copy(node.op), copy(node.args), copy(node.kwargs), copy(node.results), node.where)
            for node in graph.nodes
        ]
        constants = {copy(value): tensor for value, tensor in graph.constants.items()}
        return Graph(copy(graph.inputs), nodes, copy(graph.outputs), {}, constants)

    def _copy(self, item: Any) -> Any:
        kind = type(item)
        if kind is list or kind is tuple:
            return kind(map(self._copy, item))
        if kind is dict:
            return {name: self._copy(part) for name, part in item.items()}
        if kind is Loop:
            return replace(item, body=_Resolver(self._resolved).graph(item.body))
        if kind is not Value and not isinstance(item, sympy.Basic):
            return item
        if item not in self._copies:
            self._copies[item] = (
                Value(self._copy(item.shape), item.dtype, item.device, item.order)
                if kind is Value
                else self._resolved(item)
            )
        return self._copies[item]


def signature(item: Any) -> Any:
    """All of an argument but its data, as a key."""
    kind = type(item)
    if kind is Ref:
        return item.layout
    if kind is list or kind is tuple:
        return tuple(map(signature, item))
    if kind is int:
        return item
    return kind, expression(item)


def _layouts(item: Any) -> Any:
    kind = type(item)
    if kind is Ref:
        return item.layout
    return kind(map(_layouts, item)) if kind is list or kind is tuple else item


def _recorded(item: Any) -> Any:
    kind = type(item)
    if kind is Ref:
        return item.value
    if kind is list or kind is tuple:
        return kind(map(_recorded, item))
    return expression(item) if kind in SYMBOLIC else item


def _refs(layouts: Any, results: list[Value | None]) -> Any:
    if type(layouts) is TracedLayout:
        ref = new_ref(layouts)
        results.append(ref.value)
        return ref
    if isinstance(layouts, list | tuple):
        return type(layouts)(_refs(item, results) for item in layouts)
    results.append(None)
    return layouts
