"""Copying many tensors of one dtype with one launch."""

import torch
from torch import Tensor

from gradgrad._torch.tracing import scaled


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_floating_point():
        return list(scaled(tensors, 1))  # Allocates without a call for each tensor.
    return [tensor.clone() for tensor in tensors]
