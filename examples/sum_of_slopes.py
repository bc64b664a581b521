"""Minimise a sum of input derivatives by minibatch SGD, down to one term a batch.

Each call of `gg.grad` evaluates the model afresh, so there is no graph to retain between steps.
"""

from functools import partial

import torch
from torch import nn
from tqdm import trange

import gradgrad as gg


def network():
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1), nn.Tanh())


def total_slope(model, x):
    return gg.grad(model)(x).sum()


def train(points, batch_size, epochs, compiled):
    torch.manual_seed(0)
    model = network()
    loss = partial(total_slope, model)
    loss = gg.compile(loss) if compiled else loss
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    before = loss(points).item() / len(points)
    for _ in trange(epochs, desc=f"batches of {batch_size}"):
        for rows in torch.randperm(len(points)).split(batch_size):
            optimizer.zero_grad()
            loss(points[rows]).backward()
            optimizer.step()
    return before, loss(points).item() / len(points)


def main(epochs=100, compiled=True):
    points = torch.linspace(-1, 1, 64)[:, None]
    results = {size: train(points, size, epochs, compiled) for size in (64, 8, 1)}
    print("An output within ±1 has a mean slope of at least -1 over [-1, 1].")
    for size, (before, after) in results.items():
        print(f"batches of {size:2}: mean slope {before:.3f} before training, {after:.3f} after")
    return results


if __name__ == "__main__":
    main()
