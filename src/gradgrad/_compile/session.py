"""The session behind a `compiling()` block, or one call of a compiled function.

It is the recorder's host. It hands the computing to an evaluator and the accounts to a pacer, and
sees to it that no placeholder waits for ever.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import CodeType
from typing import Any

from torch import Tensor

from gradgrad._autodiff.scope import scope
from gradgrad._compile.backward import backward
from gradgrad._compile.budget import Budget, MayBuild
from gradgrad._compile.evaluation import Evaluator
from gradgrad._compile.pacing import Pacer
from gradgrad._compile.programs import BackendChoice
from gradgrad._compile.realising import Handover, realise, realise_leaves, realise_results
from gradgrad._compile.report import CompileReport
from gradgrad._effects.signals import deferrable_handlers, holding_signals
from gradgrad._record.derivatives import BackwardPass
from gradgrad._record.entry import recording
from gradgrad._record.placeholders import Handle, expose, repoint
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Slot, never, next_serial, reach
from gradgrad._record.snapshots import may_change
from gradgrad._record.writes import before_last_write
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.isolation import isolated
from gradgrad._torch.observers import observer
from gradgrad._trace.refusal import Untraceable


class Session:
    """A compiled function gives `caller`, the code that calls it, and its own `may_build`."""

    def __init__(
        self,
        target: BackendChoice,
        report: CompileReport,
        budget: Budget,
        caller: CodeType | None = None,
        may_build: MayBuild | None = None,
    ) -> None:
        self.recorder = Recorder(self, caller)
        self.evaluator = Evaluator(self.recorder, target, may_build or budget.may_build)
        self.report, self.pacer = report, Pacer(self.evaluator, budget, report)
        self.rehearses = False  # Whether backward passes are to leave gradients alone.
        self.handover: Handover | None = None
        self._lock = threading.RLock()  # Another thread may read a placeholder.
        self._has_raised = False  # Whether the user's code has been told of a call that failed.
        self._marks = [0, 0]  # The serials of the last two sweeps or backward passes.

    @contextmanager
    def entered(self) -> Iterator[None]:
        """No placeholder outlives the block: outside it, a custom Function could not see one."""
        try:
            with nullcontext() if self.recorder.caller else deferrable_handlers():
                try:
                    with recording(self.recorder):
                        yield
                except BaseException:
                    with suppress(Exception):
                        self._finish(compiles=False)
                    raise
                self._finish(compiles=True)
        finally:
            self.pacer.pause_rest()
            self.recorder.close()
            self.evaluator.last = None

    def _finish(self, compiles: bool) -> None:
        recorder, has_raised = self.recorder, self._has_raised
        try:
            if compiles and recorder.risky:
                ahead = reach(
                    [handle.slot for handle in recorder.placeholders.live()], never, set()
                )
                unused = [slot for slot in recorder.risky if slot not in ahead]
                recorder.escapes += len(unused)
                self._guarded(self.evaluator.compute, unused)
            self.handover = self._guarded(realise_results, self.evaluator, compiles)
        except Exception:
            self._realise_the_sound(recorder.placeholders.live())
            if not has_raised:
                raise
        step = self.evaluator.step
        if (step.has_computed or step.has_rested) and not recorder.caller:
            self.pacer.close_step(trains=False)

    @holding_signals
    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """`work(*args)`, on real tensors."""
        before = scope.eager
        with self._lock:
            try:
                scope.eager = before + 1
                if threading.get_ident() != self.recorder.thread:
                    self.recorder.cursor.is_trusted = False
                if self.recorder.resting:
                    may_change()
                if not transforms_active():
                    return work(*args)
                # Each new tensor would be a wrapper of `torch.func`'s, which dies with it.
                with isolated():
                    return work(*args)
            except Exception:
                self._has_raised = True
                self.recorder.hasten_sweep()
                raise
            finally:
                scope.eager = before

    # What the recorder asks of its host.

    def compute(self, slot: Slot) -> None:
        if self.recorder.leaves and not self.recorder.nestings:
            self._guarded(realise_leaves, self.recorder)
        self._guarded(self.evaluator.compute, [slot])

    def realise(self, handles: Sequence[Handle], whole: bool = False) -> None:
        self._guarded(realise, self.evaluator, handles, whole)

    def step_aside(self) -> None:
        self._realise_the_sound(self.recorder.placeholders.live())
        self.recorder.restart()
        self.recorder.let_through()

    def obstruct(self, reason: Untraceable, uncompiled: bool) -> None:
        self.pacer.add_obstacle(reason, uncompiled)

    def backward(self, roots: Sequence[Tensor], request: BackwardPass) -> None:
        if self.recorder.nestings:
            self.recorder.obstruct(
                Untraceable("calls backward() inside the function of an operator")
            )
        step = self.evaluator.step
        passed = self._guarded(backward, self.evaluator, roots, request, self.rehearses)
        for each in passed:
            if each.step is not step:
                self.report.merge(each.step, step)
        self.recorder.end_step()
        self.tidy(self.recorder.placeholders.live(), _is_done)
        self.recorder.restart()
        if not self.recorder.caller:
            self.pacer.close_step(trains=True)

    def sweep(self) -> None:
        if self.pacer.may_go_on():
            live = self.recorder.placeholders.live()
            self.tidy(live, _is_sweepable)

    def open_step(self) -> None:
        if tool := observer():
            self.obstruct(Untraceable(f"runs under {tool}", "Turn that off to compile."), True)
            self.pacer.rest_while_observed()
        elif not self.recorder.caller:
            self.pacer.open_step()

    def end_rest(self, at_backward: bool) -> None:
        self.pacer.end_rest(at_backward)

    # Letting go of what has waited.

    def tidy(self, live: list[Handle], is_due: Callable[[Handle], bool]) -> None:
        """Turn real those that are due, and all that the user's code has kept for two steps.

        Those would otherwise keep the inputs of their steps alive for ever.
        """
        old = self._marks[0]
        self._marks = [self._marks[1], next_serial()]
        if handles := [handle for handle in live if handle.slot.serial < old or is_due(handle)]:
            self._realise_the_sound(handles)
        self.recorder.inputs.prune()

    def _realise_the_sound(self, handles: Sequence[Handle]) -> None:
        """What depends on a failed call stays a placeholder, and raises again if it is read."""
        with suppress(Exception):
            return self.realise(handles)
        for handle in handles:
            while handle.owner is self.recorder:
                with suppress(Exception):
                    self.realise([handle])
                    break
                # Eager mode would have raised before it wrote to this buffer.
                if (memory := handle.memory) is None or memory.home is None or handle.path:
                    break
                if (earlier := before_last_write(memory.root)) is None or earlier.op is None:
                    expose(handle, memory.home)
                else:
                    memory.root = earlier
                    repoint(handle, earlier)
        return None


def _is_plain(handle: Handle) -> bool:
    """Whether no tensor that shares its memory has a history."""
    others = handle.memory.handles.values() if handle.memory else [handle]
    return all(not h.slot.layout.requires_grad or h.slot.spent for h in others)


def _is_sweepable(handle: Handle) -> bool:
    return not handle.slot.layout.requires_grad and _is_plain(handle)


def _is_done(handle: Handle) -> bool:
    """Whether it has no history, and can turn real with no more computing."""
    slot, memory = handle.slot, handle.memory
    if slot.data is None or slot.layout.requires_grad or not _is_plain(handle):
        return False
    if memory is None:
        return True
    return memory.source is None and (len(memory.handles) == 1 or memory.root.data is not None)
