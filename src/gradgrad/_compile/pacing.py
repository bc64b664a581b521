"""Following the user's loop: where its steps start and end, and when noting rests.

`budget.py` explains steps, spans, accounts and rests.
"""

import sys
from pathlib import Path
from typing import Any

import torch

from gradgrad._compile.budget import WAKING, Account, Budget, Meter, Step, Tally
from gradgrad._compile.evaluation import Evaluator
from gradgrad._compile.report import CompileReport
from gradgrad._record.derivatives import HISTORY
from gradgrad._record.work import PROBED
from gradgrad._trace.refusal import Untraceable

# In calls. A rest that waits for a backward pass, or for a profiler to end, looks again after this.
_LONG_STEP = 1 << 16
_OBSTRUCTED_STEPS = 16  # After so many evaluations, an obstacle is a thing of the past.
# Probes come in a burst when sizes start to vary, and then end. This share of them is no debt.
_FORGIVEN = 0.8
_FRAMES = 32
_OUR_FOLDER = str(Path(__file__).parents[1] / "_")


class _Span(Tally):
    """The steps since the last backward pass."""

    def __init__(self, account: Account, noted: int) -> None:
        super().__init__()
        self.account, self.noted, self.steps = account, noted, 0
        self.has_noted = self.has_history = False


class Pacer:
    def __init__(self, evaluator: Evaluator, budget: Budget, report: CompileReport) -> None:
        self._evaluator, self._recorder = evaluator, evaluator.recorder
        self._budget, self._report, self._meter = budget, report, Meter(evaluator.recorder)
        self._span: _Span | None = None
        self._resting: Account | None = None  # The account whose rest was on last.
        self._is_on = False  # Whether it still is.
        self._clear_steps = 0  # Since the last obstacle.
        self._noted = 0  # When the step started.

    def open_step(self) -> None:
        """The recorder is about to note its first call since a computation."""
        budget, step, site = self._budget, self._evaluator.step, _call_site()
        if self._span is None:
            self._span = _Span(budget.account((site,)), self._recorder.noted)
        if self._span.account.rest:
            return self._rest(self._span.account)
        account = budget.accounts.get(site)
        # Once gradients are on, the parts of a span build on each other, and rest only as a whole.
        self._span.has_history |= torch.is_grad_enabled()
        may_rest = not self._span.has_history
        is_gaining = account is not None and account.is_gaining()
        if may_rest and self._resting and self._resting.rest and not is_gaining:
            return self._rest(self._resting)
        if account is None and step.account is not None:
            # This may be the first line of another loop. If so, it will come again.
            budget.account(site)
        else:
            if step.account is not None and step.has_computed:
                self.close_step(trains=False)
            account = self._evaluator.step.account = account or budget.account(site)
            if may_rest and account.rest:
                return self._rest(account)
        self._span.has_noted = True
        if self._span.steps or step.has_computed:
            self.may_go_on()
        return None

    def may_go_on(self) -> bool:
        """If the span has already lost too much, start a rest without waiting for its end."""
        span, step = self._span, self._evaluator.step
        del step.programs[: -1 if span else 0]  # A long step must not collect them for ever.
        if span is None:
            return True
        debt = -span.gain - self._gain() - _FORGIVEN * (PROBED.total - span.probed)
        if debt < span.account.overdraft():
            return True
        calls = max(self._recorder.noted - span.noted, 1)
        span.account.start_rest(debt, (span.work + step.work) / calls)
        span.gain, step.gain, span.probed = 0.0, 0.0, PROBED.total
        self._rest(span.account)
        return False

    def close_step(self, trains: bool) -> None:
        step, span, noted = self._evaluator.step, self._span, self._recorder.noted
        gain = self._gain()
        is_whole_span = trains and not (span and span.steps)
        if step.account and not step.has_rested and (gain > 0 or not is_whole_span):
            step.account.add(step, noted - self._noted)
        if span is not None:
            span.gain += gain
            span.work += step.work
            span.steps += 1
            for usage, promise in step.promises.items():
                span.promises[usage] = span.promises.get(usage, 0.0) + promise
            span.account.trains |= trains
            if trains and span.has_noted and not span.account.rest:
                span.account.add(span, noted - span.noted)
        if trains:
            self._span = self._resting = None
        self._clear_steps += 1
        if trains or self._clear_steps > _OBSTRUCTED_STEPS:
            self._budget.obstacle = None
        self._budget.earn(max(gain, 0.0))
        self._report.count(step, trains)
        self._evaluator.step, self._noted = Step(), noted

    def close_call(self, account: Account | None) -> Account:
        """Add this call of a compiled function to its account. Any program counts as a gain."""
        account = account or Account()
        has_gained = self._evaluator.step.programs and self._report.refusal is None
        gain = 1.0 if has_gained else min(self._gain(), -1.0)
        account.add(Tally(gain=gain, work=self._evaluator.step.work), self._recorder.noted)
        return account

    def add_obstacle(self, reason: Untraceable, uncompiled: bool) -> None:
        step, first = self._evaluator.step, self._budget.obstacle
        # Once something has turned results real, each derivative through them runs eagerly too.
        self._report.add(reason, uncompiled, is_listed=first is None or reason.what != HISTORY)
        step.obstacle = step.obstacle or (first if first and reason.what == HISTORY else reason)
        self._budget.obstacle, self._clear_steps = first or reason, 0

    def rest_while_observed(self) -> None:
        self._resting, self._recorder.resting = None, _LONG_STEP
        self._evaluator.step.has_rested = True

    def end_rest(self, at_backward: bool) -> None:
        recorder = self._recorder
        # A span's rest goes on across the turning points inside it.
        if at_backward or not (recorder.resting and self._span and self._span.account.rest):
            self.pause_rest()
            self._evaluator.step.gain -= WAKING
            recorder.restart()
            recorder.let_through()
        if at_backward and not recorder.caller:
            self.close_step(trains=True)

    def pause_rest(self) -> None:
        if self._resting is not None and self._is_on:
            self._resting.rest = max(self._recorder.resting - _grace(self._resting), 0)
        self._recorder.resting, self._is_on = 0, False

    def _rest(self, account: Account) -> None:
        self._resting, self._recorder.resting = account, account.rest + _grace(account)
        self._evaluator.step.has_rested = self._is_on = True

    def _gain(self) -> float:
        """What the step has gained so far, net of the cost of noting it."""
        step = self._evaluator.step
        step.gain -= self._meter.read(self._recorder)
        return step.gain


def _grace(account: Account) -> int:
    """Half a step is not worth noting, so a rest runs on to the backward pass, if one is due."""
    return _LONG_STEP if account.trains else 0


def _call_site() -> tuple[int, ...]:
    """The lines that are running, which tell a loop's training from its validation."""
    frame: Any = sys._getframe(1)
    # The recorder comes here by several ways.
    while frame.f_code.co_filename.startswith(_OUR_FOLDER) and frame.f_back:
        frame = frame.f_back
    lines = []
    for _ in range(_FRAMES):
        lines.append(frame.f_lineno)
        if (frame := frame.f_back) is None:
            break
    return tuple(lines)
