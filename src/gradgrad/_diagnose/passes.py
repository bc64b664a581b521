"""The examination of a program's backward passes, each as the evaluation of a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.broadcasts import broadcasts
from gradgrad._diagnose.findings.failures import failed_backward
from gradgrad._diagnose.findings.lost_graphs import first_order_steps, lost_graphs
from gradgrad._diagnose.findings.no_graph import no_graph_at_all, restarted_terms
from gradgrad._diagnose.findings.non_finite import all_finite
from gradgrad._diagnose.findings.rows import coupled_rows
from gradgrad._diagnose.findings.trips import trips
from gradgrad._diagnose.findings.untrained import WeightRoles
from gradgrad._diagnose.findings.vanishing import vanishing_derivatives
from gradgrad._diagnose.findings.wrong import blame, gradient_of, verdict
from gradgrad._diagnose.ledger import FINE, SIDES, LiveLedger, is_the_slope
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.samples import SampleTrial, trials, tried
from gradgrad._diagnose.watch.gradients import LeafHistory
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.names import WeightNames
from gradgrad._diagnose.watch.record import (
    InnerDerivative,
    KernelRun,
    Stack,
    UserCall,
    WatchedPass,
    passes_change,
    upstream,
)

# Each kind of pass is compared this often: a layer that starts at zero hides others at first.
_COMPARISONS = 2
# A `GradScaler` needs up to sixteen passes to find a scale that does not overflow.
_MOST_TRIES = 20

_NOT_COMPARED = "Its gradient was not compared with finite differences, since {}."
_OUT_OF_MEMORY = _NOT_COMPARED.format("memory ran out. Pass a smaller batch")


class BackwardFails(Exception):
    """The gradient raises, and a finding says why."""


@dataclass
class PassKind:
    """Passes are of one kind if the same lines lead to them, and make their losses."""

    seen: int = 0
    tries: int = 0
    comparisons: int = 0

    @property
    def is_due(self) -> bool:
        return self.comparisons < _COMPARISONS and self.tries < _MOST_TRIES


@dataclass
class Examined:
    """What has been learnt of the losses of a program."""

    findings: list[Finding] = field(default_factory=list)
    # Findings that stand only if their condition holds when the program has stopped.
    doubts: list[tuple[Finding, Callable[[], bool]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For each loss: its description, and how its comparison went.
    losses: dict[str, str] = field(default_factory=dict)
    trials: dict[Any, SampleTrial] = field(default_factory=dict)
    has_derivative: bool = False

    def standing(self) -> list[Finding]:
        return [*self.findings, *(found for found, holds in self.doubts if holds())]

    def keep_trials(self, run: LiveRun, last: InnerDerivative | None) -> None:
        self.trials |= {trial.key: trial for trial in trials(run, last)}

    def try_samples(self) -> None:
        for trial in self.trials.values():
            if not any(found.where == trial.place.where for found in self.findings):
                self.findings += tried(trial)
        self.trials.clear()


class PassExaminer:
    """Call each method while the watchers are paused."""

    def __init__(self) -> None:
        self.kinds: dict[Any, PassKind] = {}
        # The losses that train, and the derivatives that stand in for them if there are none.
        self.losses, self.derivatives = Examined(), Examined()
        self.names = WeightNames()
        self.roles = WeightRoles(self.names)
        self._examinations: dict[Stack, int] = {}

    def kind_of(self, run: LiveRun, backward: WatchedPass) -> PassKind:
        own = (op for op in run.used if passes_change(op) and op.parents)
        work = frozenset((op.call.location, op.name, op.tracked) for op in own)
        kind = self.kinds.setdefault((backward.call.stack, work, _order(run)), PassKind())
        kind.seen += 1
        return kind

    def examine_loss(self, run: LiveRun, backward: WatchedPass, kind: PassKind) -> None:
        found, stack = self.losses, backward.call.stack
        count = self._examinations[stack] = self._examinations.get(stack, 0) + 1
        self.roles.note(run)
        lost = lost_graphs(run)
        found.findings += [*lost, *broadcasts(run), *coupled_rows(run)]
        found.notes += first_order_steps(run)
        found.keep_trials(run, None)
        for trip, of_weights in trips(run).items():
            lost.append(trip)
            if of_weights and count == 1:
                # A constant that is worked out once, before the loop, is in the first loss alone.
                found.doubts.append((trip, lambda: self._examinations[stack] == 1))
            else:
                found.findings.append(trip)
        if backward.deposits:
            self._doubt_cuts(run, has_cause=bool(lost))
        if _is_comparable(run):
            found.findings += vanishing_derivatives(run)()
        order = _order(run)
        holds = f"holds derivatives of order {order}" if order else "holds no derivative"
        found.has_derivative |= order > 0
        title = f"{_loss_title(run, backward)} {holds}."
        kind.tries += 1
        kind.comparisons += self._compare(run, found, title, None if backward.inputs else lost)

    def examine_derivative(self, run: LiveRun, derivative: InnerDerivative) -> None:
        """`run` evaluates what the derivative is of."""
        found = self.derivatives
        self.roles.note(run)
        found.findings += [*lost_graphs(run), *trips(run), *broadcasts(run)]
        found.keep_trials(run, derivative)
        found.has_derivative = True
        title = (
            f"The derivative at {wording.line_of(derivative.call)} is of order {derivative.order}."
        )
        self._compare(run, found, title, None)

    def examine_constant(self, run: LiveRun, backward: UserCall) -> None:
        """For a loss without a graph, on which `backward()` raises."""
        found = self.losses
        found.losses[f"The loss at {wording.line_of(backward)}"] = "has no graph."
        found.keep_trials(run, None)
        found.findings += [*lost_graphs(run), *trips(run)]
        found.doubts += [(last, lambda: not found.findings) for last in no_graph_at_all(run)]

    def _doubt_cuts(self, run: LiveRun, *, has_cause: bool) -> None:
        """A cut is meant if the program goes on with the gradient that arrives there."""
        fates, restarted = run.loop.fates, restarted_terms(run)
        for leaf, finding in restarted.items():
            self.losses.doubts.append((finding, _none_is_read([fates.history(leaf)])))
        if not (has_cause or restarted):
            unread = _none_is_read(list(map(fates.history, run.leaves)))
            self.losses.doubts += [(finding, unread) for finding in no_graph_at_all(run)]

    def _compare(
        self, run: LiveRun, found: Examined, title: str, lost: list[Finding] | None
    ) -> bool:
        """Gives whether there is no need to try this loss again.

        `lost` is None if the program's own pass is by some leaves only, and may succeed where one
        by all of them raises.
        """
        is_done = True
        if run.shadows.ran_out_of_memory:
            outcome = _OUT_OF_MEMORY
        elif not _is_comparable(run):
            outcome, is_done = _NOT_COMPARED.format("it came too late and too seldom"), False
        else:
            try:
                outcome, is_done = self._verdict(run, found)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    run.shadows.give_up()
                    outcome = _OUT_OF_MEMORY
                elif "use_reentrant" in str(error):
                    outcome = _NOT_COMPARED.format("that needs `use_reentrant=False`")
                elif lost is None:
                    outcome = _NOT_COMPARED.format("PyTorch cannot take it")
                else:
                    found.losses[title] = _NOT_COMPARED.format("`backward()` raises")
                    found.findings[:0] = failed_backward(run, error, lost)
                    raise BackwardFails from None
        if is_done or title not in found.losses:
            found.losses[title] = outcome
        return is_done

    def _verdict(self, run: LiveRun, found: Examined) -> tuple[str, bool]:
        ledger = LiveLedger(run)
        with ledger.open():
            gradients = run.backward(to_every_leaf=True)
        if run.shadows.ran_out_of_memory:
            return _OUT_OF_MEMORY, True
        weights: list[Tensor] = [x for x in gradients if x in ledger.weights]
        if not weights:
            return _NOT_COMPARED.format("it reaches no weight"), True
        if not all_finite([run.loss, *(gradients[x] for x in weights)]):
            return _NOT_COMPARED.format("it is not finite"), False
        here, *sides = (float(value) for value in run.shadows.values(run.loss))
        slopes = [(there - here) / (s * FINE.step) for there, s in zip(sides, SIDES, strict=True)]
        allowed = FINE.tolerance * ledger.spread + FINE.rounding * abs(here) / FINE.step
        agrees = math.isfinite(allowed) and is_the_slope(ledger.claimed, slopes, allowed)
        unseen = {op.call for op in run.ops if op.opaque}
        wrong = [] if agrees else blame(run, ledger.faults(), lambda node: node.call not in unseen)
        found.findings += wrong
        what = f"{gradient_of(weights)} in {self.names.summary(map(self.names.of, weights))}"
        return verdict(what, agrees=agrees, has_findings=bool(wrong)), True


def _none_is_read(leaves: list[LeafHistory]) -> Callable[[], bool]:
    return lambda: not any(leaf.was_read or leaf.holders for leaf in leaves)


def _is_comparable(run: LiveRun) -> bool:
    """Whether the whole loss was computed with float64 values beside it."""
    is_recent = all(op.number > run.compares_since for op in run.used if op.tracked)
    return run.shadows.is_on and is_recent


def _order(run: LiveRun) -> int:
    """The highest order of the derivatives that the loss is computed from."""

    def is_own(op: KernelRun) -> bool:
        return op not in run.weight_ops and (op.number > run.step_start or op.tracked)

    ops = filter(is_own, upstream([run.kernels.writer(run.loss)], is_own))
    return max((op.derivative or min(op.order, 1) for op in ops), default=0)


def _loss_title(run: LiveRun, backward: WatchedPass) -> str:
    line = wording.line_of(backward.call)
    made = run.kernels.writer(backward.roots[0]).call
    if len(backward.roots) > 1 or not made.stack or wording.line_of(made) == line:
        return f"The loss at {line}"
    made_at = wording.line_of(made)
    trained_at = f"line {line.line}" if line.file == made_at.file else line
    return f"The loss at {made_at}, trained at {trained_at},"
