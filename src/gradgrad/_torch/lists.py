"""Operators on whole lists of tensors, which cost one call from Python."""

from collections.abc import Sequence

from torch import Tensor

from gradgrad._torch.names import private


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = private("torch", "_foreach_copy_", _copy_in_turn)
