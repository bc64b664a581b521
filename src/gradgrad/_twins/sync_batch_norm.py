"""Batch norm over the rows of all processes. PyTorch's backward for it has no derivative."""

from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.rules import symmetric_map
from gradgrad._torch import kernels
from gradgrad._twins.norms import channel_affine, track
from gradgrad._twins.precision import cast, widened


@twin_of(kernels.sync_batch_norm)
def sync_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    process_group: Any,
    world_size: int,
) -> Tensor:
    def over_ranks(share: Tensor) -> Tensor:
        total = share.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=process_group)
        return total

    def total(x: Tensor) -> Tensor:
        return symmetric_map(over_ranks, x.sum((0, *range(2, x.dim())), keepdim=True))

    x = widened(input)
    count = total(torch.ones_like(x[:, :1]))
    mean = total(x) / count
    centred = x - mean
    variance = total(centred * centred) / count
    track(running_mean, mean.flatten(), momentum)
    track(running_var, (variance * count / (count - 1)).flatten(), momentum)
    return cast(channel_affine(centred * torch.rsqrt(variance + eps), weight, bias), input.dtype)
