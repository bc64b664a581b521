"""`rows_coupled`: slopes at each point, taken through an operator that mixes the points."""

from collections.abc import Iterator

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.findings.lost_graphs import reaches_loss_as_a_term
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.calls import is_one_value
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import (
    InnerDerivative,
    KernelRun,
    UserCall,
    downstream,
    passes_change,
    upstream,
)
from gradgrad._operators.rows import mixing_nodes
from gradgrad._torch.functorch import unwrapped

_STATISTICS = ("mean", "var", "std", "var_mean", "std_mean", "_softmax", "_log_softmax")
# Kernels with these in their names work along a grid, as the layers of a neural operator do.
_FILTERS = ("_fft_", "convolution", "_pool", "upsample", "cumsum")
# Rows that are joined on purpose, such as atoms, have a total whose gradient is what is wanted.
_JOINS = ("index", "index_add", "index_select", "scatter_add", "scatter_reduce", "_cdist_forward")

_KEEP_ROWS_APART = (
    "Use a layer that keeps rows apart, or fixed statistics:",
    "    nn.LayerNorm(width)  # or model.eval(), or a constant mean and scale",
    "For a penalty on the gradient of the batch's total, use `gg.losses.gradient_penalty`.",
)
_DIFFERENTIATE_ON_THE_GRID = (
    "Differentiate the output along the grid, by differences or by an FFT:",
    "    (u_x,) = torch.gradient(u, spacing=step, dim=axis)",
    "If the gradient of the total is meant, use `gg.grad` on a function that returns the total.",
)


def coupled_rows(run: WatchedRun) -> Iterator[Finding]:
    if not any(_is_statistic(op) or _is_filter(op) for op in run.ops):
        return
    for taken in run.derivatives.taken:
        if taken.internal or taken.operator or len(taken.summands) != 1:
            continue
        for x, result in zip(taken.inputs, taken.results, strict=False):
            if result is None or not result.requires_grad:
                continue
            if unwrapped(x) is x and x not in set(run.weights):
                yield from _coupled(run, taken, x, result)


def _coupled(
    run: WatchedRun, taken: InnerDerivative, x: Tensor, slope: Tensor
) -> Iterator[Finding]:
    y = taken.summands[0]
    if not (axes := _point_axes(x, y)):
        return
    between = downstream(run.ops, run.writers([x])) & upstream(run.writers([y]), passes_change)
    ops = [op for op in run.ops if op in between and not op.order]
    statistics = [op.call for op in ops if _is_statistic(op)]
    # With other seeds than ones, it is a product with the whole Jacobian that is wanted.
    is_of_total = all(seed is None or is_one_value(seed) for seed in taken.seeds)
    filters = [op.call for op in ops if _is_filter(op) and is_of_total]
    if not (statistics or filters) or any(op.name.rstrip("_") in _JOINS for op in ops):
        return
    if not reaches_loss_as_a_term(run, run.writers([slope]), run.writers([x])):
        return
    is_pairwise = any(
        len(op.shape) > max(2, x.dim()) and op.shape[:2] == (len(x),) * 2 for op in ops
    )
    for axis, places in axes.items():
        if (axis == 0 and is_pairwise) or not (filters or axis == 0):
            continue
        calls = _mixers(run, y, x, axis, places)
        if axis == 0 and calls and calls[0] in statistics:
            yield _finding(run, calls[0], taken, "the rows of the batch", _KEEP_ROWS_APART)
            return
        if along := next((call for call in filters if call in calls), None):
            yield _finding(run, along, taken, "the points", _DIFFERENTIATE_ON_THE_GRID)
            return


def _finding(
    run: WatchedRun, call: UserCall, taken: InnerDerivative, what: str, cure: tuple[str, ...]
) -> Finding:
    cause = (
        f"{wording.sentence(wording.subject_of(run, call))} mixes {what}. So the derivative at "
        f"{taken.call.location} is not the slope at each point: it adds in each point's effect on "
        "all the others."
    )
    return wording.finding(run, "rows_coupled", call, cause, *cure)


def _is_statistic(op: KernelRun) -> bool:
    return op.name in _STATISTICS or "batch_norm" in op.name


def _is_filter(op: KernelRun) -> bool:
    return any(part in op.name for part in _FILTERS)


def _point_axes(x: Tensor, y: Tensor) -> dict[int, list[int]]:
    """The axes along which `x` may list points, each with those of `y` that may match it.

    The pixels of an image are no points, so past the first axis `x` has to look like coordinates.
    """
    found = {0: [0]} if x.dim() and y.dim() and len(x) == len(y) > 1 else {}
    for axis, size in list(enumerate(x.shape))[1:]:
        places = [place for place, other in enumerate(y.shape) if other == size]
        is_only_list = x.dim() == 3 and len(x) == axis == 1 and x.shape[2] <= 4
        if size > 4 and places and (is_only_list or _is_grid(x.detach(), axis)):
            found[axis] = places
    return found


def _is_grid(x: Tensor, axis: int) -> bool:
    """Whether `x`, or one channel of it, rises all the way along `axis`."""
    rises = (x.diff(dim=axis) > 0) if not x.is_complex() else x.new_zeros(1).real.bool()
    channels = {1, x.dim() - 1} - {axis} if rises.dim() > 1 else set()
    by_channel = (rises.movedim(channel, 0).flatten(1).all(1).any() for channel in channels)
    return bool(rises.all() or any(by_channel))


def _mixers(run: WatchedRun, y: Tensor, x: Tensor, axis: int, places: list[int]) -> list[UserCall]:
    """The calls that may mix the points, likeliest first. There are none if they are not mixed."""
    try:
        found = [mixing_nodes(y, x, axis, place) for place in places]
    except RuntimeError:  # The loss's own backward pass will fail too, and say why.
        return []
    makers = map(run.kernels.maker, found[0] if all(found) else [])
    return [maker[0] for maker in makers if maker]
