"""How long a program is watched."""

import time
from collections.abc import Callable

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.passes import PassExaminer, PassKind
from gradgrad._diagnose.watch.gradients import Stepper
from gradgrad._diagnose.watch.loop import TrainingLoop
from gradgrad._diagnose.watch.record import WatchedPass

# A fault of the loop has to show twice, and shows only in the round after it is made.
_ROUNDS = 3
# The program is stopped after this many passes in a row that need no examination,
_QUIET_PASSES = 2
# or this many while an optimizer has yet to take its turn, as a generator's does after a critic's.
_WHILE_WAITING = 120
# The float64 values stay on for so many, which is also the wait for a second optimizer of the same
# weights, or for a loss that came while they were off.
_WHILE_COMPARING = 32
# Passes that each free their graph, with no step among them.
_WITHOUT_A_STEP = 300
# Steps without a derivative in any loss, as when a model is first fitted to data.
_WITHOUT_A_DERIVATIVE = 1000
# Of processor time since the first pass. Until steps have been seen it is twice as much.
_SECONDS = 30


class Patience:
    def __init__(
        self,
        loop: TrainingLoop,
        examiner: PassExaminer,
        steps: int | None,
        has_findings: Callable[[], bool],
    ) -> None:
        # How many passes have trained, and whether the wait for a step was in vain.
        self.passes, self.has_given_up = 0, False
        self._loop, self._examiner, self._has_findings = loop, examiner, has_findings
        self._steps = steps
        self._quiet = self._stepless = self._rounds = 0
        self._start: float | None = None
        self._is_over = self._has_looked_again = False

    @property
    def compares(self) -> bool:
        """Whether the next loss is to be computed in float64 too."""
        kinds = self._examiner.kinds.values()
        return self._quiet < _WHILE_COMPARING or any(k.is_due and k.seen > 1 for k in kinds)

    def is_over_at_loss(self, backward: WatchedPass, kind: PassKind) -> bool:
        if self._steps and self._loop.steps >= self._steps - _ROUNDS and not self._has_looked_again:
            # The last steps are examined afresh, since a fault may depend on the weights' values.
            self._has_looked_again = True
            for other in self._examiner.kinds.values():
                other.tries = other.comparisons = 0
                other.seen = min(other.seen, 1)
        self._count(backward)
        if self._is_out_of_time() or (not kind.is_due and self._has_seen_enough()):
            self._is_over = True
            return True
        self.passes += 1
        self._quiet = 0 if kind.is_due else self._quiet + 1
        return False

    def is_over_at_derivative(self, backward: WatchedPass) -> bool:
        self._count(backward)
        self._is_over = self._is_out_of_time()
        return self._is_over

    def is_over_at_step(self) -> bool:
        """For a loop that steps and makes no backward pass."""
        enough = self._steps or _WHILE_COMPARING
        self._is_over = not self.passes and self._loop.steps >= enough
        return self._is_over

    def notes(self) -> list[str]:
        loop, steps = self._loop, self._loop.steps
        if not self.passes:
            return []
        notes = [
            f"The optimizer that is made at {wording.line_of(stepper.made)} "
            + ("had no gradient in any step." if stepper.is_idle else "took no step in that time.")
            for stepper in loop.steppers.values()
            if stepper.is_idle or not stepper.rounds
        ]
        watched = f"{self.passes:,} backward pass{'es' * (self.passes != 1)} and "
        watched += (
            f"{steps or 'no':} step{'s' * (steps != 1)}"
            if steps or not loop.rounds
            else "part of a step"
        )
        if not self._is_over:
            return [f"The script was watched for {watched}.", *notes]
        return [
            f"The script was stopped after {watched}. For a fault or a loss that comes later, "
            "pass `--steps N`.",
            *notes,
        ]

    def _count(self, backward: WatchedPass) -> None:
        if self._start is None:
            self._start = time.thread_time()
        if self._rounds != self._loop.rounds:
            self._rounds, self._stepless = self._loop.rounds, 0
        # Many derivatives may serve one loss, so they count only where no loss has trained.
        self._stepless += not backward.keeps_graph and (backward.trains or not self._rounds)

    def _is_out_of_time(self) -> bool:
        if self._steps is not None and self._loop.steps >= self._steps:
            return True
        if self._stepless > _WITHOUT_A_STEP + (self._steps or 0):
            self.has_given_up = True
            return True
        allowed = _SECONDS * (1 if self._loop.rounds >= _ROUNDS else 2)
        return self._steps is None and time.thread_time() - (self._start or 0) > allowed

    def _has_seen_enough(self) -> bool:
        loop = self._loop
        if self._steps is not None or loop.rounds <= _ROUNDS:
            return False
        waits = [self._wait_for(s) for s in loop.steppers.values() if s.rounds < _ROUNDS]
        waits += [
            _WHILE_COMPARING for kind in self._examiner.kinds.values() if not kind.comparisons
        ]
        if self._quiet < max(waits, default=_QUIET_PASSES):
            return False
        has_derivative = self._examiner.losses.has_derivative
        return has_derivative or loop.rounds >= _WITHOUT_A_DERIVATIVE or self._has_findings()

    def _wait_for(self, stepper: Stepper) -> int:
        held = [weight for weight in self._loop.weights if stepper in weight.holders]
        is_shared = all(any(other.rounds >= _ROUNDS for other in w.holders) for w in held)
        return _WHILE_COMPARING if held and is_shared else _WHILE_WAITING
