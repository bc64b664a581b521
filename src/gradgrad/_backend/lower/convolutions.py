"""Rules for convolutions: products over windows, with the batch in the lanes and channels last."""

from collections.abc import Sequence
from typing import Any

from gradgrad._backend.lower.arrays import Array
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import padded
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Unsupported
from gradgrad._ir.sizes import canonical, quotient
from gradgrad._torch.sizes import ceil_div

# PyTorch's kernels fill their lanes with channels, and block large filters and images for the
# cache. They win past these numbers of elements, and sooner without a batch to fill our lanes.
_FULL_BATCH = 16
_LARGEST_FILTER, _LARGEST_FILTER_OF_FEW = 1 << 18, 1 << 16
_LARGEST_SAMPLE = 1 << 15
_BLOCKS = (12, 8)  # channels whose sums fit in registers together


def _channels_last(x: Array) -> Array:
    return x.permute([0, *range(2, x.rank), 1])


def _channels_second(x: Array) -> Array:
    return x.permute([0, x.rank - 1, *range(1, x.rank - 1)])


def _swapped(x: Array) -> Array:
    return x.permute([1, 0, *range(2, x.rank)])


def _windows(
    x: Array, counts: Sequence[Size], sizes: Sequence[Size], *geometry: Sequence[int]
) -> Array:
    """`(batch, *position, *offset, channel)` of `x`, which has its channels last."""
    rank = len(counts)
    axes = list(enumerate(zip(counts, sizes, *geometry, strict=True), 1))[::-1]
    # Padding copies, so all of it comes before the windows, which overlap.
    for axis, (count, size, stride, padding, dilation) in axes:
        x = padded(x, axis, padding, canonical((count - 1) * stride + (size - 1) * dilation + 1))
    for axis, (count, size, stride, _, dilation) in axes:
        x = x.seen(x.view.windows(axis, (count, stride), (size, dilation)))
    return x.permute([0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1])


def _correlate(windows: Array, filters: Array, rank: int) -> Array:
    """`(..., own)`, for `(..., *offset, channel)` and filters `(..., own, *offset, channel)`."""
    kept = windows.rank - rank
    view = windows.view.insert(kept - 1)
    total = windows.seen(view).reduce("add", range(kept, len(view.dims)), times=filters)
    return total.seen(total.view._replace(dims=total.view.dims[:kept]))


def _packed(filters: Array, own: int) -> Array:
    """Copied into the order in which the product reads them: a block of channels at a time."""
    shape, rank = filters.shape, filters.rank + 1
    channels = shape[own - 1]
    block = next((n for n in _BLOCKS if quotient(channels, n)), channels)
    split = filters.view.reshape(
        (*shape[: own - 1], quotient(channels, block), block, *shape[own:])
    )
    order = [*range(own), *range(own + 1, rank), own]
    copy = filters.builder.copy(split.permute(order))
    return filters.seen(copy.permute(list(map(order.index, range(rank)))).reshape(shape))


def _convolve(x: Array, filters: Array, shape: Sequence[Size], *geometry: Sequence[int]) -> Array:
    windows = _windows(_channels_last(x), shape[2:], filters.shape[2:], *geometry)
    filters = _channels_last(filters)
    if _sums_over_rows(x):
        # The copy lets the sum keep the layout that suits its kernel.
        total = _correlate(windows, filters, x.rank - 2)
        return _channels_second(total.seen(total.builder.map("add", [total.view], total.dtype)))
    return _channels_second(_correlate(windows, _packed(filters, 1), x.rank - 2))


