"""The session behind a `compiling()` block, or one call of a compiled function.

It is the recorder's host. It owns the course of a step: when one starts and ends, and when noting
rests. The evaluator owns the computing, and the budget the accounts.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import CodeType
from typing import Any

from torch import Tensor

from gradgrad._autodiff.scope import scope
from gradgrad._compile.backward import backward
from gradgrad._compile.budget import Account, Budget, MayBuild, Meter, Step, call_site
from gradgrad._compile.evaluation import Evaluator
from gradgrad._compile.programs import Target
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

# While a profiler or the like is on, the recorder asks this often whether it still is.
_OBSERVED_CALLS = 1 << 16


class Session:
    """A compiled function gives `caller`, the code that calls it, and its own `may_build`."""

    def __init__(
        self,
        target: Target,
        report: CompileReport,
        budget: Budget,
        caller: CodeType | None = None,
        may_build: MayBuild | None = None,
    ) -> None:
        self.recorder = Recorder(self, caller)
        self.evaluator = Evaluator(self.recorder, target, may_build or budget.may_build)
        self.report, self._budget, self._meter = report, budget, Meter(self.recorder)
        self.rehearses = False  # Whether backward passes are to leave gradients alone.
        self.handover: Handover | None = None
        self._lock = threading.RLock()  # Another thread may read a placeholder.
        self._has_raised = False  # Whether the user's code has been told of a call that failed.
        self._marks = [0, 0]  # The serials of the last two sweeps or backward passes.
        self._resting: Account | None = None  # The account whose rest was on last.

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
            self._pause_rest()
            # The rest is then freed at once, and not by the garbage collector.
            self.recorder.close()
            self.evaluator.last = None

    def _finish(self, compiles: bool) -> None:
        recorder, has_raised = self.recorder, self._has_raised
        try:
            if compiles and recorder.risky:
                ahead = reach(
                    [handle.slot for handle in recorder.placeholders.live()], never, set()
                )
                self._guarded(self.evaluator.compute, [s for s in recorder.risky if s not in ahead])
            self.handover = self._guarded(realise_results, self.evaluator, compiles)
        except Exception:
            self._realise_the_sound(recorder.placeholders.live())
            if not has_raised:
                raise
        if self.evaluator.step.has_computed and not recorder.caller:
            self._close_step(trains=False)

    @holding_signals
    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """`work(*args)`, on real tensors."""
        before = scope.eager
        with self._lock:
            try:
                scope.eager = before + 1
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
        if not self.recorder.nestings:
            self._guarded(realise_leaves, self.recorder)
        self._guarded(self.evaluator.compute, [slot])

    def realise(self, handles: Sequence[Handle], whole: bool = False) -> None:
        self._guarded(realise, self.evaluator, handles, whole)

    def step_aside(self) -> None:
        self._realise_the_sound(self.recorder.placeholders.live())
        self.recorder.restart()
        self.recorder.let_through()

    def obstruct(self, reason: Untraceable, uncompiled: bool) -> None:
        self.report.add(reason, uncompiled, self.evaluator.step)

    def backward(self, roots: Sequence[Tensor], request: BackwardPass) -> None:
        if self.recorder.nestings:
            self.recorder.obstruct(
                Untraceable("calls backward() inside the function of an operator")
            )
        step = self.evaluator.step
        passed = self._guarded(backward, self.evaluator, roots, request, self.rehearses)
        for earlier in {each.step for each in passed} - {step}:
            self.report.merge(earlier, step)
        self.recorder.end_step()
        self.tidy([handle for handle in self.recorder.placeholders.live() if _is_done(handle)])
        self.recorder.restart()
        if not self.recorder.caller:
            self._close_step(trains=True)
            self._resting = None

    def sweep(self) -> None:
        step = self.evaluator.step
        step.gain -= self._meter.read(self.recorder)
        if not self._gives_up(step):
            live = self.recorder.placeholders.live()
            self.tidy([h for h in live if not h.slot.layout.requires_grad and _is_plain(h)])
            del step.programs[: -1 if not self.recorder.caller else 0]

    def open_step(self) -> None:
        recorder, step = self.recorder, self.evaluator.step
        if tool := observer():
            self.obstruct(Untraceable(f"runs under {tool}", "Turn that off to compile."), True)
            return self._rest(None, _OBSERVED_CALLS)
        if recorder.caller:
            return None
        account = self._budget.accounts.get(site := call_site())
        if self._resting and self._resting.rest and not (account and account.is_gaining()):
            return self._rest(self._resting, self._resting.rest)
        if account is None and step.account is not None:
            # This may be the first line of another loop. If so, it will come again.
            self._budget.new_account(site)
            step.gain -= self._meter.read(recorder)
            self._gives_up(step)
            return None
        if step.account is not None and step.has_computed:
            self._close_step(trains=False)
        account = self.evaluator.step.account = account or self._budget.new_account(site)
        return self._rest(account, account.rest) if account.rest else None

    def end_rest(self, at_backward: bool) -> None:
        self._pause_rest()
        self.recorder.restart()
        self.recorder.let_through()
        if at_backward and not self.recorder.caller:
            self._close_step(trains=True)
            self._resting = None

    # The course of a step.

    def _rest(self, account: Account | None, calls: int) -> None:
        self._resting, self.recorder.resting = account, calls
        self.evaluator.step.has_rested = True

    def _pause_rest(self) -> None:
        if self._resting is not None and self.evaluator.step.has_rested:
            self._resting.rest = min(self._resting.rest, self.recorder.resting)
        self.recorder.resting = 0

    def _gives_up(self, step: Step) -> bool:
        """Start a rest in mid-step if this one step has already lost too much."""
        if step.account is None or -step.gain < step.account.overdraft():
            return False
        step.account.balance, step.gain = step.gain, 0.0
        step.account.start_rest()
        self._rest(step.account, step.account.rest)
        return True

    def _gain(self) -> float:
        """What the step has gained so far, net of the cost of noting it."""
        self.evaluator.step.gain -= self._meter.read(self.recorder)
        return self.evaluator.step.gain

    def close_call(self, account: Account | None) -> Account:
        """Add this call of a compiled function to its account. Any program counts as a gain."""
        account, step = account or Account(), self.evaluator.step
        account.calls_in_a_step = max(self.recorder.noted, 1)
        has_gained = step.programs and self.report.refusal is None
        account.add(1.0 if has_gained else min(self._gain(), -1.0), 0.0)
        return account

    def _close_step(self, trains: bool) -> None:
        step, gain = self.evaluator.step, self._gain()
        if step.account is not None and not step.has_rested:
            step.account.add(gain, step.promise)
        self._budget.earn(max(gain, 0.0) + step.promise / 10)
        self.report.count(step, trains)
        self.evaluator.step = Step()

    def tidy(self, handles: list[Handle]) -> None:
        """Turn `handles` real, and so is what the user's code has kept for two steps.

        It would otherwise keep the inputs of those steps alive for ever.
        """
        live = self.recorder.placeholders.live()
        handles += [handle for handle in live if handle.slot.serial < self._marks[0]]
        self._marks = [self._marks[1], next_serial()]
        if handles:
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


def _is_done(handle: Handle) -> bool:
    """Whether it has no history, and can turn real with no more computing."""
    slot, memory = handle.slot, handle.memory
    if slot.data is None or slot.layout.requires_grad or not _is_plain(handle):
        return False
    if memory is None:
        return True
    return memory.source is None and (len(memory.handles) == 1 or memory.root.data is not None)
