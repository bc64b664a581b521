"""One of two ranks, each with half of the points. Arguments: the rank, and a shared folder."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group's threads alive at exit.
from torch import nn

import gradgrad as gg
from gradgrad._optim import marquardt

METHODS = gg.optim.LBFGS, gg.optim.Broyden, gg.optim.GaussNewton


def trained(make, rows, wrap=lambda model: model):
    """The weights and the loss after one step."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1)).double())
    x = torch.linspace(-1, 1, 20, dtype=torch.float64)[rows, None]

    def closure():
        loss = (model(x) - (2 * x).exp()).square().mean()
        loss.backward()
        return loss

    # The ranks add up in another order, and a long mix of corrections magnifies that rounding.
    with mock.patch.object(marquardt, "_MOST_CORRECTIONS", 2):
        loss = make(model.parameters(), max_iter=8).step(closure)
    return torch.cat([nn.utils.parameters_to_vector(model.parameters()).detach(), loss[None]])


def assert_sketches_add_up(rank):
    """Too many entries to factor whole, and not as many on each rank. The oracle is `lstsq`."""
    torch.manual_seed(0)
    counts = 40_000, 50_000
    xs = [torch.randn(count, 200, dtype=torch.float64) + i for i, count in enumerate(counts)]
    ys = [x[:, :1] + torch.randn(len(x), 1, dtype=torch.float64) for x in xs]
    model = nn.Linear(200, 1, bias=False).double()
    optimizer = gg.optim.GaussNewton(model.parameters(), max_iter=20)
    optimizer.step(lambda: model(xs[rank]) - ys[rank])
    x, y = (torch.cat([part / len(part) ** 0.5 for part in parts]) for parts in (xs, ys))
    expected = torch.linalg.lstsq(x, y).solution.T
    torch.testing.assert_close(model.weight.detach(), expected, rtol=0, atol=1e-4)


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    rows = slice(10 * rank, 10 * rank + 10)
    found = [trained(make, rows, nn.parallel.DistributedDataParallel) for make in METHODS]
    torch.save(found, f"{folder}/{rank}.pt")
    x = nn.Parameter(torch.tensor(float(rank)))
    with pytest.raises(RuntimeError, match="different weights"):
        gg.optim.LBFGS([x]).step(x.square)
    with pytest.raises(RuntimeError, match="different weights"):
        gg.optim.GaussNewton([x]).step(lambda: x - 3)
    assert_sketches_add_up(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
