"""Small least-squares problems, and one way to step every optimizer."""

import torch
from torch import nn

import gradgrad as gg

OPTIMIZERS = gg.optim.LBFGS, gg.optim.Broyden, gg.optim.GaussNewton


def loss_of(residuals):
    return sum(r.square().mean() for r in residuals())


def step(optimizer, residuals):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(residuals)
        loss.backward()
        return loss

    return optimizer.step(closure=closure)


def solve(optimizer, residuals, steps=50):
    for _ in range(steps):
        loss = step(optimizer, residuals)
        if optimizer.stall:
            break
    return loss


def scalar(value, dtype=torch.float64):
    return nn.Parameter(torch.tensor(value, dtype=dtype))


def rosenbrock(dtype=torch.float64):
    """The minimum is at (1, 1)."""
    x, y = scalar(-1.2, dtype), scalar(1.0, dtype)
    return [x, y], lambda: [10 * (y - x * x), 1 - x]
