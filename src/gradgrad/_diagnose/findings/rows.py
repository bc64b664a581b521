"""`rows_coupled`: slopes at each point, taken through a statistic of the whole batch."""

from collections.abc import Iterator

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.lost_graphs import reaches_loss_as_a_term
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import KernelRun, UserCall, downstream, passes_change, upstream
from gradgrad._operators.rows import mixing_nodes
from gradgrad._torch.functorch import unwrapped

_STATISTICS = ("mean", "var", "std", "var_mean", "std_mean", "_softmax", "_log_softmax")
# Rows that are joined on purpose, such as atoms, have a total whose gradient is what is wanted.
_JOINS = ("index", "index_add", "index_select", "scatter_add", "scatter_reduce", "_cdist_forward")


def coupled_rows(run: WatchedRun) -> Iterator[Finding]:
    if not any(map(_is_statistic, run.ops)):
        return
    for taken in run.calls.derivatives:
        if taken.internal or taken.operator or len(taken.summands) != 1:
            continue
        y = taken.summands[0]
        for x, result in zip(taken.inputs, taken.results, strict=False):
            if result is None or not result.requires_grad or not _has_same_rows(y, x, run):
                continue
            between = downstream(run.ops, run.writers([x]))
            between &= upstream(run.writers([y]), passes_change)
            ops = [op for op in run.ops if op in between and not op.order]
            if any(op.name.rstrip("_") in _JOINS or _is_pairwise(op, len(x)) for op in ops):
                continue
            suspects = [op.call for op in ops if _is_statistic(op)]
            if not suspects or not reaches_loss_as_a_term(run, run.writers([result]), [x]):
                continue
            if (call := _mixer(run, y, x)) and call in suspects:
                yield wording.finding(
                    run,
                    "rows_coupled",
                    call,
                    f"{wording.sentence(wording.subject_of(run, call))} mixes the rows of the "
                    f"batch. So the derivative at {taken.call.location} is not the slope at each "
                    "point: it adds in each point's effect on all the others.",
                    "Use a layer that keeps rows apart, or fixed statistics:",
                    "    nn.LayerNorm(width)  # or model.eval(), or a constant mean and scale",
                    "For a penalty on the gradient of the batch's total, use "
                    "`gg.losses.gradient_penalty`.",
                )


def _is_statistic(op: KernelRun) -> bool:
    return op.name in _STATISTICS or "batch_norm" in op.name


def _is_pairwise(op: KernelRun, rows: int) -> bool:
    return len(op.shape) > 2 and op.shape[:2] == (rows, rows)


def _has_same_rows(y: Tensor, x: Tensor, run: WatchedRun) -> bool:
    if unwrapped(x) is not x or x in set(run.weights):
        return False
    return y.dim() > 0 and x.dim() > 0 and len(y) == len(x) > 1


def _mixer(run: WatchedRun, y: Tensor, x: Tensor) -> UserCall | None:
    try:
        node = next(iter(mixing_nodes(y, x)), None)
    except RuntimeError:  # The loss's own backward pass will fail too, and say why.
        return None
    maker = node and run.kernels.maker(node)
    return maker[0] if maker else None
