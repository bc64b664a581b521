"""`wrong_derivative`: the gradient disagrees with finite differences."""

import copy
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from gradgrad._autodiff.registry import is_mended
from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.lost_graphs import loses_graph
from gradgrad._diagnose.ledger import COARSE, FINE, Scale, WrongNode
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.slopes import Slopes
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.functions import is_the_users
from gradgrad._diagnose.watch.record import WatchedPass, upstream
from gradgrad._diagnose.watch.shadow import Diverged
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.walk import nodes_below
from gradgrad._torch.engine import function_class

_DIRECTIONS = 3
# A solver repeats one inner derivative many times, and the first few stand for the rest.
_MOST_INNER_PASSES = 16
# These differ from finite differences on purpose, or only at a kink.
_BY_CONVENTION = frozenset(
    {
        *("embedding", "_SparseEmbedding", "embedding_bag", "gumbel_softmax"),
        *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
        *("standard_gamma", "sample_dirichlet", "_Dirichlet", "normal"),
        *("relu", "leaky_relu", "hardtanh", "abs", "clamp", "clip", "clamp_min", "clamp_max"),
        *("max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk", "median"),
        *("max_pool1d", "max_pool2d", "max_pool3d"),
    }
)


def wrong_derivatives(
    subject: Subject, weights: list[Tensor], *, by_points_too: bool
) -> tuple[list[Finding], str]:
    """The findings, and a note on how the comparison went."""
    what = gradient_of(weights)
    try:
        slopes = Slopes(subject, weights)
        slopes.measure()
        seeds = [seed for seed in range(_DIRECTIONS) if not slopes.agree(seed, FINE)]
        findings = next(filter(None, (_traced(slopes, seed) for seed in seeds[:2])), [])
        if not findings and len(seeds) == _DIRECTIONS and slopes.has_custom_functions:
            seeds = [seed for seed in seeds if not slopes.agree(seed, COARSE)]
        if by_points_too and not findings:
            findings = _traced(Slopes(subject, weights, points=True), 0, only_taken=True)
    except Diverged:
        return [], (
            f"The {what} was not compared with finite differences, since the loss takes another "
            "path each time it runs. Pass it the batch, and keep counters outside it."
        )
    return findings, verdict(what, agrees=len(seeds) < _DIRECTIONS, has_findings=bool(findings))


def gradient_of(weights: list[Tensor]) -> str:
    entries = sum(x.numel() for x in weights)
    return f"gradient of {entries:,} weight{'s' * (entries != 1)}"


def verdict(what: str, *, agrees: bool, has_findings: bool) -> str:
    if has_findings:
        return f"The {what} was compared with float64 finite differences."
    if agrees:
        return f"The {what} agrees with float64 finite differences."
    return (
        f"Finite differences could not confirm the {what}, though no operator is at fault. That "
        "is usual exactly at a kink, with a gradient hook or a `padding_idx`, and where the loss "
        "changes from one call to the next."
    )


def _traced(slopes: Slopes, seed: int, *, only_taken: bool = False) -> list[Finding]:
    findings = _at_scale(slopes, seed, FINE, only_taken)
    if findings or not slopes.has_custom_functions:
        return findings
    # What a custom Function computes out of sight may be too coarse for the fine step.
    return _at_scale(slopes, seed, COARSE, only_taken)


def _at_scale(slopes: Slopes, seed: int, scale: Scale, only_taken: bool) -> list[Finding]:
    faults, run = slopes.faults(seed, scale)
    taken = {(op.call, op.order) for op in run.ops[: run.forward_ops]}

    def counts(fault: WrongNode) -> bool:
        return (not only_taken or (fault.call, fault.order) in taken) and _is_trusted(fault, scale)

    return blame(run, faults, counts)


