"""`inert_term` and `not_differentiable`: values that reach the loss without their graph."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import Evaluation
from gradgrad._diagnose.watch.record import Call, Step, downstream, passes_change, upstream
from gradgrad._ir.location import Location
from gradgrad._torch.engine import nodes_below


def lost_graphs(run: Evaluation) -> list[Finding]:
    return [*_inert_terms(run), *_opaque_backwards(run), *_trips(run)]


def no_graph_at_all(run: Evaluation) -> list[Finding]:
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


def loses_graph(step: Step) -> bool:
    """Whether `step` goes on without a graph from a value that its own call made with one."""
    made = (parent for parent in step.parents if parent.call is step.call)
    return (
        not (step.tracked or step.dropped_by or step.call.is_custom)
        and passes_change(step)
        and any(parent.tracked and passes_change(parent) for parent in made)
    )


def reaches_loss_as_a_term(run: Evaluation, starts: list[Step], by: list[Tensor]) -> bool:
    """Whether the loss is a function of `starts`, a derivative by `by`, in its own right.

    It is not if the derivative only says where to evaluate the model, as in an adversarial or an
    inner step, or how much to weigh another term.
    """
    layers = set(run.writers([x for x in run.weights if x.numel() > 1]))
    stepped = run.moving.intersection(run.writers(by))
    found = set(starts)

    def carries(step: Step) -> bool:
        others = {parent for parent in step.parents if parent not in found}
        name = step.name.rstrip("_")
        if step.order or not passes_change(step):
            return passes_change(step)
        if others & layers or (name in ("add", "sub") and others & stepped):
            return False
        is_factor = all(p in step.loose and set(p.shape) <= {1} for p in set(step.parents) - others)
        return not (
            name in ("mul", "div") and is_factor and step.tracked and others - run.weight_steps
        )

    for step in run.steps:
        if not found.isdisjoint(step.parents) and carries(step):
            found.add(step)
    return run.kernels.writer(run.loss) in found


def missing_create_graph(run: Evaluation, call: Call, effect: str) -> Finding:
    return wording.finding(
        run,
        "inert_term",
        call,
        f"This derivative is taken without `create_graph=True`, so it has no graph. {effect}",
        "Keep the graph:",
        "    torch.autograd.grad(y.sum(), x, create_graph=True)",
        "If a constant is meant, say so with `.detach()`.",
    )


def _inert_terms(run: Evaluation) -> Iterator[Finding]:
    dropped: dict[Call, list[Step]] = {}
    for step in run.steps:
        if step.dropped_by is not None:
            dropped.setdefault(step.dropped_by, []).append(step)
    trained = set(run.writers(run.leaves)) & run.weight_steps
    for call, steps in dropped.items():
        rewrapped = call.name not in ("grad", "backward")
        if not rewrapped:
            weights = upstream(steps, passes_change) & run.weight_steps
            # Slopes of a formula, or of a teacher that this loss does not train, are data.
            if not weights or (trained and weights.isdisjoint(trained) and _is_target(run, steps)):
                continue
        by = [x for taken in run.calls.derivatives if taken.call is call for x in taken.inputs]
        if not reaches_loss_as_a_term(run, steps, by):
            continue
        if rewrapped:
            cause = "This makes a new tensor from the numbers alone, so they train nothing. Write:"
            yield wording.finding(run, "inert_term", call, cause, "    torch.stack([a, b])")
        else:
            effect = "Its value is in the loss, but the weights get no gradient from it."
            yield missing_create_graph(run, call, effect)


def _is_target(run: Evaluation, steps: list[Step]) -> bool:
    """Whether `steps` are still unreduced when they first meet something with a graph."""
    after = downstream(run.steps, steps)
    meeting = next((step for step in run.steps if step.tracked and step in after), None)
    return meeting is not None and any(set(p.shape) - {1} for p in meeting.parents if p in after)


def _opaque_backwards(run: Evaluation) -> Iterator[Finding]:
    """Backwards that leave autograd, and whose results the loss goes on to differentiate."""
    for step in run.steps:
        call = step.call
        if not (step.order and call.is_custom) or step.dropped_by or step not in run.used:
            continue
        through_numpy = step.name == "import" and step.shape and wording.leaves_autograd(call.func)
        if step in run.moving and (through_numpy or wording.is_once_differentiable(call.func)):
            yield wording.opaque_backward(run, call)


def _constant_backward(run: Evaluation, call: Call) -> Finding:
    if wording.leaves_autograd(call.func):
        return wording.opaque_backward(run, call)
    cause = (
        f"The derivative of order 2 of {wording.subject_of(run, call)} is wrong: its backward "
        "gives a result without a graph, which autograd takes for a constant."
    )
    return wording.finding(run, "wrong_derivative", call, cause, wording.use_register(call.func))


def _trips(run: Evaluation) -> Iterator[Finding]:
    """Values that go out to NumPy or a list, and come back into what is differentiated."""
    imports = run.kernels.imports
    for location, export in {e.call.location: e for e in run.calls.exports}.items():
        sources = upstream(
            [export.source], lambda step: step.name == "detach" or passes_change(step)
        )
        needed = run.used if not sources.isdisjoint(run.weight_steps) else set()
        for taken in run.calls.derivatives:
            if not sources.isdisjoint(run.writers(taken.inputs)):
                needed = needed | upstream(run.writers(taken.outputs), passes_change)
        returns = [i for i, (step, _) in enumerate(imports) if step in needed]
        if returns and _changes(run, location, returns):
            yield wording.finding(
                run,
                "not_differentiable",
                export.call,
                "This tensor leaves PyTorch for NumPy or Python, and what is computed from it "
                "comes back into the loss without a graph. The derivative through it is lost.",
                "Write the step in torch operations, such as `torch.sin(x)` for `np.sin`, or as a "
                "custom Function. If a constant is meant, say so:",
                "    with torch.no_grad():",
                "        constant = torch.from_numpy(step(x.detach().numpy()))",
            )


def _changes(run: Evaluation, export: Location, returns: list[int]) -> bool:
    """Whether any of these imports changes when what is exported does."""

    def imported(jolted: Location | None) -> list[Tensor]:
        with Evaluation(run.subject) as again:
            again.calls.jolted = jolted
            again.forward()
            return [
                x.detach().clone() for i, (_, x) in enumerate(again.kernels.imports) if i in returns
            ]

    first, second, jolted = imported(None), imported(None), imported(export)
    # An import that differs of its own accord, such as noise, proves nothing.
    return any(
        torch.equal(a, b) and not torch.equal(a, c)
        for a, b, c in zip(first, second, jolted, strict=False)
    )
