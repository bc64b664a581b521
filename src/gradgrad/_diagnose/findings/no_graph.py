"""`inert_term`: a loss, or a term of one, whose graph leads to no weight."""

from torch import Tensor, nn

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.lost_graphs import loses_graph
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.flow import flows
from gradgrad._diagnose.watch.record import KernelRun, UserCall, downstream, upstream
from gradgrad._effects.walk import nodes_below
from gradgrad._torch.engine import function_class

_COPYING = ("clone", "copy_", "_to_copy", "detach")


def no_graph_at_all(run: WatchedRun) -> list[Finding]:
    """For a loss that would train nothing."""
    older_graphs = {x.grad_fn for x in run.kernels.outside} - {None}
    if set(run.leaves) & set(run.weights) or older_graphs & set(nodes_below([run.loss.grad_fn])):
        return []
    ops = [op for op in run.ops if op in run.used and op not in run.weight_ops]
    for op in ops:
        if op.call.is_custom and op.order and not op.tracked and op in run.moving:
            return [_constant_backward(run, op.call)]
        if loses_graph(op):
            cause = f"A derivative of {wording.subject_of(run, op.call)} comes without a graph."
            lines = f"{cause} Autograd takes it for a constant.", wording.mend(op.call)
            return [wording.finding(run, "wrong_derivative", op.call, *lines)]
    # A reentrant checkpoint gives its weights their gradients in a backward pass of its own.
    has_function = any(map(function_class, nodes_below([run.loss.grad_fn])))
    if has_function and run.kernels.writer(run.loss) in run.moving and not run.can_repeat:
        return []
    cut = _last_cut(run, ops)
    reason = (
        "The graph is cut on this line. Take the weights' part of the loss out of `no_grad`, and "
        "remove its `.detach()`, `.data`, `Variable` or `detach=True`."
        if cut
        else "Check that it calls the model outside `no_grad`, and that the weights are not "
        "frozen:\n    model.requires_grad_(True)"
    )
    cause = "The loss has no gradient for any weight, so it trains nothing."
    return [wording.finding(run, "inert_term", cut or run.places.start, cause, reason)]


def _last_cut(run: WatchedRun, ops: list[KernelRun]) -> UserCall | None:
    # A program's weights are not known as such until autograd has followed them.
    weights = run.weight_ops | set(run.writers([x for x in run.births.of if x.requires_grad]))
    after = downstream(run.ops, weights, lambda op: not op.flat) - weights
    cuts = (op.call if op.stopped else op.detached_by for op in reversed(ops) if op in after)
    return next(filter(None, cuts), None)


def _constant_backward(run: WatchedRun, call: UserCall) -> Finding:
    if wording.leaves_autograd(call.func):
        return wording.opaque_backward(run, call)
    cause = (
        f"The derivative of order 2 of {wording.subject_of(run, call)} is wrong: its backward "
        "gives a result without a graph, which autograd takes for a constant."
    )
    return wording.finding(run, "wrong_derivative", call, cause, wording.use_register(call.func))


def restarted_terms(run: WatchedRun) -> dict[Tensor, Finding]:
    """The numbers in the loss that were computed from the weights, and then made new leaves."""
    found = {}
    for x in run.leaves:
        if x.numel() != 1 or isinstance(x, nn.Parameter) or x in run.derivatives.points:
            continue
        if (writer := run.kernels.writer(x)) not in run.weight_ops and (cut := _cut(run, writer)):
            found[x] = wording.finding(
                run,
                "inert_term",
                cut,
                "This makes a new leaf from the value of a term. Its gradient stops there, so the "
                "term trains nothing. `requires_grad=True` only keeps `backward()` from raising.",
                "Use the term as it is. If that raises, its graph is lost further up.",
            )
    return found


def _cut(run: WatchedRun, writer: KernelRun) -> UserCall | None:
    behind = upstream([writer], lambda op: op.name in _COPYING)
    if any(op.tracked and op in run.moving for op in behind):
        return writer.detached_by or writer.call
    if writer.name != "import":
        return None
    numbers = (
        op for op in run.ops if op.name == "_local_scalar_dense" and op.number < writer.number
    )
    of_weights = (op for op in numbers if not run.moving.isdisjoint(op.parents))
    return (
        writer.call if any(flows(op.call.stack, writer.call.stack) for op in of_weights) else None
    )
