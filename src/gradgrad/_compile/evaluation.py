"""Computing noted calls, by a program if one is ready and in eager mode if not.

A computed value is at first private: its placeholder stays one, and later recordings take the value
as an input. So a read in mid-step costs no more than a break between two programs. The value gets
an autograd history only if something asks for it, which the backward pass of most steps does not.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import registry_version
from gradgrad._autodiff.substitution import requiring_grad
from gradgrad._backend.program import BadIndex
from gradgrad._compile.budget import INPUT, REPLAY, RUN, MayBuild, Step, replay_cost, saving
from gradgrad._compile.freed import freed
from gradgrad._compile.programs import BackendChoice, Built, Request, Usage, too_long, usage_of
from gradgrad._compile.replays import replayed
from gradgrad._compile.running import Run
from gradgrad._compile.stages import WrongProgram
from gradgrad._record.cursor import Answer
from gradgrad._record.placeholders import Handle
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Recording, Slot, by_serial, cut, next_serial, reach
from gradgrad._record.snapshots import Snapshot
from gradgrad._record.work import Work
from gradgrad._rewrite.rewriting import HEAVIEST, weight_to_trace
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import clean_slate, watcher
from gradgrad._torch.tracing import is_view
from gradgrad._trace.refusal import Untraceable

# A program gives each live value of at most this many elements, in case it is read.
_SMALL = 64
# A recording whose program would save less than this, such as a solver's test of its step size, is
# compiled only once it has been replayed very often.
_LIGHT, _OFTEN = RUN / 2, 128 * REPLAY

_is_watched = watcher()
_requires_grad = attrgetter("requires_grad")


class Computation:
    """One recording, computed. A slot's `history` is its computation and its place in `outputs`."""

    __slots__ = ("earlier", "era", "inputs", "outputs", "run", "serial", "step", "tensors", "work")
    outputs: list[Tensor]
    work: Work

    def __init__(self, recording: Recording, era: int, step: Step) -> None:
        self.era, self.step, self.serial = era, step, next_serial()
        self.inputs: list[Any] = [s.snapshot if s.op is None else s.data for s in recording.inputs]
        # The history of each input that is a result and requires grad. `None` if it is freed.
        self.earlier: dict[int, Any] = {
            index: None if slot.spent else slot.history
            for index, slot in enumerate(recording.inputs)
            if slot.op is not None and slot.layout.requires_grad
        }
        self.run: Run | None = None
        self.tensors: list[Tensor] | None = None  # The outputs with their histories.

    def attach(self, outputs: list[Tensor]) -> None:
        """Give `outputs` their histories. Function modes must be off, and gradients on."""
        assert self.run is not None
        if self.earlier:
            for each in sorted(behind([self], attached=False) - {self}, key=by_serial):
                each.attach([y.detach() for y in each.outputs])
        self.tensors = outputs
        if self.run.stage.attached:
            sources = [self._source(index) for index in self.run.stage.sources]
            if all(map(_requires_grad, sources)):
                return self.run.attach(outputs, sources)
            with requiring_grad(sources):
                return self.run.attach(outputs, sources)
        return None

    def _source(self, index: int) -> Tensor:
        if isinstance(given := self.inputs[index], Snapshot):
            return given.source()
        history = self.earlier[index]
        return freed(given) if history is None else history[0].tensors[history[1]]

    def is_overwritten(self) -> bool:
        return any(type(given) is Snapshot and given.is_overwritten() for given in self.inputs)


def behind(last: Iterable[Computation], *, attached: bool = True) -> set[Computation]:
    """`last`, and those that their histories lead to. Without `attached`, only those with none."""
    found = set(pending := list(last))
    while pending:
        for history in pending.pop().earlier.values():
            if history and history[0] not in found and (attached or history[0].tensors is None):
                found.add(history[0])
                pending.append(history[0])
    return found


