"""`inert_term` and `not_differentiable`: values that reach the loss without their graph."""

from collections.abc import Iterator

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.trips import differentiated, trips
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import KernelRun, UserCall, downstream, passes_change, upstream
from gradgrad._effects.walk import nodes_below

_UPDATES = ("add", "sub", "rsub", "addcmul", "addcdiv", "_foreach_add", "_foreach_sub")


def lost_graphs(run: WatchedRun) -> list[Finding]:
    return [*_inert_terms(run), *_opaque_backwards(run), *trips(run)]


def no_graph_at_all(run: WatchedRun) -> list[Finding]:
    """For a loss that would train nothing."""
    older_graphs = {x.grad_fn for x in run.kernels.outside} - {None}
    if set(run.leaves) & set(run.weights) or older_graphs & set(nodes_below([run.loss.grad_fn])):
        return []
    ops = [op for op in run.ops if op in run.used]
    for op in ops:
        if op.call.is_custom and op.order and not op.tracked and op in run.moving:
            return [_constant_backward(run, op.call)]
        if loses_graph(op):
            cause = f"A derivative of {wording.subject_of(run, op.call)} comes without a graph."
            lines = f"{cause} Autograd takes it for a constant.", wording.mend(op.call)
            return [wording.finding(run, "wrong_derivative", op.call, *lines)]
    cut = next((op.call for op in reversed(ops) if op.stopped), None)
    reason = (
        "The graph is cut on this line. Take the weights' part of the loss out of `no_grad`, and "
        "remove its `.detach()` or `detach=True`."
        if cut and run.weights
        else "Check that it calls the model, and that the weights are not frozen:\n"
        "    model.requires_grad_(True)"
    )
    call = cut if cut and run.weights else run.places.start
    cause = "The loss has no gradient for any weight, so it trains nothing."
    return [wording.finding(run, "inert_term", call, cause, reason)]


def loses_graph(op: KernelRun) -> bool:
    """Whether `op` goes on without a graph from a value that its own call made with one."""
    made = (parent for parent in op.parents if parent.call is op.call)
    return (
        not (op.tracked or op.dropped_by or op.call.is_custom)
        and passes_change(op)
        and any(parent.tracked and passes_change(parent) for parent in made)
    )


def reaches_loss_as_a_term(run: WatchedRun, starts: list[KernelRun], by: list[Tensor]) -> bool:
    """Whether the loss is a function of `starts`, a derivative by `by`, in its own right.

    It is not if the derivative only says where to evaluate the model, as in an adversarial or an
    inner step, or how much to weigh another term.
    """
    layers = set(run.writers([x for x in run.weights if x.numel() > 1]))
    stepped = run.moving.intersection(run.writers(by))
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


def missing_create_graph(run: WatchedRun, call: UserCall, effect: str) -> Finding:
    return wording.finding(
        run,
        "inert_term",
        call,
        f"This derivative is taken without `create_graph=True`, so it has no graph. {effect}",
        "Keep the graph:",
        "    torch.autograd.grad(y.sum(), x, create_graph=True)",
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
    trained = set(run.writers(run.leaves)) & run.weight_ops
    for call, ops in _dropped(run).items():
        rewrapped = call.name not in ("grad", "backward")
        if not rewrapped:
            weights = upstream(ops, passes_change) & run.weight_ops
            # Slopes of a formula, or of a teacher that this loss does not train, are data.
            if not weights or (trained and weights.isdisjoint(trained) and _is_target(run, ops)):
                continue
        by = [x for taken in run.calls.derivatives if taken.call is call for x in taken.inputs]
        if not (rewrapped and _cuts_a_slope(run, call, ops)) and not reaches_loss_as_a_term(
            run, ops, by
        ):
            continue
        if rewrapped:
            cause = (
                "This makes a new tensor from the numbers alone, so no derivative passes. Write:"
            )
            yield wording.finding(run, "inert_term", call, cause, "    torch.stack([a, b])")
        else:
            effect = "Its value is in the loss, but the weights get no gradient from it."
            yield missing_create_graph(run, call, effect)


def _cuts_a_slope(run: WatchedRun, call: UserCall, ops: list[KernelRun]) -> bool:
    """Whether `ops` lie between a weight and the loss, or inside a derivative in the loss."""
    sources = upstream(run.calls.rewrapped.get(call, ()), passes_change)
    of_weights = not sources.isdisjoint(run.weight_ops) and not run.used.isdisjoint(ops)
    return of_weights or not differentiated(run, sources).isdisjoint(ops)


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


def _constant_backward(run: WatchedRun, call: UserCall) -> Finding:
    if wording.leaves_autograd(call.func):
        return wording.opaque_backward(run, call)
    cause = (
        f"The derivative of order 2 of {wording.subject_of(run, call)} is wrong: its backward "
        "gives a result without a graph, which autograd takes for a constant."
    )
    return wording.finding(run, "wrong_derivative", call, cause, wording.use_register(call.func))


def first_order_steps(run: WatchedRun) -> list[str]:
    """Notes on inner steps whose gradient has no graph, as in first-order MAML."""
    notes = []
    for call, ops in _dropped(run).items():
        by = [x for taken in run.calls.derivatives if taken.call is call for x in taken.inputs]
        is_of_weights = not run.moving.isdisjoint(run.writers(by))
        # `run.used` ends at a `detach`, so a gradient that the user detached is not in it.
        is_used = any(op in run.used for op in ops)
        if is_of_weights and is_used and _steps_weights(run, ops, by):
            notes.append(
                f"The gradient at {call.location} is taken without `create_graph=True`, and then "
                "steps the weights. So the loss is trained to first order: its gradient lacks the "
                "term that goes through that step. If that is meant, `.detach()` the gradient."
            )
    return list(dict.fromkeys(notes))


def _steps_weights(run: WatchedRun, ops: list[KernelRun], by: list[Tensor]) -> bool:
    after, stepped = downstream(run.ops, ops), set(run.writers(by))
    updates = (op for op in after & run.used if op.name.rstrip("_") in _UPDATES)
    return any(not stepped.isdisjoint(op.parents) for op in updates)
