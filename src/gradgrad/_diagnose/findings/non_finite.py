"""`non_finite`: the first operator to make the NaN or the infinity that spoils the result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.gradients import Deposit
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.record import KernelRun, Stack, UserCall, upstream
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._torch.subclasses import plain

_NORM = (
    "A length has no derivative at zero. Keep it away from there:\n"
    "    (v.square().sum(-1) + 1e-12).sqrt()"
)
_ROOT = (
    "Keep its argument away from zero and above it, inside the root:\n"
    "    (x + 1e-12).sqrt()  # or (x + 1e-12) ** p"
)
_MASKED = (
    "A row with every entry masked has no softmax, even if it is never used. Mask with a finite "
    "number:\n    scores.masked_fill(mask, torch.finfo(scores.dtype).min)"
)
_CURES = {
    name: cure
    for cure, names in {
        _NORM: "norm vector_norm linalg_norm linalg_vector_norm normalize cdist dist hypot std",
        _ROOT: "sqrt rsqrt pow",
        _MASKED: "softmax log_softmax logsumexp multi_head_attention_forward",
        "Keep its argument above zero:\n    x.clamp_min(1e-12).log()": "log log2 log10 xlogy",
        "Keep the divisor away from zero:\n    a / (b + 1e-12)": "div truediv rdiv reciprocal",
        "Keep its argument inside:\n    x.clamp(-1 + 1e-6, 1 - 1e-6)": "acos asin atanh arccos",
        "Subtract the largest entry first, or use `logsumexp` or `softplus`.": "exp",
    }.items()
    for name in names.split()
}
_GUARD_BRANCH = (
    "Give the unused branch a harmless argument:\n"
    "    safe = torch.where(condition, x, 1.0)\n"
    "    torch.where(condition, f(safe), other)"
)
# A `GradScaler` halves its scale at each overflow, and has run out of excuses after so many.
_MOST_OVERFLOWS = 24


def all_finite(tensors: list[Tensor]) -> bool:
    return all(bool(plain(x).detach().to_dense().isfinite().all()) for x in tensors)


def of_weights(run: WatchedRun, gradients: dict[Tensor, Tensor]) -> list[Tensor]:
    """Those of `gradients` that a step would read. Nothing reads the gradient of the points."""
    weights = set(run.weights)
    if any(isinstance(x, nn.Parameter) for x in weights):
        points = upstream(op for found in run.derivatives.evaluations for op in found.by)
        weights = {
            x for x in weights if isinstance(x, nn.Parameter) or run.kernels.writer(x) not in points
        }
    return [gradient for x, gradient in gradients.items() if x in weights or not weights]


def non_finite(subject: Subject) -> Finding:
    with WatchedRun(subject) as run:
        run.kernels.notes_non_finite = True
        run.forward()
        gradients = of_weights(run, run.backward()) if all_finite([run.loss]) else []
        return _first_non_finite(run, gradients)


class _PassOutcome(NamedTuple):
    """Of one backward pass. It has a finding if the loss or a weight's gradient is not finite."""

    finding: Finding | None
    is_in_loss: bool
    deposit: Deposit | None


class NonFinitePasses:
    """The NaNs and infinities of a program's backward passes.

    A gradient that is not finite does no harm if the program skips that step and recovers.
    """

    def __init__(self) -> None:
        # Whether the program has ended by itself, perhaps because of its last pass.
        self.has_ended = False
        self._outcomes: dict[Stack, list[_PassOutcome]] = defaultdict(list)

    def note(
        self,
        run: LiveRun,
        call: UserCall,
        gradients: Sequence[Tensor | None],
        deposit: Deposit | None,
    ) -> None:
        # A gradient may have been summed over ranks, where no op shows it.
        spoilt = [g for g in gradients if g is not None and not all_finite([g])]
        is_in_loss = not all_finite([run.loss])
        if spoilt or is_in_loss:
            self._outcomes[call.stack].append(
                _PassOutcome(_first_non_finite(run, spoilt), is_in_loss, deposit)
            )
        else:
            kept = [found for found in self._outcomes[call.stack] if _has_done_harm(found)]
            self._outcomes[call.stack] = [*kept, _PassOutcome(None, False, None)]

    @property
    def is_certain(self) -> bool:
        """Whether all that follows would only be spoilt too."""
        return any(
            len(outcomes) > _MOST_OVERFLOWS or any(map(_has_done_harm, outcomes))
            for outcomes in self._outcomes.values()
        )

    def standing(self) -> list[Finding]:
        """The first alone, since a spoilt step spoils all later losses."""
        everything = [found for outcomes in self._outcomes.values() for found in outcomes]
        harmful = [found for found in everything if _has_done_harm(found)]
        for outcomes in self._outcomes.values():
            last, deposit = outcomes[-1], outcomes[-1].deposit
            is_handled = deposit is not None and (deposit.is_scaled or deposit.is_applied)
            has_recovered = any(found.finding is None for found in outcomes)
            is_endless = len(outcomes) > _MOST_OVERFLOWS and not (deposit and deposit.is_applied)
            if is_endless or not (is_handled or (has_recovered and not self.has_ended)):
                harmful.append(last)
        return [found.finding for found in harmful if found.finding][:1]


