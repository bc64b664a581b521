"""Fit a slope: train a dense layer so that its input gradient matches a target."""

from functools import partial

import torch
from torch import nn
from tqdm import trange

import gradgrad as gg


def slope_error(layer, x, target):
    return (gg.grad(layer)(x) - target).square().mean()


def main(steps=200, compiled=True):
    torch.manual_seed(0)
    layer, target = nn.Linear(3, 1), torch.tensor([1.0, -2.0, 0.5])
    loss = partial(slope_error, layer)
    loss = gg.compile(loss) if compiled else loss
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.3)
    for _ in trange(steps):
        optimizer.zero_grad()
        loss(torch.randn(16, 3), target).backward()
        optimizer.step()
    # The slope of a dense layer is its weight.
    error = (layer.weight - target).abs().max().item()
    print(f"target {target.tolist()}; the weights are within {error:.1e} of it")
    return error


if __name__ == "__main__":
    main()
