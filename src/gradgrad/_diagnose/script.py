"""`python -m gradgrad check`: examine the backward passes of a program as it runs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradgrad._autodiff.patches import Patches, patched
from gradgrad._diagnose.findings.broadcasts import broadcasts
from gradgrad._diagnose.findings.copies import copies_trained, throwaway_copy
from gradgrad._diagnose.findings.failures import failed_backward, failure
from gradgrad._diagnose.findings.lost_graphs import first_order_steps, lost_graphs
from gradgrad._diagnose.findings.non_finite import all_finite, first_non_finite
from gradgrad._diagnose.findings.rows import coupled_rows
from gradgrad._diagnose.findings.vanishing import vanishing_derivatives
from gradgrad._diagnose.findings.wrong import (
    MOST_INNER_PASSES,
    blame,
    gradient_of,
    new_functions,
    verdict,
)
from gradgrad._diagnose.ledger import FINE, SIDES, Ledger, dot, is_the_slope
from gradgrad._diagnose.report import Finding, Report, distinct
from gradgrad._diagnose.watch.evaluation import loss_of
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.record import BackwardPass
from gradgrad._diagnose.watch.shadow import typical_size
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.walk import nodes_below
from gradgrad._ir.location import is_user_file, running_frames

# Each kind of pass is examined this often: a layer that starts at zero hides others at first.
_EXAMINATIONS = 2
# The program is stopped after this many passes in a row of kinds that have been examined; after
# more if an optimizer has yet to take its turn, as a generator's does after five critic steps.
_QUIET_PASSES, _QUIET_PASSES_WHILE_WAITING = 2, 24
# And at the first pass that begins this long after the first of all.
_MOST_SECONDS = 30

_CLEAN, _FINDINGS, _NOTHING_SEEN = 0, 1, 2


class _StopProgram(BaseException):
    """Ends the program. It is no `Exception`, so that the program's own handlers let it pass."""


def check_script(run: Callable[[], object], steps: int | None = None) -> int:
    """Run a program for its first few steps, print what is wrong, and give the exit status."""
    examination = _Examination(run, steps)
    with examination.watching():
        try:
            run()
        except _StopProgram:
            pass
        except SystemExit as leaving:
            if leaving.code and not examination.findings:
                raise
        except RuntimeError as error:
            with examination.run.kernels.paused():
                examination.findings.append(failure(examination.run, error))
    report = examination.report()
    if report.ok and not examination.passes:
        print("gg.check: the script ended without a backward pass, so nothing was examined.")
        return _NOTHING_SEEN
    print(report)
    return _CLEAN if report.ok else _FINDINGS


_examinations: list["_Examination"] = []


def _wrap_add_param_group(original: Any) -> Any:
    """PyTorch has a hook for an optimizer's steps, and none for its making."""

    def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
        original(optimizer, group)
        for examination in _examinations:
            examination.waiting.add(id(optimizer))
            for weight in optimizer.param_groups[-1]["params"]:
                examination.run.optimized[weight] = None

    return add_param_group


_for_optimizers = Patches()
_for_optimizers.add(Optimizer, "add_param_group", _wrap_add_param_group)