def _convolve_transposed(
    x: Array,
    filters: Array,
    shape: Sequence[Size],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Array:
    """Each position within a stride is an ordinary convolution with its own share of the filter."""
    if (
        set(dilations) != {1}
        or not all(isinstance(size, int) for size in filters.shape)
        or _sums_over_rows(x)
    ):
        raise Unsupported
    rank, ones = len(strides), [1] * len(strides)
    if [*x.shape[2:]] == ones and not any(paddings) and tuple(shape[2:]) == filters.shape[2:]:
        # From one pixel, as in a generator's first layer, all windows but one would be padding.
        pixel = _channels_last(x)
        total = _correlate(
            pixel, _packed(filters.permute([*range(2, rank + 2), 1, 0]), rank + 1), 0
        )
        return _channels_second(total)
    taps = [ceil_div(size, stride) for size, stride in zip(filters.shape[2:], strides, strict=True)]
    # Padding that cuts a stride leaves outputs to discard. For a stride of 2 there is a way round:
    # the two phases swap, and the second reads one place further on.
    swaps = [s == 2 and p % s == 1 for p, s in zip(paddings, strides, strict=True)]
    skips = [0 if swap else p % s for swap, p, s in zip(swaps, paddings, strides, strict=True)]
    counts = [ceil_div(n + skip, s) for n, skip, s in zip(shape[2:], skips, strides, strict=True)]
    befores = [n - 1 - p // s for n, p, s in zip(taps, paddings, strides, strict=True)]
    for axis in reversed(range(rank)):
        filters = padded(filters, axis + 2, 0, taps[axis] * strides[axis])
        phases, backwards = (strides[axis], -1 if swaps[axis] else 1), (taps[axis], -strides[axis])
        filters = filters.seen(filters.view.windows(axis + 2, phases, backwards))
    filters = filters.permute([*range(2, 2 * rank + 2, 2), 1, *range(3, 2 * rank + 2, 2), 0])
    reaches = [n + swap for n, swap in zip(taps, swaps, strict=True)]
    windows = _windows(_channels_last(x), counts, reaches, ones, befores, ones)
    total = _correlate(_by_phase(windows, taps, swaps), _packed(filters, rank + 1), rank)
    batch, *dims, channels = total.view.dims
    view = total.view._replace(
        dims=(batch, *(dims[i] + dims[rank + i] for i in range(rank)), channels)
    )
    for axis, (length, skip) in enumerate(zip(shape[2:], skips, strict=True), 1):
        view = x.builder.narrow(view, axis, skip, length)
    return _channels_second(x.seen(view))


def _by_phase(windows: Array, taps: Sequence[Size], swaps: Sequence[bool]) -> Array:
    """`(batch, *position, *phase, *offset, channel)`. Phases that do not swap share a window."""
    view, first = windows.view, len(taps) + 1
    for axis, (count, swap) in reversed(list(enumerate(zip(taps, swaps, strict=True), first))):
        view = view.windows(axis, (2, 1), (count, 1)) if swap else view.insert(axis)
    end = first + 2 * len(taps)
    order = [*range(first), *range(first, end, 2), *range(first + 1, end, 2), end]
    return windows.seen(view).permute(order)


def _sums_over_rows(x: Array) -> bool:
    """Autograd writes a filter's gradient as a convolution whose channels are the batch."""
    return not isinstance(x.shape[1], int)


def _geometry(
    x: Array, filters: Array, y_shape: Sequence[Size], groups: int, *lists: Sequence[int]
) -> list[Sequence[int]]:
    """Stride, padding and dilation for each axis, if this is a convolution that tiles suit."""
    size = x.builder.estimate
    rows = size(x.shape[_sums_over_rows(x)])
    largest = max(size(*shape) for shape in (x.shape, filters.shape, y_shape))
    weights = size(*(y_shape if _sums_over_rows(x) else filters.shape))
    limit = _LARGEST_FILTER if rows >= _FULL_BATCH else _LARGEST_FILTER_OF_FEW
    suits = rows > 1 and weights <= limit
    if not suits or largest > max(rows * _LARGEST_SAMPLE, weights):
        raise Unsupported
    if (
        groups != 1
        or x.rank != filters.rank
        or not all(isinstance(n, int) for given in lists for n in given)
    ):
        raise Unsupported
    return [list(given) * (x.rank - 2 if len(given) == 1 else 1) for given in lists]


@lowers("convolution")
def _convolution(
    result: Result, x: Array, filters: Array, bias: Array | None, *options: Any
) -> Array:
    stride, padding, dilation, is_transposed, _, groups = options
    geometry = _geometry(x, filters, result.shape, groups, stride, padding, dilation)
    y = (_convolve_transposed if is_transposed else _convolve)(x, filters, result.shape, *geometry)
    return y if bias is None else _channels_second(_channels_last(y) + bias)


@lowers("convolution_backward")
def _convolution_backward(
    result: Result, grad: Array, x: Array, filters: Array, _: Any, *options: Any
) -> list[Array]:
    stride, padding, dilation, is_transposed, _, groups, wanted = options
    geometry = _geometry(x, filters, grad.shape, groups, stride, padding, dilation)
    if _sums_over_rows(x) or len(result.shapes) != sum(wanted):
        raise Unsupported
    gradients = []
    if wanted[0]:
        adjoint = _convolve if is_transposed else _convolve_transposed
        gradients.append(adjoint(grad, filters, x.shape, *geometry))
    if wanted[1]:
        fine, coarse = (grad, x) if is_transposed else (x, grad)
        shape = (fine.shape[1], coarse.shape[1], *filters.shape[2:])
        gradients.append(
            _swapped(_convolve(_swapped(fine), _swapped(coarse), shape, *geometry[::-1]))
        )
    if wanted[2]:
        gradients.append(_channels_last(grad).reduce("add", range(grad.rank - 1)))
    return gradients
