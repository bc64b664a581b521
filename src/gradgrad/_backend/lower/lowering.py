"""Walks a traced graph, and lowers each node by its rule or leaves it to PyTorch."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from gradgrad._backend.lower import (  # noqa: F401  (the rules)
    convolutions,
    elementwise,
    indexing,
    linalg,
    pooling,
    reductions,
)
from gradgrad._backend.lower.arrays import Array
from gradgrad._backend.lower.builder import DTYPES, FLOATS, Builder, Limits, source_of, source_view
from gradgrad._backend.lower.rules import RULES, Result
from gradgrad._backend.lower.validity import IS_VALID
from gradgrad._backend.lower.views import View, broadcast_dim, view_of
from gradgrad._ir.graph import Graph, Loop, Node, Value, is_random, map_values
from gradgrad._ir.location import at_line
from gradgrad._ir.primitives import STILL, Call, Carry, Map, Op, Read, Reduce, Unsupported
from gradgrad._ir.sizes import Estimate, canonical
from gradgrad._torch.schemas import schema_arguments


@dataclass
class Lowered:
    inputs: list[View]
    constants: dict[Op, torch.Tensor]
    outputs: list[View]
    effects: list[Op]
    nonnegative: set[sympy.Expr]


def lower(
    graph: Graph, estimate: Estimate, limits: Limits, python_loops: Collection[Node] = ()
) -> Lowered:
    lowering = _Lowering(Builder(estimate, limits), python_loops)
    inputs = [source_view(source_of(value)) for value in graph.inputs]
    outputs = lowering.walk(graph, inputs)
    builder = lowering.builder
    return Lowered(inputs, builder.constants, outputs, lowering.effects, builder.nonnegative)


def is_host_scalar(value: Value) -> bool:
    """Whether `value` is one number on the CPU, which PyTorch takes beside any device's tensors."""
    return not value.shape and value.device.type == "cpu"


