"""A loss made only of derivatives, trained on several processes.

    torchrun --nproc-per-node 2 examples/data_parallel.py

A network is fitted to the slopes of a surface. No slope depends on the last bias, so PyTorch alone
would wait for that gradient for ever, and each rank would train a model of its own.
"""

import argparse
import os

import torch
import torch.distributed as dist

# PyTorch imports this on demand, and it holds on to any process group that exists by then. The
# group's threads would outlive `destroy_process_group`, and could abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import gradgrad as gg


def main(steps):
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(steps, device)
    # The model is gone by now. If it held the group last, PyTorch could hang in freeing both.
    dist.destroy_process_group()


def train(steps, device):
    torch.manual_seed(dist.get_rank())  # Each rank draws its own points.
    layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))

    @gg.compile
    def loss(x):
        return (gg.grad(model)(x) - x.cos()).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        value = loss(4 * torch.rand(512, 2, device=device) - 2)
        value.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 200 == 0:
            print(f"step {step}: loss {value.item():.1e}", flush=True)

    weights = parameters_to_vector(model.parameters()).detach()
    gathered = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, weights)
    if dist.get_rank() == 0:
        spread = max((other - weights).abs().max().item() for other in gathered)
        print(f"largest difference between the weights of {len(gathered)} ranks: {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2_000)
    main(parser.parse_args().steps)
