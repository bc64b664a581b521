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
from gradgrad._torch.tracing import recordable, without_autocast
from gradgrad._trace.recorder import Recorder
from gradgrad._trace.refusal import Untraceable


@contextmanager
def _resumed(recorder: Recorder) -> Iterator[None]:
    """More tracing, which may neither read a new tensor nor write to an input."""
    held = {memory: memory.ref for memory in recorder.written}
    captured = len(recorder.captured)
    recorder.refusals.clear()
    with torch.inference_mode(False), without_autocast(), recordable(), recorder:
        yield
    if recorder.refusals:
        raise recorder.refusals[0].copy()
    if len(recorder.captured) != captured:
        raise Untraceable("reads, in a backward pass, a tensor that the forward pass did not")
    if any(held.get(memory) is not memory.ref for memory in recorder.written):
        raise Untraceable("changes a tensor in place during the backward pass")


@dataclass(eq=False)
class TracedStage:
    """`inputs` has the traced tensor, if there is one, that stands for each of `values`.

    A derivative's graph computes the function again, so the function must make no random draw.
    """

    recorder: Recorder
    inputs: list[Tensor | None]
    values: list[Value]
    outputs: Sequence[Tensor | None]
    results: list[Value]
    effects: list[Node]

    def graph(self, results: Sequence[Value], effects: Sequence[Node] = ()) -> Graph:
        return self.recorder.tape.graph(self.values, results, [*self.effects, *effects])

    def derivative(
        self, seeded: Sequence[int], wanted: Sequence[int], *, again: bool, unit: bool = False
    ) -> "tuple[TracedStage, list[int]]":
        """The stage from seeds for the outputs `seeded` to the gradients of the inputs `wanted`.

        Also gives those of `wanted` that the seeds reach. With `again` the new stage can itself be
        differentiated. With `unit` the seeds are ones, and are not inputs.
        """
        recorder = self.recorder
        outputs = [y for i in seeded if (y := self.outputs[i]) is not None]
        start = len(recorder.effects)
        with _resumed(recorder):
            seeds = [
                torch.ones_like(y) if unit else recorder.placeholder(y.shape, y.dtype, y.device)
                for y in outputs
            ]
            given = [] if unit else [seed.requires_grad_(again) for seed in seeds]
            values = [*self.values, *map(recorder.value_of, given)]
            targets = [t for i in wanted if (t := self.inputs[i]) is not None]
            gradients = targets and torch.autograd.grad(
                outputs, targets, seeds, retain_graph=True, create_graph=again, allow_unused=True
            )
            reached = [i for i, g in zip(wanted, gradients, strict=True) if g is not None]
            found = [g for g in gradients if g is not None]
            results = [recorder.value_of(g) for g in found]
        inputs = [*self.inputs, *given]
        stage = TracedStage(recorder, inputs, values, found, results, recorder.effects[start:])
        return stage, reached