class _Examination:
    def __init__(self, program: Callable[[], object], steps: int | None) -> None:
        self._steps_left = steps or 0
        self.run = LiveRun(Subject(program, (), {}), [side * FINE.step for side in SIDES])
        self.run.calls.on_pass = self._before_pass
        self.findings: list[Finding] = []
        self.passes = 0
        # The optimizers that have not yet begun a step, by `id`.
        self.waiting: set[int] = set()
        self._examined: Counter[Any] = Counter()
        self._verdicts: dict[Any, str] = {}
        self._notes: list[str] = []
        self._copies: list[tuple[Tensor, Finding]] = []
        self._quiet, self._deadline = 0, math.inf
        self._steps_before = self._inner_passes = 0
        self._functions: set[type] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        # With this loaded, `torch.compile` is told to run eagerly, even where it is yet to be used.
        import_module("torch._dynamo")
        with ExitStack() as stack:
            _examinations.append(self)
            stack.callback(_examinations.remove, self)
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            for context in (patched(), _for_optimizers.applied(), self.run, self.run.watching()):
                stack.enter_context(context)
            yield

    def report(self) -> Report:
        # Whoever reads a copy's gradient, or gives the copy to an optimizer, means to train it.
        used = self.run.calls.gradients_read, self.run.optimized
        lost = [finding for x, finding in self._copies if not any(x in table for table in used)]
        notes = dict.fromkeys([*self._notes, *self._verdicts.values()])
        return Report(distinct([*self.findings, *lost]), list(notes))

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.waiting.discard(id(optimizer))
        self._steps_left -= 1
        # The noted calls would keep the finished step's tensors alive.
        self.run.calls.forget()

    def _before_pass(self, backward: BackwardPass) -> None:
        if not backward.trains:
            self._before_inner_pass(backward)
            return
        patience = _QUIET_PASSES_WHILE_WAITING if self.waiting else _QUIET_PASSES
        if self._steps_left <= 0 and (self._quiet >= patience or time.monotonic() > self._deadline):
            raise _StopProgram
        self._deadline = min(self._deadline, time.monotonic() + _MOST_SECONDS)
        self.passes += 1
        self._quiet += 1
        with self.run.kernels.paused():
            kind = _kind_of(backward)
        if self._examined[kind] < _EXAMINATIONS:
            self._examined[kind] += 1
            self._quiet = 0
            run = self.run.at(loss_of(backward), backward.call)
            with run.kernels.paused():
                outcome = self._examine(run)
            place = backward.call.entry or backward.call.location
            self._verdicts[kind] = f"The backward pass at {place}: {outcome}"
        self._steps_before = len(self.run.ops)

    def _before_inner_pass(self, backward: BackwardPass) -> None:
        """A wrong `backward` here spoils the loss's value, and may not show in its gradient."""
        self._inner_passes += 1
        if self._inner_passes > MOST_INNER_PASSES:
            return
        with self.run.kernels.paused():
            fresh = new_functions(backward, self._functions)
        if fresh:
            self._functions |= fresh
            run = self.run.at(loss_of(backward), backward.call)
            # If this pass raises, so will the program's own.
            with run.kernels.paused(), suppress(RuntimeError):
                self._compare(run, Ledger(run, run.knows))

    def _examine(self, run: LiveRun) -> str:
        lost = lost_graphs(run)
        self.findings += [
            *lost,
            *broadcasts(run),
            *coupled_rows(run),
            *vanishing_derivatives(run)(),
        ]
        self._notes += first_order_steps(run)
        if self.passes > 1:
            fresh = set(run.ops[self._steps_before :])
            copies = [x for x in copies_trained(run) if run.kernels.writer(x) in fresh]
            self._copies += [(x, throwaway_copy(run, x)) for x in copies]
        try:
            ledger = Ledger(run, run.knows)
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                return "its gradient was not compared, since that needs `use_reentrant=False`."
            self.findings += failed_backward(run, error, lost)
            raise _StopProgram from None
        if not all_finite([run.loss, *ledger.gradients.values()]):
            self.findings.append(first_non_finite(run, ledger.gradients))
            raise _StopProgram
        return self._compare(run, ledger)

    def _compare(self, run: LiveRun, ledger: Ledger) -> str:
        directions, read = run.shadows.directions, run.shadows.read
        gradients = {x: read(g) for x, g in ledger.gradients.items() if run.values_at((x, 0))}
        if not gradients:
            return "it reaches no weight."
        what = gradient_of(list(gradients))
        here, *sides = (float(value) for value in run.shadows.values(run.loss))
        slopes = [(there - here) / (s * FINE.step) for there, s in zip(sides, SIDES, strict=True)]
        claimed = sum(dot(g, directions[x]) for x, g in gradients.items())
        spread = math.hypot(*(float(g.norm()) * typical_size(x) for x, g in gradients.items()))
        allowed = FINE.tolerance * spread + FINE.rounding * abs(here) / FINE.step
        agrees, findings = is_the_slope(claimed, slopes, allowed), []
        if not agrees:
            totals = [ledger.blank() for _ in range(1 + len(SIDES))]
            for edge in ledger.entries:
                for total, value in zip(totals, run.values_at(edge) or (), strict=False):
                    ledger.add(total, edge, value)
            faults = ledger.faults(totals[0], totals[1:], run.cuts, FINE)
            unseen = {step.call for step in run.ops if step.opaque}
            findings = blame(run, faults, lambda fault: fault.call not in unseen)
            self.findings += findings
        sentence = verdict(what, agrees=agrees, has_findings=bool(findings))
        return sentence[0].lower() + sentence[1:]


def _kind_of(backward: BackwardPass) -> Any:
    """What tells passes apart: the lines that led to one, and the operators in its graph."""
    frames = (f for f in running_frames() if is_user_file(f.f_code.co_filename))
    lines = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    nodes = list(nodes_below(root.grad_fn for root in backward.roots))
    leaves = sum(hasattr(node, "variable") for node in nodes)
    return lines, frozenset(node.name() for node in nodes), leaves