class Evaluator:
    """Computes the slots of `recorder`, and adds what that gains or costs to `step`."""

    def __init__(self, recorder: Recorder, target: BackendChoice, may_build: MayBuild) -> None:
        self.recorder, self.target, self._may_build = recorder, target, may_build
        self.step = Step()
        self.era = next_serial()  # A backward pass frees graphs, so histories last one era.
        self.last: tuple[Recording, Computation] | None = None
        self.has_met_overwrite = False  # Whether the last computation did, among its inputs.

    def is_given(self, slot: Slot) -> bool:
        if slot.data is None:
            return False
        return not slot.layout.requires_grad or slot.spent or slot.history[0].era == self.era

    def history(self, slot: Slot) -> Tensor:
        """The value of a given slot, with its history."""
        assert slot.data is not None
        if not slot.layout.requires_grad:
            return slot.data
        if slot.spent:
            return freed(slot.data)
        computation, index = slot.history
        if computation.tensors is None:
            with without_function_modes(), torch.inference_mode(False):
                computation.attach([y.detach() for y in computation.outputs])
        return computation.tensors[index]

    def compute(
        self, roots: Sequence[Slot], loss: Slot | None = None, trains: bool = False
    ) -> None:
        """Give each of `roots` its data and history. With `trains`, a backward pass is to follow.

        `loss` is its root, if that is one number.
        """
        roots = [slot for slot in roots if slot.op is not None and not self.is_given(slot)]
        if not roots:
            return
        handles = self.recorder.placeholders.take_recent()
        live = [h.slot for h in handles if h.slot.op is not None and not self.is_given(h.slot)]
        bases = [] if trains else self._bases(handles, live)
        recording, positions = self.cut(roots, () if self.recorder.nestings else live + bases)
        structure, usage = recording.structure, usage_of(recording.structure)
        expected = usage.guess()
        if loss is not None:
            usage.went_back(expected := positions[loss])
        fused = None if trains and loss is None else expected
        # With no backward pass in sight, later work will start from what is live now.
        ends_step = trains or usage.loss is not None
        homes = [h.slot for h in handles if h.memory and h.memory.home is not None]
        wanted = {*map(positions.get, (*roots, *homes)), *usage.wanted, fused}
        for slot, position in positions.items():
            if slot.structure is not None and slot.data is None:
                usage_of(slot.structure).missed(slot.position)
                slot.op.is_carried |= not slot.layout.requires_grad  # type: ignore[union-attr]
            slot.structure, slot.position = structure, position
            is_small = slot.layout.numel <= _SMALL and slot not in bases
            if is_small or not ends_step or slot.op.is_carried:  # type: ignore[union-attr]
                wanted.add(position)
        order = tuple(sorted(wanted - {None}))  # type: ignore[type-var]
        slots = [recording.calls[position] for position in order]  # type: ignore[index]
        computation = self.run(recording, order, fused, ends_step)  # type: ignore[arg-type]
        if computation is None:
            computation = self._replay(recording, slots)
        for index, slot in enumerate(slots):
            slot.data = computation.outputs[index]
            slot.history = (computation, index) if slot.layout.requires_grad else None
        self.last = recording, computation

    def _bases(self, handles: Sequence[Handle], live: Sequence[Slot]) -> list[Slot]:
        """The results that only views still show. `.numpy()` of a view needs all of its base."""
        roots = [h.memory.root for h in handles if h.path and h.memory]
        waiting = [s for s in roots if s.op and s.layout.requires_grad and not self.is_given(s)]
        held = set(live) if waiting else ()
        return [slot for slot in dict.fromkeys(waiting) if slot not in held]

    def cut(self, roots: Sequence[Slot], live: Sequence[Slot]) -> tuple[Recording, dict[Slot, int]]:
        """The recording for `roots`, and the positions of the slots in it that outlast it.

        It also has those of `live` that are computed from its calls, as they are often read next.
        """

        def work_out() -> Answer:
            calls = reach(roots, self.is_given, set())
            is_covered = lambda slot: slot in calls or self.is_given(slot)  # noqa: E731
            for slot in live:
                if not is_covered(slot):
                    more = reach([slot], is_covered, set())
                    if any(not calls.isdisjoint(each.args) for each in more):
                        calls.update(more)
            made = cut(calls)
            lasting = [slot for slot in (*roots, *live, *cursor.carried) if slot in calls]
            places = [made.positions[slot] for slot in lasting]
            return [made.calls, made.inputs, lasting], (made.structure, places)

        cursor = self.recorder.cursor
        if all(slot.data is not None and not slot.layout.requires_grad for slot in cursor.carried):
            found, rest = cursor.recall(len(roots), [*roots, *live], work_out)
        else:
            found, rest = work_out()
        self.recorder.restart()
        return Recording(found[0], found[1], rest[0]), dict(zip(found[2], rest[1], strict=True))

    def _replay(self, recording: Recording, slots: Sequence[Slot]) -> Computation:
        computation = Computation(recording, self.era, self.step)
        self.step.gain -= replay_cost(recording)
        values = replayed(recording, slots, self.history)
        with without_function_modes(), torch.inference_mode(False):
            # A view may be of the user's own tensor, which may change.
            shown = [s.op.is_view or is_view(y) for s, y in zip(slots, values, strict=True)]  # type: ignore[union-attr]
            values = [y.clone() if copy else y for y, copy in zip(values, shown, strict=True)]
            computation.outputs, computation.tensors = [y.detach() for y in values], values
        return computation

    def run(
        self,
        recording: Recording,
        outputs: tuple[int, ...],
        loss: int | None,
        trains: bool,
        attach: bool = True,
    ) -> Computation | None:
        """The values at `outputs` from a program, or `None` if there is none."""
        usage, step = usage_of(recording.structure), self.step
        usage.runs += 1
        step.has_computed = True
        request = Request(outputs, attach, loss, self.target, registry_version())
        found = usage.find(request, recording.numbers) or self._build(recording, request, trains)
        is_light = self._is_light(usage, trains)
        if found is not None and isinstance(built := found[0], Built):
            try:
                with clean_slate() if _is_watched() else without_function_modes():
                    computation = self._execute(built, found[1], recording)
            except WrongProgram:
                found = built.stage.fault, ()  # type: ignore[assignment]
            except (RuntimeError, IndexError) as error:
                for slot in recording.calls if isinstance(error, BadIndex) else ():
                    slot.is_suspect = True
                # Bad data, such as an index. Eager mode finds the call, and has the user's error.
                replayed(recording, [recording.calls[i] for i in outputs], self.history)
                raise
            else:
                step.gain += built.work.saved - RUN - INPUT * len(recording.inputs)
                step.work += built.work.eager
                if not is_light:
                    step.programs.append((built, found[1]))
                return computation
        usage.has_run_eagerly, step.work = True, step.work + recording.work().eager
        if not is_light:
            step.has_eager_work = True
            if found is not None:
                self.recorder.host.obstruct(found[0], True)  # type: ignore[arg-type]
        return None

    def _is_light(self, usage: Usage, trains: bool) -> bool:
        """The results of a compiled function get a program however small they are."""
        return usage.is_light and not (self.recorder.notes_all and trains)

    def _build(
        self, recording: Recording, request: Request, trains: bool
    ) -> tuple[Built | Untraceable, tuple[int, ...]] | None:
        structure, work = recording.structure, recording.work()
        usage: Usage = usage_of(structure)
        usage.samples.sample(recording.numbers)
        if weight_to_trace(structure, recording.numbers) > HEAVIEST:
            return too_long(structure), ()
        missed = saving(work, trains) + replay_cost(recording)
        usage.forgone += missed
        usage.is_light = work.saved < _LIGHT and structure.weight < _LIGHT
        if self._is_light(usage, trains) and usage.forgone < _OFTEN:
            return None
        verdict = self._may_build(recording, usage, trains)
        if isinstance(verdict, Untraceable):
            return verdict, ()
        if verdict:
            return usage.build(recording, request)
        # A structure that has been seen only once may never come again.
        if usage.runs > 1:
            self.step.promises[usage] = self.step.promises.get(usage, 0.0) + missed
        return None

    def _execute(self, built: Built, sizes: tuple[int, ...], recording: Recording) -> Computation:
        computation = Computation(recording, self.era, self.step)
        inputs, numbers = computation.inputs, recording.numbers
        inputs += built.lifted_numbers(recording)
        data = [x.current() if type(x) is Snapshot else x for x in inputs]
        self.has_met_overwrite = any([x is None for x in data])  # noqa: C419
        if self.has_met_overwrite:
            data = [x.contents() if type(x) is Snapshot else x for x in inputs]
        computation.run, computation.work = Run(built.stage, inputs, sizes, numbers), built.work
        computation.outputs = computation.run.execute(data)  # type: ignore[arg-type]
        return computation
