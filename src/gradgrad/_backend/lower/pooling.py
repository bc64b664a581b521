"""Rules for max pooling over small windows: one strided slice for each place in the window."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import FLOATS
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import narrowed, padded
from gradgrad._ir.primitives import Unsupported

_LARGEST_WINDOW = 9


def _numbered(rows: int, columns: int, down: int, across: int) -> torch.Tensor:
    return torch.arange(rows, device="cpu")[:, None] * down + across * torch.arange(
        columns, device="cpu"
    )


def _window(
    x: Array, sizes: Sequence[int], strides: Sequence[int], *options: Any
) -> tuple[list[int], list[int]]:
    """The size and the stride along each axis, if no window leaves the image."""
    padding, dilation, rounds_up = options
    numbers = *x.shape[-2:], *sizes, *strides
    if any(padding) or set(dilation) != {1} or rounds_up or x.dtype not in FLOATS:
        raise Unsupported
    if not all(isinstance(n, int) for n in numbers) or sizes[0] * sizes[-1] > _LARGEST_WINDOW:
        raise Unsupported
    strides = strides or sizes
    return [sizes[0], sizes[-1]], [strides[0], strides[-1]]


@lowers("max_pool2d_with_indices")
def _max_pool(result: Result, x: Array, *geometry: Any) -> list[Array]:
    sizes, (down, across) = _window(x, *geometry)
    (rows, columns), width = result.shape[-2:], x.shape[-1]
    peak, offset = result.full(-torch.inf), x.seen(x.builder.number(0, torch.int64))
    for i, j in product(*map(range, sizes)):
        each = narrowed(narrowed(x, x.rank - 2, i, rows, down), x.rank - 1, j, columns, across)
        # As in PyTorch's kernel, the first of equals wins, and the last NaN.
        wins = (each > peak) | each.ne(each)
        peak, offset = where(wins, each, peak), where(wins, offset.like(i * width + j), offset)
    corners = x.seen(x.builder.table(_numbered, rows, columns, down * width, across))
    return [peak, offset + corners]


@lowers("max_pool2d_with_indices_backward")
def _max_pool_backward(result: Result, grad: Array, x: Array, *geometry: Any) -> Array:
    *geometry, indices = geometry  # type: ignore[assignment]
    sizes, strides = _window(x, *geometry)
    if sizes != strides:
        raise Unsupported
    counts = [size * count for size, count in zip(sizes, grad.shape[-2:], strict=True)]

    def spread(y: Array) -> Array:
        view = y.view.insert(y.rank, sizes[1]).insert(y.rank - 1, sizes[0])
        *batch, rows, down, columns, across = view.dims
        return y.seen(view._replace(dims=(*batch, rows + down, columns + across)))

    places = x.seen(x.builder.table(_numbered, *counts, x.shape[-1], 1))
    found = where(spread(indices).eq(places), spread(grad), 0)
    for axis in (x.rank - 2, x.rank - 1):
        found = padded(found, axis, 0, x.shape[axis])
    return found
