"""One of two ranks, each with half of the points. Arguments: the rank, and a shared folder."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group's threads alive at exit.
from torch import nn

import gradgrad as gg

METHODS = gg.optim.LBFGS, gg.optim.Broyden


def trained(make, rows, wrap=lambda model: model):
    """The weights and the loss after one step."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1)).double())
    x = torch.linspace(-1, 1, 20, dtype=torch.float64)[rows, None]

    def closure():
        loss = (model(x) - (2 * x).exp()).square().mean()
        loss.backward()
        return loss

    loss = make(model.parameters(), max_iter=8).step(closure)
    return torch.cat([nn.utils.parameters_to_vector(model.parameters()).detach(), loss[None]])


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    rows = slice(10 * rank, 10 * rank + 10)
    found = [trained(make, rows, nn.parallel.DistributedDataParallel) for make in METHODS]
    torch.save(found, f"{folder}/{rank}.pt")
    x = nn.Parameter(torch.tensor(float(rank)))
    with pytest.raises(RuntimeError, match="different weights"):
        gg.optim.LBFGS([x]).step(x.square)
    with pytest.raises(RuntimeError, match="one process"):
        gg.optim.GaussNewton([x]).step(lambda: x - 3)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
