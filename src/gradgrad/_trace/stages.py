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
from gradgrad._torch.tracing import as_they_were, recordable, version, without_autocast
from gradgrad._trace.recorder import Recorder
from gradgrad._trace.refusal import Untraceable


class Session:
    """A recorder, and the state in which the traced function left the real tensors that it read."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._tensors = list(recorder.captured.values())
        self._states = [(version(t), t.requires_grad) for t in self._tensors]
        self._forms = [(t.shape, t.dtype, t.device) for t in self._tensors]

    @contextmanager
    def resumed(self) -> Iterator[None]:
        recorder = self.recorder
        if self._forms != [(t.shape, t.dtype, t.device) for t in self._tensors]:
            raise Untraceable(
                "read a tensor whose shape, dtype or device has changed since",
                "Move the model before the first call, or compile the function again.",
            )
        held = {memory: memory.ref for memory in recorder.written}
        captured = len(recorder.captured)
        recorder.refusals.clear()
        with (
            torch.inference_mode(False),
            without_autocast(),
            recordable(),
            as_they_were(self._tensors, self._states),
            recorder,
        ):
            yield
        if recorder.refusals:
            raise recorder.refusals[0]
        if len(recorder.captured) != captured:
            raise Untraceable("reads, in a backward pass, a tensor that the forward pass did not")
        if any(held.get(memory) is not memory.ref for memory in recorder.written):
            raise Untraceable("changes a tensor in place during the backward pass")


@dataclass(eq=False)
class Stage:
    """`inputs` has the traced tensor, if there is one, that stands for each of `values`.

    A random draw is an extra result of the stage that makes it, and an input of its derivatives.
    """

    session: Session
    inputs: list[Tensor | None]
    values: list[Value]
    outputs: Sequence[Tensor | None]
    results: list[Value]
    effects: list[Node]

    def draws(self) -> list[Value]:
        return [value for node in self.effects for value in node.results if value]

    def graph(self, results: Sequence[Value], effects: Sequence[Node] = ()) -> Graph:
        return self.session.recorder.tape.graph(self.values, results, [*self.effects, *effects])

    def derivative(
        self, seeded: Sequence[int], wanted: Sequence[int], *, again: bool, unit: bool = False
    ) -> "tuple[Stage, list[int]]":
        """The stage from seeds for the outputs `seeded` to the gradients of the inputs `wanted`.

        Also gives those of `wanted` that the seeds reach. With `again` the new stage can itself be
        differentiated. With `unit` the seeds are ones, and are not inputs.
        """
        recorder = self.session.recorder
        outputs = [y for i in seeded if (y := self.outputs[i]) is not None]
        start = len(recorder.effects)
        with self.session.resumed():
            seeds = [
                torch.ones_like(y) if unit else recorder.placeholder(y.shape, y.dtype, y.device)
                for y in outputs
            ]
            given = [] if unit else [seed.requires_grad_(again) for seed in seeds]
            values = [*self.values, *self.draws(), *map(recorder.value_of, given)]
            targets = [t for i in wanted if (t := self.inputs[i]) is not None]
            gradients = targets and torch.autograd.grad(
                outputs, targets, seeds, retain_graph=True, create_graph=again, allow_unused=True
            )
            reached = [i for i, g in zip(wanted, gradients, strict=True) if g is not None]
            found = [g for g in gradients if g is not None]
            results = [recorder.value_of(g) for g in found]
        inputs = [*self.inputs, *(None for _ in self.draws()), *given]
        stage = Stage(self.session, inputs, values, found, results, recorder.effects[start:])
        return stage, reached
