"""Keeping the processes of `torch.distributed` on one path."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradgrad._ir.location import user_location


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def averaged(loss: float, gradient: Tensor) -> tuple[float, Tensor]:
    """The means over ranks. `DistributedDataParallel` averages gradients, but not the loss."""
    both = torch.cat([gradient, gradient.new_tensor([loss])])
    dist.all_reduce(both)
    both /= rank_count()
    return both[-1].item(), both[:-1]


def of_first_rank(vector: Tensor) -> Tensor:
    """Ranks with other processors or thread counts round differently, and would drift apart."""
    vector = vector.clone()
    dist.broadcast(vector, 0)
    return vector


def refuse_unequal(weights: Tensor, method: str) -> None:
    same = torch.isclose(weights, of_first_rank(weights), rtol=0, atol=0, equal_nan=True)
    differing = (~same).sum()
    dist.all_reduce(differing)
    if differing:
        raise RuntimeError(
            f"{user_location()}: the ranks hold different weights, but {method} minimises their "
            "mean loss with one model. Wrap the model in DistributedDataParallel, or build it "
            "from the same seed on each rank."
        )