def _has_done_harm(outcome: _PassOutcome) -> bool:
    deposit = outcome.deposit
    if deposit is None:
        return outcome.is_in_loss
    return deposit.has_spoilt_a_step or (
        outcome.is_in_loss and deposit.is_applied and not deposit.is_scaled
    )


def looked_at(run: LiveRun, *, has_died: bool) -> list[Finding]:
    """For a program that has ended: a NaN or an infinity that it has just tested for, or shown."""
    looks = [op for op in run.ops if op.name in ("_local_scalar_dense", "show", "is_nonzero")]
    recent = [op for op in looks if op.number > (run.step_start if has_died else run.last_pass)]
    seen = upstream(recent, lambda op: op.flat)
    # A loop that ends in peace may go on to plot values that are undefined in places.
    spoilt = [
        op
        for op in seen
        if _is_bad(op) and (op.tracked or op.order) and (has_died or set(op.shape) <= {1})
    ]
    if not any(map(_spoils, filter(_is_bad, upstream(spoilt, _is_bad)))):
        return []
    return [_traced(run, spoilt, "A value that the script tests")]


def _first_non_finite(run: WatchedRun, gradients: list[Tensor]) -> Finding:
    if not all_finite([run.loss]):
        return _traced(run, run.writers([run.loss]), "The loss")
    spoilt = [gradient for gradient in gradients if not all_finite([gradient])]
    return _traced(run, run.writers(spoilt), "The gradient")


def _traced(run: WatchedRun, spoilt: Iterable[KernelRun], result: str) -> Finding:
    """For a run whose ops have noted their NaNs and infinities."""
    trail = upstream(spoilt, _is_bad)
    bad = [op for op in run.ops if op in trail and _is_bad(op)]
    # An infinity that was asked for, as in a mask, comes before any fault.
    made = [op for op in bad if _spoils(op)]
    if not made:
        cause = f"{result} is not finite, and no operator in it made it so."
        return wording.finding(run, "non_finite", run.places.start, cause, "Check its data.")
    op = made[0]
    call, value = op.call, "NaN" if op.nan else "infinity"
    subject_of = wording.subject_of(run, call)
    if any(parent.name == "input" and _is_bad(parent) for parent in op.parents):
        cause = f"{result} is not finite. A tensor that {subject_of} reads holds {value} already."
        cure = "Look at the data and the weights:\n    assert x.isfinite().all()"
        return wording.finding(run, "non_finite", call, cause, cure)
    part = f"its derivative of order {op.order}" if op.order else "its value (order 0)"
    if call.in_forward_mode and not op.order:
        part = "its value or its forward-mode derivative"
    cause = f"{result} is not finite. The first {value} comes from {subject_of}, in {part}."
    if branch := _discarding_where(run, op):
        cause += (
            f" `where` at {branch.call.location} drops that branch's value, not its derivative."
        )
        return wording.finding(run, "non_finite", call, cause, _GUARD_BRANCH)
    return wording.finding(
        run, "non_finite", call, cause, _CURES.get(call.name) or wording.mend(call)
    )


def _is_bad(op: KernelRun) -> bool:
    return op.nan or op.infinite


def _spoils(op: KernelRun) -> bool:
    if op.nan:
        return True
    asked = op.name.rstrip("_") in ("masked_fill", "fill", "where", "constant_pad_nd")
    return bool(op.parents) and not asked and not any(map(_is_bad, op.parents))


def _discarding_where(run: WatchedRun, origin: KernelRun) -> KernelRun | None:
    """A `where` that hides a bad value of the call that `origin` belongs to."""
    spoilt = {op for op in run.ops if op.call is origin.call and not op.order}
    for op in run.ops:
        if not op.order and any(parent in spoilt for parent in op.parents):
            if op.name == "where" and not _is_bad(op):
                return op
            if _is_bad(op):
                spoilt.add(op)
    return None
