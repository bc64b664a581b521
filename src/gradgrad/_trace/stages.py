"""A traced function and its derivatives, each a stage from tensors to tensors.

The stand-ins keep their autograd graph, which holds no data. So the derivative of any stage can be
traced when it is first asked for, by autograd itself, without running the user's function again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgrad._ir.graph import Graph, Node, Value
from gradgrad._torch.tracing import traceable, without_autocast
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.tracer import Tracer


@contextmanager
def _resumed(tracer: Tracer) -> Iterator[None]:
    """More tracing, which may neither read a new tensor nor write to an input."""
    held = {memory: memory.ref for memory in tracer.written}
    captured = len(tracer.captured)
    tracer.refusals.clear()
    with torch.inference_mode(False), without_autocast(), traceable(), tracer:
        yield
    if tracer.refusals:
        raise tracer.refusals[0].copy()
    if len(tracer.captured) != captured:
        raise Untraceable("reads, in a backward pass, a tensor that the forward pass did not")
    if any(held.get(memory) is not memory.ref for memory in tracer.written):
        raise Untraceable("changes a tensor in place during the backward pass")


@dataclass(eq=False)
class TracedStage:
    """`inputs` has the traced tensor, if there is one, that stands for each of `values`.

    A derivative's graph computes the function again, so the function must make no random draw.
    """

    tracer: Tracer
    inputs: list[Tensor | None]
    values: list[Value]
    outputs: Sequence[Tensor | None]
    results: list[Value]
    effects: list[Node]

    def graph(self, results: Sequence[Value], effects: Sequence[Node] = ()) -> Graph:
        return self.tracer.tape.graph(self.values, results, [*self.effects, *effects])

    def derivative(
        self, seeded: Sequence[int], wanted: Sequence[int], *, again: bool, unit: bool = False
    ) -> "tuple[TracedStage, list[int]]":
        """The stage from seeds for the outputs `seeded` to the gradients of the inputs `wanted`.

        Also gives those of `wanted` that the seeds reach. With `again` the new stage can itself be
        differentiated. With `unit` the seeds are ones, and are not inputs.
        """
        tracer = self.tracer
        outputs = [y for i in seeded if (y := self.outputs[i]) is not None]
        start = len(tracer.effects)
        with _resumed(tracer):
            seeds = [
                torch.ones_like(y) if unit else tracer.placeholder(y.shape, y.dtype, y.device)
                for y in outputs
            ]
            given = [] if unit else [seed.requires_grad_(again) for seed in seeds]
            values = [*self.values, *map(tracer.value_of, given)]
            targets = [t for i in wanted if (t := self.inputs[i]) is not None]
            gradients = targets and torch.autograd.grad(
                outputs, targets, seeds, retain_graph=True, create_graph=again, allow_unused=True
            )
            reached = [i for i, g in zip(wanted, gradients, strict=True) if g is not None]
            found = [g for g in gradients if g is not None]
            results = [tracer.value_of(g) for g in found]
        inputs = [*self.inputs, *given]
        stage = TracedStage(tracer, inputs, values, found, results, tracer.effects[start:])
        return stage, reached
