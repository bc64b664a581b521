"""`non_finite`: the first operator to make the NaN or the infinity that spoils the result."""

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import KernelRun, upstream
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


def all_finite(tensors: list[Tensor]) -> bool:
    return all(bool(plain(x).detach().to_dense().isfinite().all()) for x in tensors)


def non_finite(subject: Subject) -> Finding:
    with WatchedRun(subject) as run:
        run.kernels.notes_non_finite = True
        run.forward()
        return first_non_finite(run, run.backward() if all_finite([run.loss]) else {})


def first_non_finite(run: WatchedRun, gradients: dict[Tensor, Tensor]) -> Finding:
    """For a run whose ops have noted their NaNs and infinities."""
    in_loss = not all_finite([run.loss])
    spoilt = [run.loss] if in_loss else [g for g in gradients.values() if not all_finite([g])]
    trail = upstream(run.writers(spoilt), _is_bad)
    result = "The loss" if in_loss else "The gradient"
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
