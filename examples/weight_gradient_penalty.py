"""Penalise the gradient of a loss by its own parameters, on a stock GRUCell unrolled two steps."""

from functools import partial

import torch
from torch import nn
from tqdm import trange

import gradgrad as gg


def error(cell, x, target):
    return (cell(x[1], cell(x[0])) - target).square().mean()


def error_and_penalty(cell, x, target):
    value, gradients = gg.value_and_grad(partial(error, cell), wrt=cell)(x, target)
    return value, sum(gradient.square().sum() for gradient in gradients.values())


def train(weight, steps, compiled):
    torch.manual_seed(0)
    cell, x, target = nn.GRUCell(3, 4), torch.randn(2, 16, 3), torch.rand(16, 4)

    def loss(x, target):
        value, penalty = error_and_penalty(cell, x, target)
        return value + weight * penalty

    loss = gg.compile(loss) if compiled else loss
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.05)
    for _ in trange(steps, desc=f"penalty weight {weight}"):
        optimizer.zero_grad()
        loss(x, target).backward()
        optimizer.step()
    return [result.item() for result in error_and_penalty(cell, x, target)]


def main(steps=200, compiled=True):
    results = {weight: train(weight, steps, compiled) for weight in (0, 5)}
    for weight, (value, penalty) in results.items():
        print(f"penalty weight {weight}: error {value:.4f}, squared gradient norm {penalty:.5f}")
    return results


if __name__ == "__main__":
    main()
