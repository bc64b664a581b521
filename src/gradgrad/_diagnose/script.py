"""`python -m gradgrad check`: watch a program's first steps, and say what is wrong with them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, Self, TextIO

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradgrad._autodiff.patches import patched
from gradgrad._diagnose.findings.failures import explained
from gradgrad._diagnose.findings.non_finite import NonFinitePasses, looked_at
from gradgrad._diagnose.findings.steps import lost_gradients, stale_gradients
from gradgrad._diagnose.ledger import FINE, SIDES
from gradgrad._diagnose.passes import BackwardFails, PassExaminer
from gradgrad._diagnose.patience import Patience
from gradgrad._diagnose.report import OUT_OF_MEMORY, Finding, Report, distinct
from gradgrad._diagnose.watch.evaluation import loss_of
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.places import stack_of
from gradgrad._diagnose.watch.record import InnerDerivative, Stack, WatchedPass, upstream
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.undo import Undo
from gradgrad._optim.gauss_newton import GaussNewton
from gradgrad._torch.pytree import tensors_in

# A loop over the entries of a Jacobian takes many derivatives, and the first stand for the rest.
_MOST_DERIVATIVES = 8
# More than the rounds after which a sound program is stopped.
_REHEARSALS = 8

_CLEAN, _FINDINGS, _NOTHING_SEEN = 0, 1, 2


def check_script(program: Callable[[], object], steps: int | None = None) -> int:
    """The command, for a program that is a function in this process."""
    with ScriptExamination(steps) as examination:
        program()
    return examination.conclude()


class ScriptExamination:
    """The program runs inside this block, which stops it when it has seen enough.

    An error that a finding explains ends with the block. Any other goes on.
    """

    def __init__(self, steps: int | None = None) -> None:
        self._has_other_error = self._is_stopped = False
        # Whether memory ran out for the program itself.
        self._is_cut_short = False
        # A script is no function, so its subject begins with no place and no modules.
        subject = Subject(lambda: None, (), {})
        self._run = run = LiveRun(subject, [side * FINE.step for side in SIDES])
        self._examiner, self._non_finite = PassExaminer(), NonFinitePasses()
        self._patience = Patience(run.loop, self._examiner, steps, self._has_findings)
        # Until a loss trains: the latest derivative on each line that may be the program's last.
        self._derivatives: dict[Stack, tuple[WatchedPass, InnerDerivative]] = {}
        self._derivative_lines: set[Stack] = set()
        self._fatal: list[Finding] = []
        self._ending, self._is_finished = "", False
        run.calls.around_pass, run.loop.on_step = self._around_pass, self._before_step
        self._found, self._exits = self._examiner.losses, ExitStack()

    def __enter__(self) -> Self:
        # With this loaded, `torch.compile` is told to run eagerly, even where it is yet to be used.
        import_module("torch._dynamo")
        with ExitStack() as stack:
            for block in (patched(), self._run, self._run.loop.watching(), self._run.watching()):
                stack.enter_context(block)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._exits:
            self._end(error)
        self._run.compare(False)
        if not self._found.losses:
            self._found = self._examiner.derivatives
        self._found.try_samples()
        return not self._has_other_error

    def conclude(self, stream: TextIO | None = None) -> int:
        """Print the report, and give the exit status."""
        report = self.report()
        print(report, file=stream, flush=True)
        if not report.ok or self._has_other_error:
            return _FINDINGS
        return _CLEAN if self._found.losses and not self._is_cut_short else _NOTHING_SEEN

    def report(self) -> Report:
        run, found = self._run, self._found
        untrained, notes = self._examiner.roles.judge(run)
        findings = [*self._fatal, *found.standing(), *self._non_finite.standing(), *untrained]
        findings = distinct([*findings, *self._faults_of_steps(has_cause=bool(findings))])
        losses = [f"{title} {outcome}" for title, outcome in found.losses.items()]
        notes = [*found.notes, *losses, *notes, *self._patience.notes(), self._ending]
        headline = ""
        if self._is_cut_short or run.shadows.ran_out_of_memory:
            headline = OUT_OF_MEMORY
        elif self._has_other_error:
            headline = "the script was ended by an error that is not about derivatives"
        elif not found.losses:
            how = "ended" if self._is_finished else "was stopped"
            headline = f"the script {how} without a backward pass, so nothing was examined"
        elif not found.has_derivative:
            headline = "no loss with a derivative in it was reached"
        return Report(findings, list(filter(None, dict.fromkeys(notes))), headline)

    def _faults_of_steps(self, *, has_cause: bool) -> list[Finding]:
        is_over = (self._is_finished or self._patience.has_given_up) and not has_cause
        return [
            *lost_gradients(self._run, is_over=is_over),
            *stale_gradients(self._run, self._examiner.roles.named),
        ]

    def _has_findings(self) -> bool:
        found = self._examiner.losses.standing() or self._examiner.roles.judge(self._run)[0]
        return bool(found or self._non_finite.standing() or self._faults_of_steps(has_cause=False))

    def _stop(self) -> NoReturn:
        """The program's own handlers let this pass, and the interpreter prints nothing for it."""
        self._is_stopped = True
        raise SystemExit

    def _end(self, error: BaseException | None) -> None:
        run = self._run
        run.kernels.suspended = False
        self._non_finite.has_ended = not self._is_stopped
        with run.kernels.paused():
            run.loop.fates.settle_all()
            if isinstance(error, KeyboardInterrupt):
                self._has_other_error = True
            elif not (error is None or self._is_stopped or isinstance(error, SystemExit)):
                self._explain(error)
            elif not self._is_stopped:
                # A guard may end the loop in peace.
                self._is_finished = True
                self._fatal += looked_at(run, has_died=False)
            if not (self._patience.passes or self._is_cut_short):
                for backward, derivative in self._derivatives.values():
                    self._examine_derivative(backward, derivative)
        self._derivatives.clear()

    def _explain(self, error: BaseException) -> None:
        run, stack = self._run, stack_of(error)
        where = f" at {stack[-1].location}" if stack else ""
        if is_out_of_memory(error):
            self._is_cut_short = True
            self._ending = f"Memory ran out{where}. Pass the script a smaller batch."
            return
        failed = next((d for d in run.derivatives.taken[-1:] if not d.is_done), None)
        roots = failed.outputs if failed and not failed.inputs else []
        is_constant = len(roots) == 1 and roots[0].numel() == 1 and not roots[0].requires_grad
        if failed and is_constant:
            self._examiner.examine_constant(run.at(roots[0], failed.call), failed.call)
        elif (finding := explained(run, error)) is not None:
            self._fatal.append(finding)
        else:
            self._fatal += looked_at(run, has_died=True)
        if is_constant or self._fatal or self._non_finite.standing():
            said = str(error).partition("\n")[0]
            self._ending = f"The script died{where}, of {type(error).__name__}: {said}"
        else:
            self._has_other_error = True

    def _before_step(self, optimizer: Optimizer, closure: Any) -> bool:
        if self._patience.is_over_at_step():
            self._stop()
        if not isinstance(optimizer, GaussNewton) or closure is None:
            return True
        # It takes the derivatives itself, and very slowly where it is watched. So its closure is
        # run here, and before the first step often enough that the step is seldom needed.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        with Undo() as undo, torch.enable_grad():
            for weight in weights:
                undo.tensor(weight)
            for _ in range(1 if self._run.loop.hold(optimizer).steps else _REHEARSALS):
                self._run.loop.evaluate(partial(self._as_closure, closure, weights))
        return False

    def _as_closure(self, closure: Callable[[], Any], weights: list[Tensor]) -> None:
        """`closure` may call `backward()` itself, or return residuals."""
        passes = self._patience.passes
        for weight in weights:
            weight.grad = None
        residuals = [y for y in tensors_in(closure()) if y.requires_grad]
        if residuals and passes == self._patience.passes:
            terms = [(y * y.conj()).real.mean() for y in residuals]
            # The points may have a history from before the step, which the next call needs too.
            sum(terms[1:], terms[0]).backward(retain_graph=True)

    @contextmanager
    def _around_pass(self, backward: WatchedPass, derivative: InnerDerivative) -> Iterator[None]:
        run = self._run
        leaves_gradients = backward.call.func is not torch.autograd.grad
        if not (backward.trains or (leaves_gradients and not backward.inputs)):
            self._before_derivative(backward, derivative)
            yield
            return
        evaluation = self._before_loss(backward)
        with run.kernels.paused():
            leaves = [x for x in backward.inputs or evaluation.leaves if x.is_leaf]
        with (
            run.loop.depositing(backward.call, leaves)
            if leaves_gradients
            else nullcontext() as deposit
        ):
            yield
        with run.kernels.paused():
            if leaves_gradients:
                gradients = [x.grad for x in leaves if run.loop.is_weight(x)]
            else:
                gradients = backward.results
                for x in leaves:
                    run.loop.follow(x).is_read = True
            self._non_finite.note(evaluation, backward.call, gradients, deposit)
            run.after_pass(backward)
        run.compare(self._patience.compares)

    def _before_loss(self, backward: WatchedPass) -> LiveRun:
        run = self._run.at(loss_of(backward), backward.call)
        self._derivatives.clear()
        with run.kernels.paused():
            kind = self._examiner.kind_of(run, backward)
            if self._non_finite.is_certain or self._patience.is_over_at_loss(backward, kind):
                self._stop()
            run.births.passes += 1
            if kind.is_due:
                try:
                    self._examiner.examine_loss(run, backward, kind)
                except BackwardFails:
                    self._stop()
        return run

    def _before_derivative(self, backward: WatchedPass, derivative: InnerDerivative) -> None:
        if backward.internal:
            return
        with self._run.kernels.paused():
            if self._patience.is_over_at_derivative(backward):
                self._stop()
        stack, lines = backward.call.stack, self._derivative_lines
        if self._patience.passes or (stack not in lines and len(lines) >= _MOST_DERIVATIVES):
            return
        # A derivative that this one is made from is examined as a part of it.
        behind = upstream(derivative.of)
        for line, (_, earlier) in list(self._derivatives.items()):
            if not behind.isdisjoint(earlier.of):
                del self._derivatives[line]
        if backward.keeps_graph:
            self._derivatives[stack] = backward, derivative
        elif stack not in lines:
            # Its graph is about to be freed, so there is no waiting to see whether a loss follows.
            self._examine_derivative(backward, derivative)
        lines.add(stack)

    def _examine_derivative(self, backward: WatchedPass, derivative: InnerDerivative) -> None:
        with self._run.kernels.paused(False):
            run = self._run.at(loss_of(backward), backward.call)
        with run.kernels.paused():
            self._examiner.examine_derivative(run, run.derivatives.anticipated(derivative))
