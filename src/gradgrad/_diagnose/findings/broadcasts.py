"""`broadcast`: a column `(N, 1)` meets a vector `(N,)`, and gives `(N, N)` by accident."""

from collections.abc import Iterator

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import Broadcast, KernelRun, downstream, upstream

_ERROR_TERMS = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "pow", "abs"})
_LINEAR = frozenset({"add", "sub", "rsub", "subtract", "neg"})
_REDUCTIONS = ("sum", "mean", "linalg_vector_norm", "norm", "max", "amax")


def broadcasts(run: WatchedRun) -> Iterator[Finding]:
    calls = {found.call for found in run.calls.broadcasts}
    ops = [op for op in run.ops if not op.order]
    made = [op for op in ops if op.call in calls]
    for found in run.calls.broadcasts:
        own = [op for op in made if op.call is found.call]
        if not run.used.isdisjoint(own) and _is_accident(found, own, ops, made):
            rows = found.rows
            yield wording.finding(
                run,
                "broadcast",
                found.call,
                f"`{found.call.name}` meets a column of shape ({rows}, 1) and a vector of shape "
                f"({rows},). They broadcast to ({rows}, {rows}), which pairs every row with every "
                "other.",
                "Give both the same shape:",
                "    column.squeeze(1) - vector",
                "If all pairs are meant, say so: `column - vector[None, :]`.",
            )


def _is_accident(
    found: Broadcast, own: list[KernelRun], ops: list[KernelRun], made: list[KernelRun]
) -> bool:
    # A tensor set against itself is a table of pairs.
    if found.column is found.vector and found.axis_added:
        return False
    square = (found.rows, found.rows)
    is_square = lambda op: op.shape == square and "mm" not in op.name  # noqa: E731
    table = downstream(ops, filter(is_square, own), is_square)
    accidents = downstream(ops, filter(is_square, made), is_square)
    readers = [op for op in ops if op not in table and not table.isdisjoint(op.parents)]
    readers = [op for op in readers if not op.stopped]
    # A real table meets other tables, or operators that make sense only on one.
    if any(p.shape == square and p not in accidents for op in table - set(own) for p in op.parents):
        return False
    if any(op.name not in _REDUCTIONS and "loss" not in op.name for op in readers):
        return False
    if _changes_nothing(found, own, table, readers):
        return False
    if found.axis_added is None:
        return True
    # The user added the axis, so only what reads as a mean error counts against it.
    if any(op.name.rstrip("_") not in _ERROR_TERMS for op in table):
        return False
    if any(op.shape for op in readers):
        return False
    is_slope = any(op.order for op in upstream([found.column]))
    is_slope_too = any(op.order for op in upstream([found.vector]))
    return found.axis_added != found.call.location or is_slope != is_slope_too


def _changes_nothing(
    found: Broadcast, own: list[KernelRun], table: set[KernelRun], readers: list[KernelRun]
) -> bool:
    """Whether the table's mean is the same as that of its diagonal, which is what was meant."""
    if found.reduction != "mean" and not table:
        return False
    if any(op.name not in ("mean", "max", "amax") or op.shape for op in readers):
        return False

    def meets_only_numbers(op: KernelRun) -> bool:
        return all(parent in table or set(parent.shape) <= {1} for parent in op.parents)

    def is_linear(op: KernelRun) -> bool:
        name = op.name.rstrip("_")
        is_scaled = op.parents[0] in table and table.isdisjoint(op.parents[1:])
        is_scaled |= name == "mul" and table.isdisjoint(op.parents[:1])
        return name in _LINEAR or (name in ("mul", "div") and is_scaled and meets_only_numbers(op))

    if found.is_uniform:
        return found.call.name != "dist" and all(map(meets_only_numbers, table.difference(own)))
    is_mean = bool(table) and all(op.name == "mean" for op in readers)
    return is_mean and all(map(is_linear, table)) and found.call.name in _LINEAR
