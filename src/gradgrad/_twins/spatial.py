"""Convolution, unpooling and resampling."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._torch import kernels
from gradgrad._twins.precision import cast, undifferentiated, widened

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75
# Earlier releases have no second derivative of the sampler in reverse mode either.
_SAMPLER_IS_RIGHT_IN_REVERSE = torch.__version__ >= "2.13"


def _per_axis(axes: int, *options: Any) -> list[tuple[int, ...]]:
    """The options of each spatial axis. Empty if one of them has the wrong length."""
    lists = [list(option) if isinstance(option, Sequence) else [option] for option in options]
    lists = [values * axes if len(values) == 1 else values for values in lists]
    return list(zip(*lists, strict=True)) if all(len(values) == axes for values in lists) else []


def _pad(x: Tensor, ends: Sequence[tuple[int, int]]) -> Tensor:
    return F.pad(x, [end for pair in reversed(ends) for end in pair])


def _declare_convolution(kernel: Any, axes: int) -> None:
    @twin_of(kernel)
    def twin(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        """Where the stride leaves entries over, its derivatives need `output_padding`, and the
        fifth raises. So cut those entries off."""
        options = [] if isinstance(padding, str) else _per_axis(axes, stride, padding, dilation)
        if not any(step > 1 for step, _, _ in options) or min(input.dim(), weight.dim()) <= axes:
            return NotImplemented
        ends = []
        for axis, (step, pad, gap) in enumerate(options, -axes):
            room = input.shape[axis] + 2 * pad - gap * (weight.shape[axis] - 1) - 1
            if room < 0 or step < 1 or pad < 0:
                return NotImplemented
            ends.append((pad, pad - room % step))
        if all(before == after for before, after in ends):
            return NotImplemented
        return kernel(_pad(input, ends), weight, bias, stride, 0, dilation, groups)


def _declare_transposed(kernel: Any, axes: int) -> None:
    @twin_of(kernel)
    def twin(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        """With `output_padding` the third derivative raises. So crop the whole output instead."""
        options = _per_axis(axes, padding, output_padding, stride, dilation)
        if not any(more for _, more, *_ in options):
            return NotImplemented
        if not all(cut >= 0 and 0 <= more < max(steps) for cut, more, *steps in options):
            return NotImplemented
        if bias is not None and (weight.dim() < 2 or bias.shape != (weight.shape[1] * groups,)):
            return NotImplemented
        whole = kernel(input, weight, None, stride, 0, 0, groups, dilation)
        output = _pad(whole, [(-cut, more - cut) for cut, more, *_ in options])
        return output if bias is None else output + cast(bias, output.dtype).view(-1, *[1] * axes)


_declare_convolution(torch.conv1d, 1)
_declare_convolution(torch.conv2d, 2)
_declare_convolution(torch.conv3d, 3)
_declare_transposed(torch.conv_transpose1d, 1)
_declare_transposed(torch.conv_transpose2d, 2)
_declare_transposed(torch.conv_transpose3d, 3)


def _declare_unpooling(kernel: Any, axes: int) -> None:
    @twin_of(kernel)
    def twin(input: Tensor, indices: Tensor, output_size: Sequence[int], *rest: Any) -> Any:
        """Overlapping windows may share a place. One value lands there, but all get a gradient."""
        undifferentiated(kernel, input, indices, output_size, *rest)
        places = indices.flatten(-axes)
        order = torch.arange(places.shape[-1], device=places.device).expand(places.shape)
        last = places.new_zeros(*places.shape[:-1], math.prod(output_size))
        lands = last.scatter_reduce(-1, places, order, "amax").gather(-1, places) == order
        values = input.flatten(-axes).where(lands, 0)
        return (
            values.new_zeros(last.shape).scatter_add(-1, places, values).unflatten(-1, output_size)
        )


_declare_unpooling(kernels.nn.max_unpool2d, 2)
_declare_unpooling(kernels.nn.max_unpool3d, 3)


@twin_of(torch.affine_grid_generator)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Any:
    """cuDNN's kernel has no second derivative. The grid is linear in `theta`."""
    axes = len(size) - 2
    if axes not in (2, 3) or theta.shape != (size[0], axes, axes + 1):
        return NotImplemented
    identity = torch.eye(axes, axes + 1, dtype=theta.dtype, device=theta.device)[None]
    with torch.autocast(theta.device.type, enabled=False):
        points = torch.affine_grid_generator(identity, (1, *size[1:]), align_corners)
    return (F.pad(points, (0, 1), value=1).flatten(1, -2) @ theta.mT).unflatten(1, size[2:])


@twin_of(
    torch.grid_sampler,
    torch.grid_sampler_2d,
    torch.grid_sampler_3d,
    forward_only=_SAMPLER_IS_RIGHT_IN_REVERSE,
)
def grid_sample(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Any:
    options = (interpolation_mode, padding_mode, align_corners)
    reference = undifferentiated(torch.grid_sampler, input, grid, *options)
    sizes, pixels = input.shape[2:], widened(input).flatten(2)
    # The grid lists its coordinates from the last axis of the input to the first.
    coordinates = reversed(widened(grid).flatten(1, -2).unbind(-1))
    taps = [_taps(x, size, *options) for x, size in zip(coordinates, sizes, strict=True)]
    terms = []
    for corner in product(*taps):
        place, weight = corner[0]
        for size, (index, factor) in zip(sizes[1:], corner[1:], strict=True):
            place, weight = place * size + index, weight * factor
        place = place.unsqueeze(1).expand(-1, pixels.shape[1], -1)
        terms.append(pixels.gather(2, place) * weight.unsqueeze(1))
    return cast(sum(terms[1:], terms[0]), reference.dtype).view(reference.shape)


def _taps(
    x: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that a sample reads, each with its weight."""
    x = (x + 1) / 2 * (size - 1) if align_corners else ((x + 1) * size - 1) / 2
    if mode != _BICUBIC:
        x = _inside(x, size, padding, align_corners)
    low = (x.round() if mode == _NEAREST else x.floor()).detach()
    t = x - low
    if mode == _NEAREST:
        taps = [(low, 1 + 0 * t)]
    elif mode == _BILINEAR:
        taps = [(low, 1 - t), (low + 1, t)]
    else:
        weights = (_far(t + 1), _near(t), _near(1 - t), _far(2 - t))
        taps = [
            (_inside(low + i - 1, size, padding, align_corners), w) for i, w in enumerate(weights)
        ]
    return [
        (
            index.nan_to_num().clamp(0, size - 1).long(),
            weight * ((index >= 0) & (index <= size - 1)),
        )
        for index, weight in taps
    ]


def _inside(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return x
    start, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        x = (x - start).where(x >= start, start - x)
        flips = (x / span).floor().detach()
        x = (x - flips * span).where(flips % 2 == 0, (flips + 1) * span - x) + start
    # As in the kernel, the slope on the border itself is zero.
    return x.where((x > 0) & (x < size - 1), x.detach().clamp(0, size - 1))


def _near(t: Tensor) -> Tensor:
    return ((_CUBIC_SHARPNESS + 2) * t - (_CUBIC_SHARPNESS + 3)) * t * t + 1


def _far(t: Tensor) -> Tensor:
    return _CUBIC_SHARPNESS * (((t - 5) * t + 8) * t - 4)
