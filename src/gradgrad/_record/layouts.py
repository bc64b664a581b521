"""All of a tensor but its data: a form, which holds no size, and a shape."""

from collections.abc import Sequence
from enum import Enum
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.placeholders import PLAIN, has_own_dispatch, is_dense


class Axis(Enum):
    EMPTY, SINGLE, PACKED, SPACED, BROADCAST = range(5)


class Form:
    """What decides broadcasting, and whether `reshape` copies. Equal forms are one object.

    `order` lists the packed and spaced axes, from the smallest stride to the largest.
    """

    __slots__ = ("axes", "device", "dtype", "order", "requires_grad")

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
        axes: tuple[Axis, ...],
        order: tuple[int, ...],
    ) -> None:
        self.dtype, self.device, self.requires_grad = dtype, device, requires_grad
        self.axes, self.order = axes, order

    def strides(self, shape: Sequence[Any]) -> list[Any]:
        """Those of some tensor of this form. A spaced axis gets a gap of no particular width."""
        strides: list[Any] = [0] * len(shape)
        step: Any = 1
        for axis in self.order:
            strides[axis] = step = step * 2 if self.axes[axis] is Axis.SPACED else step
            step = step * shape[axis]
        step = 1
        for axis in reversed(range(len(shape))):
            if self.axes[axis] in (Axis.EMPTY, Axis.SINGLE):
                strides[axis] = step
            elif self.axes[axis] is not Axis.BROADCAST:
                step = strides[axis] * shape[axis]
        return strides


_form = cache(Form)


def form_of(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> Form:
    axes = [Axis(n) if n < 2 else Axis.BROADCAST for n in shape]
    order = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    order.sort(key=strides.__getitem__)
    step = 1
    for axis in order:
        axes[axis] = Axis.PACKED if strides[axis] == step else Axis.SPACED
        step = strides[axis] * shape[axis]
    return _form(dtype, device, requires_grad, tuple(axes), tuple(order))


class Layout:
    """Equal layouts are mostly one object, so that they are quick to look up by."""

    __slots__ = ("bytes", "form", "is_flat", "numel", "requires_grad", "shape", "shell", "strides")

    def __init__(self, form: Form, shape: Sequence[int]) -> None:
        self.form, self.shape, self.strides = form, torch.Size(shape), form.strides(shape)
        self.requires_grad, self.numel = form.requires_grad, self.shape.numel()
        self.bytes = self.numel * form.dtype.itemsize
        has_gaps = Axis.SPACED in form.axes or Axis.BROADCAST in form.axes
        # Whether its bytes in the host's memory are all that there is to its contents.
        self.is_flat = form.device.type == "cpu" and not (has_gaps or form.dtype.is_complex)
        self.shell: Any = None  # What it takes to make a placeholder, once one has been made.

    def blank(self) -> Tensor:
        form = self.form
        return torch.empty_strided(self.shape, self.strides, dtype=form.dtype, device=form.device)


layout = lru_cache(4096)(Layout)


@lru_cache(4096)
def _described(shape: Sequence[int], *rest: Any) -> Layout:
    return layout(form_of(shape, *rest), shape)


def layout_of(tensor: Tensor) -> Layout:
    return _described(
        tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    )


def layout_if_dense(tensor: Tensor) -> Layout | None:
    if type(tensor) in PLAIN:
        # Of the plain tensors, only a dense one has an address. This test is the quicker.
        try:
            if tensor.data_ptr() and not (tensor.is_quantized or tensor.is_nested):
                return layout_of(tensor)
        except RuntimeError:
            return None
    elif has_own_dispatch(type(tensor)):
        return None
    return layout_of(tensor) if is_dense(tensor) else None
