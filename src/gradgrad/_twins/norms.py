"""Normalisation layers.

Their kernels save the mean and the deviation as constants, so their derivatives are wrong from the
third order in reverse mode, and from the second in forward mode.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._torch import kernels
from gradgrad._torch.functorch import transforms_active, unwrapped
from gradgrad._torch.interception import in_dispatch_mode
from gradgrad._torch.isolation import isolated
from gradgrad._twins.precision import autocasts, cast, undifferentiated, widened


def _standardise(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, ...]:
    """`x` with zero mean and unit variance over `dims`, its mean, its variance and the scale."""
    x, dims = widened(x), list(dims)
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    return centred * scale, mean, variance, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    return _affine(x, *(p if p is None else p.reshape(shape) for p in (weight, bias)))


def _fit(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> bool:
    """Whether the kernel would take these parameters for the input `x`."""
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return x.is_floating_point() and all(
        p is None or (p.shape == tuple(shape) and (p.dtype in dtypes or autocasts(x)))
        for p in parameters
    )


def track(running: Tensor | None, value: Tensor, momentum: float) -> None:
    if running is not None:
        # The kernels leave the version counter alone, and graphs made in eval mode rely on that.
        # A tracer has to see the write, though.
        target = running if in_dispatch_mode() else running.data
        with torch.no_grad():
            target.copy_((1 - momentum) * target + momentum * value.detach())


def _trailing_dims(x: Tensor, shape: Any, *parameters: Tensor | None) -> tuple[int, ...]:
    """The last axes of `x`, which have this shape. Empty if the kernel would refuse."""
    if not isinstance(shape, Sequence) or x.is_nested:
        return ()
    fits = x.shape[-len(shape) :] == tuple(shape) and _fit(x, shape, *parameters)
    return tuple(range(-len(shape), 0)) if fits else ()


@twin_of(torch.native_layer_norm)
def native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    if not (dims := _trailing_dims(input, normalized_shape, weight, bias)):
        return NotImplemented
    output, mean, _, scale = _standardise(input, dims, eps)
    output = _affine(output, weight, bias)
    # Autocast runs this layer in float32 on accelerators, and leaves it alone on the CPU.
    keeps_float32 = autocasts(input) and not input.is_cpu
    return output if keeps_float32 else cast(output, input.dtype), *_as_saved(
        input, (weight, bias), mean, scale
    )


@twin_of(torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _first(native_layer_norm(input, normalized_shape, weight, bias, eps))


@twin_of(torch.rms_norm)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    """On the CPU this is what PyTorch runs. Elsewhere it has a fused kernel like layer norm's."""
    if not (dims := _trailing_dims(input, normalized_shape, weight)):
        return NotImplemented
    x = widened(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    output = _affine(x * torch.rsqrt((x * x).mean(dims, keepdim=True) + eps), weight, None)
    return output if autocasts(input) and not input.is_cpu else cast(output, input.dtype)


def _as_saved(x: Tensor, parameters: Sequence[Tensor | None], *statistics: Tensor) -> list[Tensor]:
    """The CPU's kernels give their statistics in half precision if all that they got was."""
    narrow = x.is_cpu and all(p is None or p.dtype == x.dtype for p in parameters)
    return [cast(statistic, x.dtype) if narrow else statistic for statistic in statistics]


def _first(results: Any) -> Any:
    return results if results is NotImplemented else results[0]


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
    if (running[0] is None) != (running[1] is None):
        return NotImplemented
    output, mean, variance, scale = _standardise(x, dims, eps)
    if running[0] is not None and transforms_active():
        # A transform lets only the kernel write to a tensor from outside.
        undifferentiated(kernel, x, None, None, *running, True, momentum, eps, False)
    elif running[0] is not None:
        count = math.prod(x.shape[dim] for dim in dims)
        track(running[0], mean.flatten(1).mean(0), momentum)
        track(running[1], variance.flatten(1).mean(0) * count / (count - 1), momentum)
    return cast(channel_affine(output, *affine), x.dtype), *_as_saved(
        x, (*affine, *running), mean.flatten(), scale.flatten()
    )


@twin_of(torch.native_batch_norm)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return NotImplemented
    dims, running = (0, *range(2, input.dim())), (running_mean, running_var)
    return _channel_norm(torch.batch_norm, dims, input, (weight, bias), running, momentum, eps)


@twin_of(kernels.legit_batch_norm)
def legit_batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    """Exported models call this, with or without running statistics."""
    padded: list[Any] = [None, None, *rest]
    return native_batch_norm(input, weight, bias, *padded[-5:])


@twin_of(kernels.batch_norm_with_update, kernels.batch_norm_with_update.default)
def batch_norm_with_update(input: Tensor, *rest: Any) -> Any:
    weight, bias, mean, variance, momentum, eps = rest
    results = native_batch_norm(input, weight, bias, mean, variance, True, momentum, eps)
    reserve = input.new_empty(0, dtype=torch.uint8)
    return results if results is NotImplemented else (*results, reserve)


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
    return _first(
        native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    )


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
    return _first(
        _channel_norm(torch.instance_norm, dims, input, (weight, bias), running, momentum, eps)
    )


@twin_of(kernels.fused_weight_norm)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.is_complex() or not -v.dim() <= dim < v.dim():
        return NotImplemented
    squares = widened(v).square()
    # As in the kernel, -1 stands for the norm of the whole tensor.
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    squares = squares.sum(others, keepdim=True) if others else squares
    return cast(v * (g * squares.rsqrt()), v.dtype)


@twin_of(torch.group_norm, forward_only=True)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    """Its backward kernel, which a pass without `create_graph` uses, has no forward rule."""
    if input.dim() < 2 or input.numel() == 0 or num_groups < 1 or input.shape[1] % num_groups:
        return NotImplemented
    if not _fit(input, input.shape[1:2], weight, bias):
        return NotImplemented
    output = _standardise(input.reshape(input.shape[0], num_groups, -1), [2], eps)[0]
    output = channel_affine(output.reshape(input.shape), weight, bias)
    return output if autocasts(input) and not input.is_cpu else cast(output, input.dtype)


@twin_of(Tensor.add_, adapts=True)
def count_batch(input: Tensor, other: Any = None, **options: Any) -> Any:
    """Batch norm counts in a buffer, and a transform refuses a write to a tensor from outside."""
    if type(other) is not int or not transforms_active() or unwrapped(input) is not input:
        return NotImplemented
    if input.dim() or input.dtype != torch.int64:
        return NotImplemented
    with isolated():
        return input.add_(other, **options)