class _Lowering:
    def __init__(self, builder: Builder, python_loops: Collection[Node]) -> None:
        self.builder = builder
        self.python_loops = python_loops
        self.effects: list[Op] = []
        self._last_draw: Call | None = None

    def walk(self, graph: Graph, inputs: Sequence[View]) -> list[View]:
        views = dict(zip(graph.inputs, inputs, strict=True))
        for value, tensor in graph.constants.items():
            views[value] = self._constant(value, tensor)
        for node in graph.nodes:
            try:
                with at_line(node.where):
                    results = self._lowered(node, views)
            except Unsupported:
                if self.builder.length != 1:
                    raise
                results = self._called(node, views)
            views.update(zip(filter(None, node.results), results, strict=True))
        return [views[value] for value in graph.outputs]

    def _constant(self, value: Value, tensor: torch.Tensor) -> View:
        if self._is_plain(value) and tensor.numel() == 1:
            return self.builder.number(tensor.item(), value.dtype).expand(value.shape)
        view = source_view(source_of(value))
        self.builder.constants[view.base] = tensor
        return view

    def _is_plain(self, value: Value) -> bool:
        is_here = value.device == self.builder.limits.device or is_host_scalar(value)
        if value.dtype not in DTYPES or not is_here:
            return False
        for extent in value.shape:
            if not isinstance(extent, int):
                self.builder.assume_nonnegative(extent - 1)
        return 0 not in value.shape

    def _lowered(self, node: Node, views: dict[Value, View]) -> list[View]:
        values = [value for value in node.results if value]
        if not values or not all(map(self._is_plain, (*node.reads(), *values))):
            raise Unsupported
        if any(value.device != self.builder.limits.device for value in values):
            raise Unsupported
        if isinstance(node.op, Loop):
            return self._inlined(node, *map_values(views.__getitem__, node.args))
        if (rule := RULES.get(str(node.op))) is None:
            raise Unsupported
        shapes = [tuple(map(canonical, value.shape)) for value in values]
        arguments = map_values(
            lambda value: Array(self.builder, views[value]),
            schema_arguments(node.op, node.args, node.kwargs),
        )
        if any(isinstance(a, torch.layout) and a != torch.strided for a in arguments):
            raise Unsupported
        result = Result(self.builder, shapes, values[0].dtype)
        if (is_valid := IS_VALID.get(str(node.op))) and not is_valid(result, *arguments):
            raise Unsupported
        arrays = rule(result, *arguments)
        arrays = arrays if isinstance(arrays, list) else [arrays]
        results = [array.to(value.dtype).view for array, value in zip(arrays, values, strict=True)]
        return [v if v.shape == s else v.reshape(s) for v, s in zip(results, shapes, strict=True)]

    def _called(self, node: Node, views: dict[Value, View]) -> list[View]:
        random = is_random(node)
        operands = {value: views[value] for value in node.reads()}
        call = self.builder.call(node, operands, self._last_draw if random else None)
        call.where = node.where
        if random:
            self._last_draw = call
        if not any(node.results):
            self.effects.append(call)
        return [source_view(source) for source in call.results if source]

    def _inlined(
        self, node: Node, firsts: list[View], xs: list[View], invariants: list[View], length: Any
    ) -> list[View]:
        """The body of a loop, lowered for all steps at once.

        What does not feed a carry is then an ordinary op over time, outside the loop.
        """
        builder, body, length = self.builder, node.op.body, canonical(length)
        if (
            node.op.recompute
            or node in self.python_loops
            or builder.length != 1
            or length in (0, 1)
        ):
            raise Unsupported
        builder.assume_nonnegative(length - 1)
        totals = _running_totals(body, len(firsts))
        xs = [builder.one_factor(x, 0) for x in xs]
        xs = [x.with_dims(x.dims) for x in xs]
        carries = [
            builder.number(0, first.dtype).expand(first.shape)
            if i in totals
            else _carry(node, first, length)
            for i, first in enumerate(firsts)
        ]
        builder.length, builder.carries = length, len(firsts) > len(totals)
        try:
            outputs = self.walk(body, [*carries, *xs, *invariants])
            lasts = []
            for i, (first, carry, after) in enumerate(zip(firsts, carries, outputs, strict=False)):
                if i in totals:
                    lasts.append(builder.map("add", [first, self._over_time(after)], first.dtype))
                    continue
                carry.base.reads = (self._carry_read(first), self._carry_read(after))
                stacked = _stacked(after, length).narrow(0, 0 if node.op.reverse else length - 1, 1)
                lasts.append(stacked._replace(dims=stacked.dims[1:]))
        finally:
            builder.length, builder.carries = 1, False
        return lasts + [_stacked(y, length) for y in outputs[len(firsts) :]]

    def _carry_read(self, view: View) -> Read:
        for axis in range(len(view.dims)):
            view = self.builder.one_factor(view, axis)
        steps = [
            view.time[0].step if view.time else STILL,
            *(dim[0].step for dim in view.dims if dim),
        ]
        return Read(view.base, tuple(steps), view.starts)

    def _over_time(self, view: View) -> View:
        """The sum over all steps, taken term by term so that each product absorbs its own."""
        builder, op = self.builder, view.base
        if not view.time:
            return builder.map("mul", [view, builder.number(builder.length, op.dtype)], op.dtype)
        if (
            isinstance(op, Map)
            and op.function == "add"
            and any(isinstance(n, Reduce) for n in op.needs())
        ):
            return builder.map(
                "add", [self._over_time(view.through(r)) for r in op.reads], op.dtype
            )
        return builder.reduce("add", [view], (), over_time=True)


def _carry(node: Node, first: View, length: Any) -> View:
    shape = (length, *first.shape)
    view = view_of(
        Carry(shape=tuple(n for n in shape if n != 1), dtype=first.dtype, loop=node), shape
    )
    return view.with_dims(view.dims)


def _stacked(view: View, length: Any) -> View:
    return view._replace(dims=(view.time or broadcast_dim(length), *view.dims), time=())


def _running_totals(body: Graph, count: int) -> set[int]:
    """The carries that are only ever added to."""
    uses = Counter([*(value for node in body.nodes for value in node.reads()), *body.outputs])
    sums = {
        value: node.results[0]
        for node in body.nodes
        if node.op is torch.ops.aten.add.Tensor and not node.kwargs
        for value in node.reads()
    }
    totals = set()
    for i, carry in enumerate(body.inputs[:count]):
        value: Value | None = carry
        while value in sums and uses[value] == 1:
            value = sums[value]
        if value is body.outputs[i] and uses[value] == 1 and carry.dtype in FLOATS:
            totals.add(i)
    return totals
