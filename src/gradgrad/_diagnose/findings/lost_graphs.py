"""`inert_term` and `not_differentiable`: values that reach the loss without their graph."""

from collections.abc import Iterator, Sequence

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.functions import SEALED
from gradgrad._diagnose.watch.record import KernelRun, UserCall, downstream, passes_change, upstream

_UPDATES = ("add", "sub", "rsub", "addcmul", "addcdiv", "_foreach_add", "_foreach_sub")


def lost_graphs(run: WatchedRun) -> list[Finding]:
    return [*_inert_terms(run), *_opaque_backwards(run)]


def loses_graph(op: KernelRun) -> bool:
    """Whether `op` goes on without a graph from a value that its own call made with one."""
    made = (parent for parent in op.parents if parent.call is op.call)
    return (
        not (op.tracked or op.dropped_by or op.call.is_custom)
        and passes_change(op)
        and any(parent.tracked and passes_change(parent) for parent in made)
    )


def reaches_loss_as_a_term(
    run: WatchedRun, starts: list[KernelRun], by: Sequence[KernelRun]
) -> bool:
    """Whether the loss is a function of `starts`, a derivative by `by`, in its own right.

    It is not if the derivative only says where to evaluate the model, as in an adversarial or an
    inner step, or how much to weigh another term.
    """
    layers = set(run.writers([x for x in run.weights if x.numel() > 1]))
    stepped = run.moving.intersection(by)
    found = set(starts)

    def carries(op: KernelRun) -> bool:
        others = {parent for parent in op.parents if parent not in found}
        name = op.name.rstrip("_")
        if op.order or not passes_change(op):
            return passes_change(op)
        if others & layers or (name in ("add", "sub") and others & stepped):
            return False
        is_factor = all(p in op.untracked and set(p.shape) <= {1} for p in set(op.parents) - others)
        return not (name in ("mul", "div") and is_factor and op.tracked and others - run.weight_ops)

    for op in run.ops:
        if not found.isdisjoint(op.parents) and carries(op):
            found.add(op)
    return run.kernels.writer(run.loss) in found


def _missing_create_graph(run: WatchedRun, call: UserCall, effect: str) -> Finding:
    if call.spelling == "backward":
        cure = (
            "Ask for the derivative with its graph, in place of reading `.grad`:\n"
            "    torch.autograd.grad(y, x, grad_outputs, create_graph=True)"
        )
    else:
        home = "torch.autograd" if call.spelling == "grad" else "torch.autograd.functional"
        cure = f"Keep the graph:\n    {home}.{call.spelling}(..., create_graph=True)"
    return wording.finding(
        run,
        "inert_term",
        call,
        f"This derivative is taken without `create_graph=True`, so it has no graph. {effect}",
        cure,
        "If a constant is meant, say so with `.detach()`.",
    )


def _dropped(run: WatchedRun) -> dict[UserCall, list[KernelRun]]:
    """The ops that lost their graph unasked, by the call that lost it."""
    dropped: dict[UserCall, list[KernelRun]] = {}
    for op in run.ops:
        if op.dropped_by is not None:
            dropped.setdefault(op.dropped_by, []).append(op)
    return dropped


def _inert_terms(run: WatchedRun) -> Iterator[Finding]:
    for call, ops in _dropped(run).items():
        if call.spelling == SEALED:
            read = (parent for op in ops if op in run.used for parent in op.parents)
            if not run.weight_ops.isdisjoint(read):
                yield _sealed(run, call)
        elif call.name not in ("grad", "backward"):
            if _cuts_a_slope(run, call, ops):
                yield _repacked(run, call)
        elif _is_a_term(run, call, ops):
            effect = "Its value is in the loss, but the weights get no gradient from it."
            yield _missing_create_graph(run, call, effect)


