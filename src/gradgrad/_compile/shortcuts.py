"""Skipping a compiled function's Python, where a real call has proved that it adds nothing.

The proof has three parts. All state that the function can reach is of kinds that are understood.
That state was the same after the call as before. And all of its tensor work was one program.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import TWINS, registry_version
from gradgrad._compile.running import CompiledStage, Run
from gradgrad._compile.session import Compiler
from gradgrad._effects.state import Reach
from gradgrad._record.mode import is_built_in
from gradgrad._record.ops import is_one_tensor, settings
from gradgrad._record.templates import Constant, Parts, filled
from gradgrad._torch.tracing import set_grad_enabled, signatures, versions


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

    def shortcut(self, session: Compiler, result: Any) -> "Shortcut | None":
        if self.state.unknown or session.real_calls or len(session.programs_run) != 1:
            return None
        if session.last_exposure is None or not self.state.holds():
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
        recording, outputs, plan, related = session.last_exposure
        returned = Parts([result])
        exposed = {
            id(h()): outputs.index(s) for h, s in plan.items() if s is h.slot and s in outputs
        }
        # A trace takes its inputs for leaves with no hooks.
        if related or returned.foreign or not all(plain for *_, plain in self._signatures):
            return None
        if not exposed.keys() >= set(map(id, returned.tensors)):
            return None
        program, sizes = session.programs_run[0]
        constants: list[Any] = []
        for slot in recording.inputs:
            if id(slot.tensor) not in places:
                if slot.op is not None or not any(slot.tensor is x for x in session.constants):
                    return None
                if slot.layout.requires_grad:
                    return None
                places[id(slot.tensor)] = len(tensors) + len(constants)
                constants.append(slot.data)
        inputs = [places[id(slot.tensor)] for slot in recording.inputs]
        for position in program.lifted:
            dtype, device = recording.structure.scalars[position]  # type: ignore[misc]
            inputs.append(len(tensors) + len(constants))
            constants.append(
                torch.full((), recording.numbers[position], dtype=dtype, device=device)
            )
        picks = [exposed[id(tensor)] for tensor in returned.tensors]
        return Shortcut(
            self, constants, inputs, program.step, sizes, recording.numbers, returned, picks
        )


class Shortcut:
    def __init__(
        self,
        attempt: Attempt,
        constants: list[Any],
        inputs: list[int],
        step: CompiledStage,
        sizes: tuple[int, ...],
        numbers: Sequence[Any],
        returned: Parts,
        picks: list[int],
    ) -> None:
        self._key, self._signatures = attempt._key, attempt._signatures
        self._holds, self._found = attempt.state.holds, attempt.state.tensors
        self._constants, self._inputs, self._picks = constants, inputs, picks
        self._step, self._sizes, self._numbers = step, sizes, numbers
        self._returned = (
            None if is_one_tensor(returned.template) else (returned.template, returned.numbers)
        )

    def __call__(self, parts: Parts) -> Any:
        tensors = parts.tensors + self._found
        if _key(parts) != self._key or not self._holds() or signatures(tensors) != self._signatures:
            return NotImplemented
        if len(set(map(id, tensors))) < len(tensors):
            return NotImplemented
        tensors += self._constants
        step, inputs = self._step, [tensors[place] for place in self._inputs]
        if step.attached:
            results = self._attached(inputs)
        else:
            grad = torch.is_grad_enabled()
            try:
                set_grad_enabled(False)
                results = step.run(inputs, self._sizes)
            finally:
                set_grad_enabled(grad)
        if self._returned is None:
            return results[self._picks[0]]
        template, numbers = self._returned
        return filled(template, [results[pick] for pick in self._picks], numbers)[0]

    def _attached(self, inputs: list[Tensor]) -> list[Tensor]:
        step = self._step
        sources = [inputs[index] for index in step.sources]
        if step.fused is None or len(step.attached) > 1:
            # The backward pass computes the outputs again, from what the inputs held now.
            copies = [x.detach().clone() for x in inputs]
            return Run(step, copies, sources, self._sizes, self._numbers).attach()
        run = Run(step, inputs, sources, self._sizes, self._numbers, [])
        run.borrowed = versions(inputs)
        return run.attach()
