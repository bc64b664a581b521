"""`stale_graph`, and the other findings for a loss or a backward pass that raises."""

import re

from torch.autograd.graph import Node

from gradgrad._autodiff import graph_errors
from gradgrad._autodiff.graph_errors import Diagnosis, diagnose
from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.lost_graphs import without_graph
from gradgrad._diagnose.findings.missing import missing_gradient
from gradgrad._diagnose.report import Finding, Kind
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.places import stack_of
from gradgrad._diagnose.watch.record import UserCall, upstream
from gradgrad._effects.walk import nodes_below
from gradgrad._torch.engine import unpacking_error
from gradgrad.errors import DerivativeError, RowsCoupledError, StaleGraphError


def failure(run: WatchedRun, error: Exception) -> Finding:
    """The finding behind `error`, which is raised again if it is not about derivatives."""
    if (finding := explained(run, error)) is None:
        raise error
    return finding


def explained(run: WatchedRun, error: BaseException) -> Finding | None:
    if is_out_of_memory(error):
        return None
    here = _place(run, error)
    original = error.__cause__ if isinstance(error, DerivativeError) else error
    # A pass that fails is the last to have begun, and has no results.
    failed = next((d for d in run.derivatives.taken[-1:] if not d.is_done), None)
    roots = failed.outputs if failed else [run.loss] if hasattr(run, "loss") else []
    diagnosis = original and diagnose(original, roots, failed.inputs if failed else ())
    if not diagnosis:
        if isinstance(error, DerivativeError):
            return _refusal(run, error, here)
        call, order = run.kernels.unfinished or (here, 0)
        if order < 2 or call.is_custom or not isinstance(error, RuntimeError):
            return missing_gradient(run, error)
        return _lacks_rule(run, call, f"Its derivative of order {order} raises: {error}")

    fault = diagnosis.fault
    if fault.error is StaleGraphError:
        return _stale(run, diagnosis, here)
    if fault is graph_errors.NO_GRAPH:
        before = upstream(run.writers(roots), lambda op: not op.stopped)
        if dropped := next((s.dropped_by for s in run.ops if s in before and s.dropped_by), None):
            return without_graph(run, dropped, "A later derivative of it raises an error.")
    if fault is graph_errors.ONCE:
        for op in run.ops:
            if op.order and op.call.is_custom and wording.is_once_differentiable(op.call.func):
                return wording.opaque_backward(run, op.call)
    in_call = fault in (graph_errors.NO_FORWARD_RULE, graph_errors.NO_BATCHING_RULE)
    if in_call and not failed and here.func:
        return _lacks_rule(run, here, diagnosis.cause)
    if diagnosis.operator and (lacking := _call_of(run, diagnosis.operator)):
        return _lacks_rule(run, lacking, diagnosis.cause)
    unused = fault in (graph_errors.UNUSED, graph_errors.LATE_SLICE)
    kind: Kind = "vanishing_derivative" if unused else "not_differentiable"
    return wording.finding(run, kind, here, diagnosis.cause, fault.cure)


def failed_backward(run: WatchedRun, error: RuntimeError, lost: list[Finding]) -> list[Finding]:
    """The finding for a gradient that raises, unless it follows from one of `lost`."""
    failed = failure(run, error)
    # A derivative that keeps no graph frees that of the forward pass too: one fault.
    return [] if lost and failed.kind == "stale_graph" and "freed" in failed.message else [failed]


def _lacks_rule(run: WatchedRun, call: UserCall, why: str) -> Finding:
    cause = f"{wording.subject_of(run, call)} cannot be differentiated as the loss needs. {why}"
    return wording.finding(
        run, "not_differentiable", call, wording.sentence(cause), wording.mend(call)
    )


def _place(run: WatchedRun, error: BaseException) -> UserCall:
    """The last line of the user's that `error` passed through."""
    lines = [site.location for site in stack_of(error)]
    if not lines:
        return run.places.start
    last = run.places.last
    return last if last.location == lines[-1] else UserCall("", lines[-1])


def _refusal(run: WatchedRun, error: DerivativeError, here: UserCall) -> Finding:
    """One of gradgrad's own errors, which already says what to do."""
    kind: Kind = "not_differentiable"
    if isinstance(error, RowsCoupledError | StaleGraphError):
        kind = "rows_coupled" if isinstance(error, RowsCoupledError) else "stale_graph"
    # The error may be raised after the line that it is about has run.
    said = str(error)
    about = (
        op.call
        for op in run.ops
        if said.startswith((f"{op.call.location} ", f"{op.call.location}:"))
    )
    here = here if said.startswith(f"{here.location}:") else next(about, here)
    named = (s.call for s in run.ops if s.call.is_custom and s.call.name in str(error))
    return wording.finding(run, kind, next(named, here), str(error))


def _stale(run: WatchedRun, diagnosis: Diagnosis, here: UserCall) -> Finding:
    fault, origin = diagnosis.fault, diagnosis.origin

    def is_stale(node: Node) -> bool:
        return bool(re.search(fault.pattern, unpacking_error(node)))

    for tensor, reader in run.kernels.outside.items():
        if any(map(is_stale, nodes_below([tensor.grad_fn]))):
            built = f", by {origin.builder} at {origin.location}" if origin else ""
            cause = f"This line reads a tensor that was computed before the loss ran{built}."
            return wording.finding(run, "stale_graph", reader, f"{cause} {fault.cause}", fault.cure)
    roots = [x.grad_fn for taken in run.derivatives.taken for x in taken.outputs]
    for node in nodes_below([*roots, run.loss.grad_fn] if hasattr(run, "loss") else roots):
        if is_stale(node) and (maker := run.kernels.maker(node)):
            needs = f"The derivative of {wording.subject_of(run, maker[0])} needs what it saved."
            return wording.finding(
                run, "stale_graph", maker[0], f"{needs} {fault.cause}", fault.cure
            )
    return wording.finding(run, "stale_graph", here, fault.cause, fault.cure)


def _call_of(run: WatchedRun, operator: str) -> UserCall | None:
    """The call that ran the kernel that PyTorch's error names."""
    name = operator.rpartition(":")[2].strip("_")
    stem = name.partition("_backward")[0]
    for matches in (lambda kernel: kernel.strip("_") == name, lambda kernel: stem in kernel):
        if op := next((s for s in reversed(run.ops) if matches(s.name)), None):
            return op.call
    return None
