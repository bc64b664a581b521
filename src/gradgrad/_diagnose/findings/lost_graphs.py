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
    steps = [step for step in run.steps if step in run.used]
    for step in steps:
        if step.call.is_custom and step.order and not step.tracked and step in run.moving:
            return [_constant_backward(run, step.call)]
        if loses_graph(step):
            cause = f"A derivative of {wording.subject_of(run, step.call)} comes without a graph."
            lines = f"{cause} Autograd takes it for a constant.", wording.mend(step.call)
            return [wording.finding(run, "wrong_derivative", step.call, *lines)]
    cut = next((step.call for step in reversed(steps) if step.stopped), None)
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


def loses_graph(step: KernelRun) -> bool:
    """Whether `step` goes on without a graph from a value that its own call made with one."""
    made = (parent for parent in step.parents if parent.call is step.call)
    return (
        not (step.tracked or step.dropped_by or step.call.is_custom)
        and passes_change(step)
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

    def carries(step: KernelRun) -> bool:
        others = {parent for parent in step.parents if parent not in found}
        name = step.name.rstrip("_")
        if step.order or not passes_change(step):
            return passes_change(step)
        if others & layers or (name in ("add", "sub") and others & stepped):
            return False
        is_factor = all(
            p in step.untracked and set(p.shape) <= {1} for p in set(step.parents) - others
        )
        return not (
            name in ("mul", "div") and is_factor and step.tracked and others - run.weight_steps
        )

    for step in run.steps:
        if not found.isdisjoint(step.parents) and carries(step):
            found.add(step)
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
    """The steps that lost their graph unasked, by the call that lost it."""
    dropped: dict[UserCall, list[KernelRun]] = {}
    for step in run.steps:
        if step.dropped_by is not None:
            dropped.setdefault(step.dropped_by, []).append(step)
    return dropped


def _inert_terms(run: WatchedRun) -> Iterator[Finding]:
    trained = set(run.writers(run.leaves)) & run.weight_steps
    for call, steps in _dropped(run).items():
        rewrapped = call.name not in ("grad", "backward")
        if not rewrapped:
            weights = upstream(steps, passes_change) & run.weight_steps
            # Slopes of a formula, or of a teacher that this loss does not train, are data.
            if not weights or (trained and weights.isdisjoint(trained) and _is_target(run, steps)):
                continue
        by = [x for taken in run.calls.derivatives if taken.call is call for x in taken.inputs]
        if not (rewrapped and _cuts_a_slope(run, call, steps)) and not reaches_loss_as_a_term(
            run, steps, by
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


def _cuts_a_slope(run: WatchedRun, call: UserCall, steps: list[KernelRun]) -> bool:
    """Whether `steps` lie between a weight and the loss, or inside a derivative in the loss."""
    sources = upstream(run.calls.rewrapped.get(call, ()), passes_change)
    of_weights = not sources.isdisjoint(run.weight_steps) and not run.used.isdisjoint(steps)
    return of_weights or not differentiated(run, sources).isdisjoint(steps)


def _is_target(run: WatchedRun, steps: list[KernelRun]) -> bool:
    """Whether `steps` are still unreduced when they first meet something with a graph."""
    after = downstream(run.steps, steps)
    meeting = next((step for step in run.steps if step.tracked and step in after), None)
    return meeting is not None and any(set(p.shape) - {1} for p in meeting.parents if p in after)


def _opaque_backwards(run: WatchedRun) -> Iterator[Finding]:
    """Backwards that leave autograd, and whose results the loss goes on to differentiate."""
    for step in run.steps:
        call = step.call
        if not (step.order and call.is_custom) or step.dropped_by or step not in run.used:
            continue
        through_numpy = step.name == "import" and step.shape and wording.leaves_autograd(call.func)
        if step in run.moving and (through_numpy or wording.is_once_differentiable(call.func)):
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
    for call, steps in _dropped(run).items():
        by = [x for taken in run.calls.derivatives if taken.call is call for x in taken.inputs]
        is_of_weights = not run.moving.isdisjoint(run.writers(by))
        # `run.used` ends at a `detach`, so a gradient that the user detached is not in it.
        is_used = any(step in run.used for step in steps)
        if is_of_weights and is_used and _steps_weights(run, steps, by):
            notes.append(
                f"The gradient at {call.location} is taken without `create_graph=True`, and then "
                "steps the weights. So the loss is trained to first order: its gradient lacks the "
                "term that goes through that step. If that is meant, `.detach()` the gradient."
            )
    return list(dict.fromkeys(notes))


def _steps_weights(run: WatchedRun, steps: list[KernelRun], by: list[Tensor]) -> bool:
    after, stepped = downstream(run.steps, steps), set(run.writers(by))
    updates = (step for step in after & run.used if step.name.rstrip("_") in _UPDATES)
    return any(not stepped.isdisjoint(step.parents) for step in updates)