def blame(
    run: WatchedRun, faults: list[WrongNode], counts: Callable[[WrongNode], bool]
) -> list[Finding]:
    """A finding for each fault that `counts`, at the call where it began."""
    computing = {op.call for op in run.ops if not op.order}
    faults = [fault for fault in faults if fault.call in computing or not _only_reroutes(fault)]
    found = list(filter(counts, filter(None, (_cause(run, fault) for fault in faults))))
    # The first call at fault comes first.
    first = {op.call: i for i, op in reversed(list(enumerate(run.ops)))}
    found.sort(key=lambda fault: first.get(fault.call, 0))
    return [_finding(run, fault) for fault in found]


def _is_trusted(fault: WrongNode, scale: Scale) -> bool:
    if scale is FINE:
        # Its forward may have rounded the whole step away.
        return not (fault.call.is_custom and fault.order == 1)
    # The coarse step crosses kinks, so it counts only against calls that are in doubt already.
    return fault.call.is_custom or is_mended(fault.call.func)


def _cause(run: WatchedRun, fault: WrongNode) -> WrongNode | None:
    """The fault, moved to where it began. None if it is no fault.

    A sound call loses slope too if it is given a value that moves but has no graph. Either
    another call's derivative lost that graph, or the user cut it on purpose.
    """
    call = fault.call
    if call.name in _BY_CONVENTION:
        return None
    if not fault.cut:
        return fault
    before = upstream(fault.cut, lambda op: not (op.tracked or op.stopped))
    for op in run.ops:
        in_backward = op.call.is_custom and op.order and not op.tracked
        if op in before and (in_backward or loses_graph(op)):
            return fault._replace(call=op.call, order=op.order + 1)
    return None


def _only_reroutes(fault: WrongNode) -> bool:
    """Whether a Function that computes nothing cuts a gradient, or ties it to a constant.

    That is `detach` by another name, as in the time steps of an adaptive solver.
    """
    return fault.call.is_custom and abs(fault.error - 1) <= FINE.tolerance


def _finding(run: WatchedRun, fault: WrongNode) -> Finding:
    call, order, error, _ = fault
    subject = wording.subject_of(run, call)
    if call.is_custom and order > 1 and wording.leaves_autograd(call.func):
        return wording.opaque_backward(run, call)
    which = f"The derivative of order {order}"
    if call.in_forward_mode:
        which = "The gradient of a forward-mode derivative"
    cause = (
        f"{which} of {subject} is wrong: it is {100 * error:.3g}% off finite differences along a "
        "random direction."
    )
    if not call.is_custom:
        return wording.finding(run, "wrong_derivative", call, cause, wording.mend(call))
    if order > 1:
        hint = (
            "Autograd takes any value that `forward` computed and saved, other than an input or an "
            "output, for a constant. " + wording.use_register(call.func)
        )
    else:
        hint = (
            "Its `backward` is not the derivative of its `forward`. If that is meant, as in a "
            "straight-through estimator, say so with a stop-gradient:\n"
            "    y = x + (f(x) - x).detach()"
        )
    return wording.finding(run, "wrong_derivative", call, cause, hint)


def _new_functions(backward: WatchedPass, known: set[type]) -> set[type]:
    """The user's custom Functions that an inner derivative goes through, but for the `known`."""
    if backward.trains:
        return set()
    nodes = nodes_below(root.grad_fn for root in backward.roots)
    found = {custom for custom in map(function_class, nodes) if custom is not None} - known
    return {custom for custom in found if is_the_users(custom)}


def inner_passes(run: WatchedRun) -> list[int]:
    """For each custom Function, the first inner derivative through it, by its number.

    A wrong `backward` there spoils the loss's value, and the gradient may be true to that value.
    """
    known: set[type] = set()
    numbers = []
    if any(op.call.is_custom for op in run.ops[: run.forward_ops]):
        for number, backward in enumerate(run.passes[: run.subject.ends_at][:_MOST_INNER_PASSES]):
            if fresh := _new_functions(backward, known):
                known |= fresh
                numbers.append(number)
    return numbers


def wrong_inner_derivatives(
    subject: Subject, weights: list[Tensor], passes: list[int]
) -> list[Finding]:
    findings = []
    for number in passes:
        inner = copy.copy(subject)
        inner.ends_at = number
        with suppress(Diverged):
            findings += _traced(Slopes(inner, weights, points=True), 0)
    return findings
