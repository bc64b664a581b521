"""Normalisation layers.

Their kernels save the mean and the deviation as constants, so their derivatives are wrong from the
third order in reverse mode, and from the second in forward mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._core.registry import twin_of
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import in_dispatch_mode
from gradgrad._torch.kernels import fused_weight_norm
from gradgrad._twins.precision import autocasts, cast, widened


def _standardise(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance over `dims`, then its mean and its variance."""
    x = widened(x)
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    return centred * torch.rsqrt(variance + eps), mean, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    return _affine(x, *(p if p is None else p.reshape(shape) for p in (weight, bias)))


def _fit(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Whether the kernel would take these parameters for the input `x`."""
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return x.is_floating_point() and all(
        p is None or (p.shape == tuple(shape) and (p.dtype in dtypes or autocasts(x)))
        for p in parameters
    )


def _track(running: Tensor | None, value: Tensor, momentum: float) -> None:
    if running is not None:
        # The kernels leave the version counter alone, and graphs made in eval mode rely on that.
        # A tracer has to see the write, though.
        target = running if in_dispatch_mode() else running.data
        with torch.no_grad():
            target.copy_((1 - momentum) * target + momentum * value.detach())


@twin_of(torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not isinstance(normalized_shape, Sequence) or input.is_nested:
        return NotImplemented
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape or not _fit(input, shape, weight, bias):
        return NotImplemented
    output = _affine(_standardise(input, tuple(range(-len(shape), 0)), eps)[0], weight, bias)
    # Autocast runs this layer in float32 on accelerators, and leaves it alone on the CPU.
    return output if autocasts(input) and not input.is_cpu else cast(output, input.dtype)


def _channel_norm(
    kernel: Any,
    dims: Sequence[int],
    x: Tensor,
    affine: tuple[Tensor | None, Tensor | None],
    running: tuple[Tensor | None, Tensor | None],
    momentum: float,
    eps: float,
) -> Any:
    if not dims or x.dim() < 2 or x.numel() == 0 or not _fit(x, x.shape[1:2], *affine, *running):
        return NotImplemented
    output, mean, variance = _standardise(x, dims, eps)
    if any(statistic is not None for statistic in running):
        if transforms_active():
            # A transform lets only the kernel write to a tensor from outside.
            kernel(x.detach(), None, None, *running, True, momentum, eps, False)
        else:
            count = x.numel() // mean.numel()
            _track(running[0], mean.flatten(1).mean(0), momentum)
            _track(running[1], variance.flatten(1).mean(0) * count / (count - 1), momentum)
    return cast(_channel_affine(output, *affine), x.dtype)


@twin_of(torch.batch_norm)
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if not training:
        return NotImplemented
    dims, running = (0, *range(2, input.dim())), (running_mean, running_var)
    return _channel_norm(torch.batch_norm, dims, input, (weight, bias), running, momentum, eps)


@twin_of(torch.instance_norm)
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if not use_input_stats:
        return NotImplemented
    dims, running = tuple(range(2, input.dim())), (running_mean, running_var)
    return _channel_norm(torch.instance_norm, dims, input, (weight, bias), running, momentum, eps)


@twin_of(fused_weight_norm)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.is_complex() or not -v.dim() <= dim < v.dim():
        return NotImplemented
    squares = widened(v).square()
    # As in the kernel, -1 stands for the norm of the whole tensor.
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    squares = squares.sum(others, keepdim=True) if others else squares
    return cast(v * (g * squares.rsqrt()), v.dtype)
