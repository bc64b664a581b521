"""Computing noted calls, by a program if one is ready and in eager mode if not.

A computed value is at first private: its placeholder stays one, and later recordings take the value
as an input. So a read in mid-step costs no more than a break between two programs.
"""

import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.registry import registry_version
from gradgrad._autodiff.substitution import requiring_grad
from gradgrad._compile.programs import Built, Request, Usage, too_long, usage_of
from gradgrad._compile.replays import replayed
from gradgrad._compile.report import CompileReport
from gradgrad._compile.running import Run
from gradgrad._record.inputs import source_of
from gradgrad._record.placeholders import Handle
from gradgrad._record.recording import Recording, Slot, Structure, next_serial, reach
from gradgrad._record.session import Session
from gradgrad._rewrite.rewriting import HEAVIEST, weight_to_trace
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import clean_slate, watcher
from gradgrad._torch.tracing import is_view, lean_apply, set_grad_enabled, version
from gradgrad._trace.refusal import Untraceable
from gradgrad.errors import StaleGraphError

# A program gives each live value of at most this many elements, in case it is read.
_SMALL = 64
# In ATen operators. Below, a program saves nothing.
_LIGHTEST = 12
_OFTEN = 128

_is_watched = watcher()
_requires_grad = attrgetter("requires_grad")


class Exposure(NamedTuple):
    """Placeholders that turned real as the `outputs` of one program, each by way of a slot."""

    recording: Recording
    outputs: list[Slot]
    slots: dict[Handle, Slot | None]
    are_related: bool  # Whether one of them is computed from another.


