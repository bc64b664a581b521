"""Graphs as callables, and a key that tells when two graphs are the same program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._backend.backends import build
from gradgrad._backend.program import Program
from gradgrad._backend.prune import prune
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Graph, Value
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.tracing import traceable, without_autocast
from gradgrad._trace.calls import CallMode
from gradgrad._trace.tracer import Tracer


class Part:
    """The part of `graph` that gives `outputs`. It is compiled when it is first called."""

    def __init__(self, graph: Graph, outputs: Sequence[Value], *, compiled: bool) -> None:
        self.graph, self._compiled = prune(replace(graph, outputs=list(outputs))), compiled

    @cached_property
    def _program(self) -> Program:
        return build(self.graph, "auto") if self._compiled else Replay(self.graph)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_function_modes(), torch.no_grad(), without_autocast():
            return self._program(inputs, ())


def traced(function: Callable[..., Any], examples: Sequence[Tensor], *, compiled: bool) -> Part:
    """A pure function of tensors, for arguments of the examples' shapes."""
    tracer = Tracer()
    stand_ins = [tracer.placeholder(x.shape, x.dtype, x.device) for x in examples]
    inputs = [*map(tracer.value_of, stand_ins)]
    with traceable(), tracer, CallMode(tracer), higher_order():
        outputs = tensors_in(function(*stand_ins))
    results = [*map(tracer.value_of, outputs)]
    tracer.tape.constants |= tracer.captured
    graph = tracer.tape.graph(inputs, results, tracer.effects)
    return Part(graph, graph.outputs, compiled=compiled)


def zeros_for(value: Value, axis: int = -1, length: int | None = None) -> Tensor:
    """Zeros like `value`; with `length`, like that many of its slices along `axis`."""
    shape = [int(size) for i, size in enumerate(value.shape) if i != axis]
    zero = torch.zeros((), dtype=value.dtype, device=value.device)
    return zero.expand(shape if length is None else [length, *shape])


def structure(graph: Graph) -> tuple[Any, ...]:
    """All of a graph but the data of its inputs, in a form that can be hashed."""
    numbers: dict[Value, int] = {}

    def described(item: Any) -> Any:
        if isinstance(item, Value):
            if item in numbers:
                return (numbers[item],)
            numbers[item] = len(numbers)
            data = graph.constants.get(item)
            held = None if data is None else repr(data.tolist())
            return item.shape, item.dtype, item.device, item.order, held
        if isinstance(item, list | tuple):
            return "list", *map(described, item)
        return repr(item)  # 1, 1.0 and True are equal to Python.

    inputs = described(graph.inputs)
    nodes = [
        (node.op, described((node.args, [*node.kwargs.items()], node.results)))
        for node in graph.nodes
    ]
    return inputs, *nodes, described(graph.outputs)
