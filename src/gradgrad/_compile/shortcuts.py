"""Skipping a compiled function's Python, where a real call has proved that it adds nothing.

The proof has three parts. All state that the function can reach is of kinds that are understood.
That state was the same after the call as before. And all of its tensor work was one program.
"""

from collections.abc import Callable
from itertools import repeat
from typing import Any

from torch import Tensor

from gradgrad._autodiff.registry import TWINS, registry_version
from gradgrad._compile.programs import Built
from gradgrad._compile.realising import Handover
from gradgrad._compile.relatives import Relatives
from gradgrad._compile.running import Run
from gradgrad._compile.session import Session
from gradgrad._effects.state import Reach
from gradgrad._record.mode import is_built_in
from gradgrad._record.ops import is_one_tensor, settings
from gradgrad._record.snapshots import Snapshot
from gradgrad._record.templates import Constant, Parts, filled
from gradgrad._torch.tracing import alike_test, signatures


def _key(parts: Parts) -> tuple[Any, ...]:
    return settings(), registry_version(), parts.template, parts.numbers


class Attempt:
    """Made before a real call, to see afterwards whether later ones can be skipped."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._arguments = (*args, kwargs)
        self._parts = Parts(self._arguments)
        objects = [token.value for token in self._parts.template if type(token) is Constant]
        # A record among the arguments may have methods.
        kinds = [t[0] for t in self._parts.template if type(t) is tuple and hasattr(t[0], "_make")]
        twins = [twin for twin in TWINS.values() if not is_built_in(twin)]
        self.state = Reach([fn, *objects, *kinds, *twins])
        self._tensors = [*self._parts.tensors, *self.state.tensors]
        if self.state.unknown is None:
            self._key, self._signatures = _key(self._parts), signatures(self._tensors)

    def shortcut(self, session: Session, result: Any) -> "Shortcut | None":
        recorder, programs = session.recorder, session.evaluator.step.programs
        if self.state.unknown or recorder.escapes or len(programs) != 1:
            return None
        if (handover := session.handover) is None or not self.state.holds():
            return None
        after, tensors = Parts(self._arguments), self._tensors
        if _key(after) != self._key or signatures(tensors) != self._signatures:
            return None
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if (
            len(places) < len(tensors)
            or [*map(id, after.tensors)] != [*places][: len(after.tensors)]
        ):
            return None
        recording, outputs, returned = handover.recording, handover.outputs, Parts([result])
        exposed = {id(h()): outputs.index(h.slot) for h in handover.plan if h.slot in outputs}
        # A trace takes its inputs for leaves with no hooks.
        if returned.foreign or not all(plain for *_, plain in self._signatures):
            return None
        if len(exposed) < len(handover.plan) or not exposed.keys() >= set(
            map(id, returned.tensors)
        ):
            return None
        constants: list[Tensor] = []
        for slot in recording.inputs:
            if slot.op is not None:
                return None
            if id(tensor := slot.snapshot.tensor) not in places:
                if slot.layout.requires_grad or not any(tensor is x for x in recorder.constants):
                    return None
                places[id(tensor)] = len(tensors) + len(constants)
                constants.append(slot.snapshot.contents())
        inputs = [places[id(slot.snapshot.tensor)] for slot in recording.inputs]
        picks = [exposed[id(tensor)] for tensor in returned.tensors]
        return Shortcut(self, handover, programs[0], constants, inputs, returned, picks)


class Shortcut:
    """Called with the arguments taken apart, it gives the result, or else `NotImplemented`."""

    def __init__(
        self,
        attempt: Attempt,
        handover: Handover,
        program: tuple[Built, tuple[int, ...]],
        constants: list[Tensor],
        inputs: list[int],
        returned: Parts,
        picks: list[int],
    ) -> None:
        (built, self._sizes), recording = program, handover.recording
        self._key, self._holds, self._found = (
            attempt._key,
            attempt.state.holds,
            attempt.state.tensors,
        )
        self._are_alike = alike_test(attempt._tensors)
        self._constants, self._inputs, self._picks = constants, inputs, picks
        self._lifted = built.lifted_numbers(recording)
        self._layouts = [slot.layout for slot in recording.inputs]
        self._stage, self._numbers, self._family = built.stage, recording.numbers, handover.family
        self._frees = handover.computation.run.frees  # type: ignore[union-attr]
        self._returned = (
            None if is_one_tensor(returned.template) else (returned.template, returned.numbers)
        )

    def __call__(self, parts: Parts) -> Any:
        tensors = parts.tensors + self._found
        if _key(parts) != self._key or not self._holds() or not self._are_alike(tensors):
            return NotImplemented
        tensors += self._constants
        stage, data = self._stage, [tensors[place] for place in self._inputs]
        run = Run(stage, (), self._sizes, self._numbers)
        try:
            results = run.execute(data + self._lifted)
        except (RuntimeError, IndexError):
            return NotImplemented  # Bad data. The function itself may catch the error.
        if stage.attached:
            self._attach(run, data, results)
        if self._returned is None:
            return results[self._picks[0]]
        template, numbers = self._returned
        return filled(template, [results[pick] for pick in self._picks], numbers)[0]

    def _attach(self, run: Run, data: list[Tensor], results: list[Tensor]) -> None:
        stage = self._stage
        # Unless its gradients are there already, the backward pass needs these very inputs.
        borrows = repeat(stage.fused is not None and len(stage.attached) == 1)
        run.inputs = [*map(Snapshot, data, self._layouts, borrows), *self._lifted]
        run.frees = self._frees
        run.attach(results, [data[index] for index in stage.sources])
        if self._family is not None:
            relatives = Relatives(self._family, run.inputs, self._numbers)
            real: dict[int, Tensor] = {}
            for member, place in enumerate(stage.attached):
                real[member] = results[place] = relatives.add_result(member, results[place], real)
                relatives.follow(member, real[member])
