"""The ball that `adversarial` moves within, and one step uphill in it."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._losses.norms import direction, root, row_axes, squared_norm
from gradgrad._operators.arguments import describe
from gradgrad._torch.functorch import tracing, unwrapped
from gradgrad._twins.precision import widened


class Ball(NamedTuple):
    epsilon: float | Tensor
    step_size: float | Tensor
    norm: float | str
    dim: int | Sequence[int] | None
    mask: Tensor | None

    def check(self) -> None:
        if self.norm not in (2, math.inf, "inf"):
            raise ValueError(f"{user_location()}: `norm` is 2 or math.inf, and got {self.norm!r}.")
        if self.mask is not None and not isinstance(self.mask, Tensor):
            raise TypeError(
                f"{user_location()}: `mask` is a tensor, and got {describe(self.mask)}."
            )

    def step(self, move: Tensor | None, gradient: Tensor) -> Tensor:
        """The move after one step along `gradient` from `move`, or from the centre."""
        axes = self._axes(gradient)
        gradient = widened(self._masked(gradient.to_dense() if gradient.is_sparse else gradient))
        if self.norm == 2:
            uphill = direction(gradient, axes)
        else:
            # The sign of NaN is 0, which would hide it.
            uphill = torch.where(gradient.isnan(), gradient.detach(), gradient.sign())
        if move is None:
            return uphill * _smaller(self.step_size, self.epsilon)
        move = move + uphill * self.step_size
        if self.norm != 2:
            return move.clamp_min(-self.epsilon).clamp_max(self.epsilon)
        length = root(squared_norm(move, axes, keepdim=True))
        outside = length > self.epsilon
        return torch.where(outside, move * self.epsilon / torch.where(outside, length, 1.0), move)

    def _axes(self, x: Tensor) -> tuple[int, ...]:
        if self.dim is None:
            return row_axes(x)
        axes = tuple(self.dim) if isinstance(self.dim, Sequence) else (self.dim,)
        in_range = all(type(axis) is int and -x.ndim <= axis < x.ndim for axis in axes)
        if not in_range or len({axis % x.ndim for axis in axes}) < len(axes):
            raise ValueError(
                f"{user_location()}: `dim` names axes of what moves, each once, and got "
                f"{self.dim!r} for the shape {tuple(x.shape)}."
            )
        return axes

    def _masked(self, gradient: Tensor) -> Tensor:
        if self.mask is None:
            return gradient
        sizes = zip(self.mask.shape, gradient.shape, strict=False)
        if self.mask.ndim > gradient.ndim or any(m != 1 and m != size for m, size in sizes):
            raise ValueError(
                f"{user_location()}: `mask` lines up with the first axes of what moves, and got "
                f"the shape {tuple(self.mask.shape)} for {tuple(gradient.shape)}. Give it an axis "
                "of length 1, as in `mask[None]`, where it is the same throughout."
            )
        free = self.mask[(..., *[None] * (gradient.ndim - self.mask.ndim))] != 0
        return torch.where(free, gradient, 0.0)


def _smaller(a: float | Tensor, b: float | Tensor) -> float | Tensor:
    if isinstance(a, Tensor):
        return a if a is b else a.clamp(max=b)
    return b.clamp(max=a) if isinstance(b, Tensor) else min(a, b)


def check_length(name: str, length: object) -> None:
    """Raises unless `length` is a finite number of at least 0, or a 0-d tensor that holds one."""
    needs = f"{user_location()}: `{name}` must be finite and not negative"
    if isinstance(length, Tensor) and length.ndim == 0:
        sound = (length >= 0) & (length < math.inf)
        if tracing():
            torch.ops.aten._assert_async.msg(sound, f"{needs}.")
        elif not unwrapped(sound).all():
            raise ValueError(f"{needs}, and got {unwrapped(length).tolist()}.")
    elif not isinstance(length, Real):
        raise TypeError(
            f"{user_location()}: `{name}` is a number or a 0-d tensor, and got {describe(length)}."
        )
    elif not 0 <= float(length) < math.inf:
        raise ValueError(f"{needs}, and got {length}.")
