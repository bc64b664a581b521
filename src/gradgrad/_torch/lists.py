"""Operators on whole lists of tensors, which cost one call from Python."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradgrad._torch.names import private
from gradgrad._torch.tracing import scaled


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = private("torch", "_foreach_copy_", _copy_in_turn)
_flatten = private(
    "torch._C._nn", "flatten_dense_tensors", lambda xs: torch.cat([x.flatten() for x in xs])
)


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """A new vector of all their entries. PyTorch would give a view of a single tensor."""
    return _flatten(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """For tensors of one dtype."""
    if tensors[0].is_floating_point():
        return list(scaled(tensors, 1))  # Allocates without a call for each tensor.
    return [tensor.clone() for tensor in tensors]
