"""Norms that stay finite at zero, taken in float32 or wider."""

import torch
from torch import Tensor

from gradgrad._twins.precision import widened


def row_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def squared_norm(x: Tensor, axes: tuple[int, ...], *, keepdim: bool = False) -> Tensor:
    squares = widened(x).square()
    # PyTorch reads no axes as all of them.
    return squares.sum(axes, keepdim=keepdim) if axes else squares


def root(squared: Tensor) -> Tensor:
    """The square root, with derivatives of zero at zero."""
    zero = squared == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, squared).sqrt())


def direction(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` over its L2 norm along `axes`, and zero where `x` is."""
    # The squares of a confident model's gradient underflow unless it is scaled first.
    x = widened(x)
    largest = x.detach().abs().amax(axes, keepdim=True) if axes else x.detach().abs()
    zero = largest == 0
    x = x / torch.where(zero, 1.0, largest)
    length = torch.where(zero, 1.0, squared_norm(x, axes, keepdim=True)).sqrt()
    return torch.where(zero, 0.0, x / length)