class Evaluation(Session):
    def __init__(
        self, backend: str, cuda_graphs: bool, report: CompileReport, *, notes_all: bool
    ) -> None:
        super().__init__(notes_all=notes_all)
        self._target, self.report = (backend, cuda_graphs), report
        self.era = next_serial()  # A backward pass frees graphs, so histories last one era.
        self.lock = threading.RLock()  # Another thread may read a placeholder.
        self.programs_run: list[tuple[Built, tuple[int, ...]]] = []  # In this step.
        self.eager_weight = 0  # Of the recordings that ran eagerly in it.
        self.last_run: Run | None = None
        self.last_exposure: Exposure | None = None
        self._computed = 0  # The serial of the last computation.

    def may_build(self, structure: Structure, usage: Usage, trains: bool) -> bool | Untraceable:
        raise NotImplementedError

    def obstruct(self, reason: Untraceable, *, uncompiled: bool = True, cuts: bool = True) -> None:
        self.report.add(reason, uncompiled)
        for nesting in self.nestings:
            nesting.broken = nesting.broken or reason

    def is_given(self, slot: Slot) -> bool:
        if slot.data is None:
            return False
        return not slot.layout.requires_grad or slot.spent or slot.era == self.era

    def compute(
        self, roots: Sequence[Slot], loss: Slot | None = None, trains: bool = False
    ) -> None:
        """Give each of `roots` its data and history. A backward pass from `loss` is to follow."""
        calls = reach(roots, self.is_given, set())
        if not calls:
            return
        # What is computed from the same calls is likely to be read next.
        live = [h.slot for h in self.live() if h.slot.serial > self._computed]
        self._computed = next_serial()

        def is_covered(slot: Slot) -> bool:
            return slot in calls or self.is_given(slot)

        for slot in () if self.nestings else live:
            if not is_covered(slot):
                more = reach([slot], is_covered, set())
                if any(not calls.isdisjoint(each.args) for each in more):
                    calls.update(more)
        recording = Recording(calls)
        structure, positions = recording.structure, recording.positions
        usage = usage_of(structure)
        self._learn(recording, roots)
        expected = usage.guess()
        if loss is not None:
            usage.went_back(expected := positions[loss])
        # With no backward pass in sight, later work will start from what is live now.
        ends_step = trains or usage.loss is not None
        kept = (s for s in live if s in calls and (s.layout.numel <= _SMALL or not ends_step))
        outputs = {*(positions[slot] for slot in (*roots, *kept) if slot in calls), *usage.wanted}
        fused = None if trains and loss is None else expected
        outputs |= set() if fused is None else {fused}
        slots = [recording.calls[position] for position in sorted(outputs)]
        values = self.run(recording, slots, fused, ends_step)
        if values is None:
            values = replayed(recording, slots, self.history)
            with without_function_modes(), torch.enable_grad():
                # A view may be of the user's own tensor, which may change.
                shown = [s.op.is_view or is_view(y) for s, y in zip(slots, values, strict=True)]  # type: ignore[union-attr]
                values = [y.clone() if copy else y for y, copy in zip(values, shown, strict=True)]
        with without_function_modes():
            for slot, value in zip(slots, values, strict=True):
                attached = value.requires_grad
                slot.data, slot.era = value.detach() if attached else value, self.era
                slot.tensor = value if attached else None

    def _learn(self, recording: Recording, roots: Sequence[Slot]) -> None:
        """Note the values that an earlier run computed and dropped, though this one needs them."""
        structure, calls = recording.structure, recording.positions
        if any(slot.structure is not None for slot in recording.calls):
            new = [slot for slot in recording.calls if slot.structure is None]
            inside = {each for call in new for each in call.inside}
            for slot in {*roots, *(arg for call in new for arg in call.args)} - inside:
                if slot.structure and slot.data is None and slot.layout and slot in calls:
                    usage_of(slot.structure).missed(slot.position)
        for position, slot in enumerate(recording.calls):
            slot.structure, slot.position = structure, position

    def history(self, slot: Slot) -> Tensor:
        """The value of a given slot, with its history."""
        assert slot.data is not None
        if not slot.layout.requires_grad:
            return slot.data
        return freed(slot.data) if slot.spent or slot.tensor is None else slot.tensor

    def run(
        self,
        recording: Recording,
        outputs: Sequence[Slot],
        loss: int | None,
        trains: bool,
        attach: bool = True,
    ) -> list[Tensor] | None:
        """`outputs` from a program, or `None` if there is none or it fails."""
        structure, numbers = recording.structure, recording.numbers
        usage = usage_of(structure)
        usage.runs += 1
        positions = tuple([recording.positions[slot] for slot in outputs])
        request = Request(positions, attach, loss, *self._target, registry_version())
        is_light = structure.weight < _LIGHTEST and not (self.notes_all and trains)
        # A solver's test of its step size, say, is quicker as a program if it has no history.
        if is_light and (usage.runs < _OFTEN or any(s.layout.requires_grad for s in outputs)):
            return None
        found = usage.find(request, numbers) or self._build(structure, request, numbers, trains)
        if found is None:
            return None
        program, sizes = found
        if isinstance(program, Untraceable):
            if is_light:
                return None
            self.eager_weight += structure.weight
            self.report.add(program, True)
            return None
        try:
            with clean_slate() if _is_watched() else without_function_modes():
                values = self._run_program(program, sizes, recording)
        except (RuntimeError, IndexError):
            # Bad data, such as an index. Eager mode finds the call, and has the user's error.
            replayed(recording, outputs, self.history)
            raise
        if not is_light:
            self.report.runs += 1
            self.programs_run.append((program, sizes))
        if program.account:
            self.report.accounts[program.account] += 1
        return values

    def _build(
        self, structure: Structure, request: Request, numbers: Sequence[Any], trains: bool
    ) -> tuple[Built | Untraceable, tuple[int, ...]] | None:
        usage = usage_of(structure)
        usage.samples.sample(numbers)
        if weight_to_trace(structure, numbers) > HEAVIEST:
            return too_long(structure), ()
        verdict = self.may_build(structure, usage, trains)
        if isinstance(verdict, Untraceable):
            return verdict, ()
        if verdict:
            return usage.build(structure, request, numbers)
        self.eager_weight += structure.weight
        return None

    def _run_program(
        self, program: Built, sizes: tuple[int, ...], recording: Recording
    ) -> list[Tensor]:
        step, numbers, slots = program.step, recording.numbers, recording.inputs
        inputs: list[Any] = [slot.data for slot in slots]
        for position in program.lifted:
            dtype, device = recording.structure.scalars[position]  # type: ignore[misc]
            inputs.append(torch.full((), numbers[position], dtype=dtype, device=device))
        grad = torch.is_grad_enabled()
        try:
            set_grad_enabled(bool(step.attached))
            if not step.attached:
                return step.run(inputs, sizes)
            moving = [slots[index] for index in step.sources]
            sources = [source_of(s) if s.op is None else self.history(s) for s in moving]
            pairs = zip(moving, sources, strict=True)
            versions = [
                s.version if s.tensor is x and s.op is None else version(x) for s, x in pairs
            ]
            run = self.last_run = Run(step, inputs, sources, sizes, numbers, versions)
            if all(map(_requires_grad, sources)):
                return run.attach()
            with requiring_grad(sources):
                return run.attach()
        finally:
            set_grad_enabled(grad)


class _Freed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> Any:
        if seed is None:
            return None, None
        raise second_backward()


def second_backward() -> StaleGraphError:
    return StaleGraphError(
        "Trying to backward through the graph a second time: an earlier pass has freed it. Compute "
        "the loss again on every step, or give the first pass retain_graph=True."
    )


_anchor = torch.empty(0, device="cpu", requires_grad=True)
_freed = lean_apply(_Freed)


def freed(data: Tensor) -> Tensor:
    """A copy of `data` whose history a backward pass has freed."""
    with torch.enable_grad():
        return _freed(_anchor, data.clone)
