"""Keeping the processes of `torch.distributed` on one path."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradgrad._ir.location import user_location


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if rank_count() > 1 else 0


def averaged(loss: float, gradient: Tensor) -> tuple[float, Tensor]:
    """The means over ranks. `DistributedDataParallel` averages gradients, but not the loss."""
    both = torch.cat([gradient, gradient.new_tensor([loss])])
    dist.all_reduce(both)
    both /= rank_count()
    return both[-1].item(), both[:-1]


def summed(tensor: Tensor) -> Tensor:
    """The sum over ranks, written to `tensor`."""
    if rank_count() > 1:
        dist.all_reduce(tensor)
    return tensor


def total(number: float, device: torch.device) -> float:
    """The sum over ranks of a number, or of a truth value."""
    return number if rank_count() == 1 else gathered(number, device).sum().item()


def gathered(number: float, device: torch.device) -> Tensor:
    """The number of each rank."""
    numbers = torch.zeros(rank_count(), dtype=torch.float64, device=device)
    numbers[own_rank()] = number
    return summed(numbers)


def of_first_rank(vector: Tensor) -> Tensor:
    """Ranks with other processors or thread counts round differently, and would drift apart."""
    if rank_count() > 1:
        vector = vector.clone()
        dist.broadcast(vector, 0)
    return vector


def refuse_unequal(weights: Tensor, method: str) -> None:
    if rank_count() == 1:
        return
    same = torch.isclose(weights, of_first_rank(weights), rtol=0, atol=0, equal_nan=True)
    differing = (~same).sum()
    dist.all_reduce(differing)
    if differing:
        raise RuntimeError(
            f"{user_location()}: the ranks hold different weights, but {method} minimises their "
            "mean loss with one model. Wrap the model in DistributedDataParallel, or build it "
            "from the same seed on each rank."
        )