def _is_a_term(run: WatchedRun, call: UserCall, ops: list[KernelRun]) -> bool:
    if run.used.isdisjoint(ops):
        return False
    trained = set(run.writers(run.leaves)) & run.weight_ops
    weights = upstream(ops, passes_change) & run.weight_ops
    # Slopes of a formula, or of a teacher that this loss does not train, are data.
    if not weights or (trained and weights.isdisjoint(trained) and _is_target(run, ops)):
        return False
    return reaches_loss_as_a_term(run, ops, call.by)


def without_graph(run: WatchedRun, call: UserCall, effect: str) -> Finding:
    """For a call that has dropped a graph, whichever way it did."""
    if call.spelling == SEALED:
        return _sealed(run, call)
    is_derivative = call.name in ("grad", "backward")
    return _missing_create_graph(run, call, effect) if is_derivative else _repacked(run, call)


def _repacked(run: WatchedRun, call: UserCall) -> Finding:
    cause = "This makes a new tensor from the numbers alone, so no derivative passes. Write:"
    return wording.finding(run, "inert_term", call, cause, "    torch.stack([a, b])")


def _sealed(run: WatchedRun, call: UserCall) -> Finding:
    if call.name == "CheckpointFunction":
        cause = (
            "No input of this reentrant checkpoint requires grad, so its result has no graph. The "
            "weights inside it get no gradient, as if they were frozen."
        )
        cure = "Use the other kind:\n    checkpoint(block, x, use_reentrant=False)"
    else:
        cause = (
            f"No argument of the custom Function `{call.name}` requires grad, so its result has no "
            "graph. The weights that it reads get no gradient."
        )
        cure = "Pass those weights to `apply`, and return their gradients from `backward`."
    return wording.finding(run, "inert_term", call, cause, cure)


def _cuts_a_slope(run: WatchedRun, call: UserCall, ops: list[KernelRun]) -> bool:
    """Whether `ops` lie between a weight and the loss, or inside a derivative in the loss."""
    sources = upstream(run.calls.rewrapped.get(call, ()), passes_change)
    of_weights = not sources.isdisjoint(run.weight_ops) and not run.used.isdisjoint(ops)
    return of_weights or not run.differentiated(sources).isdisjoint(ops)


def _is_target(run: WatchedRun, ops: list[KernelRun]) -> bool:
    """Whether `ops` are still unreduced when they first meet something with a graph."""
    after = downstream(run.ops, ops)
    meeting = next((op for op in run.ops if op.tracked and op in after), None)
    return meeting is not None and any(set(p.shape) - {1} for p in meeting.parents if p in after)


def _opaque_backwards(run: WatchedRun) -> Iterator[Finding]:
    """Backwards that leave autograd, and whose results the loss goes on to differentiate."""
    for op in run.ops:
        call = op.call
        if not (op.order and call.is_custom) or op.dropped_by or op not in run.used:
            continue
        through_numpy = op.name == "import" and op.shape and wording.leaves_autograd(call.func)
        if op in run.moving and (through_numpy or wording.is_once_differentiable(call.func)):
            yield wording.opaque_backward(run, call)


def first_order_steps(run: WatchedRun) -> list[str]:
    """Notes on inner steps whose gradient has no graph, as in first-order MAML."""
    notes = []
    for call, ops in _dropped(run).items():
        is_of_weights = not run.moving.isdisjoint(call.by)
        # `run.used` ends at a `detach`, so a gradient that the user detached is not in it.
        is_used = any(op in run.used for op in ops)
        if is_of_weights and is_used and _steps_weights(run, ops, call.by):
            notes.append(
                f"The gradient at {call.location} is taken without `create_graph=True`, and then "
                "steps the weights. So the loss is trained to first order: its gradient lacks the "
                "term that goes through that step. If that is meant, `.detach()` the gradient."
            )
    return list(dict.fromkeys(notes))


def _steps_weights(run: WatchedRun, ops: list[KernelRun], by: Sequence[KernelRun]) -> bool:
    after, stepped = downstream(run.ops, ops), set(by)
    updates = (op for op in after & run.used if op.name.rstrip("_") in _UPDATES)
    return any(not stepped.isdisjoint(op.parents) for op in updates)
