"""Make a network V fall along a flow f, by training on ∇V(x)·f(x) at one point."""

from functools import partial

import torch
from torch import nn
from tqdm import trange

import gradgrad as gg

COEFFICIENTS = {"a": -1, "b": 2, "c1": 4, "c2": 2}


def flow(x):
    c = COEFFICIENTS
    return -(c["c1"] * c["a"] * x * (x @ x) + c["c2"] * c["b"] * x)


def network():
    return nn.Sequential(
        nn.Linear(2, 3, bias=False), nn.Tanh(), nn.Linear(3, 1, bias=False), nn.Tanh()
    )


def by_reverse_mode(v, x):
    return gg.grad(v)(x) @ flow(x)


def by_forward_mode(v, x):
    return gg.jvp(v, (x,), (flow(x),))[1].squeeze()


def train(rate_of_change, steps, compiled):
    torch.manual_seed(0)
    v, x = network(), torch.tensor([0.9, 0.9])
    loss = partial(rate_of_change, v)
    loss = gg.compile(loss) if compiled else loss
    optimizer = torch.optim.RAdam(v.parameters(), lr=0.01)
    before = loss(x).item()
    for _ in trange(steps, desc=rate_of_change.__name__):
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()
    return before, loss(x).item()


def main(steps=200, compiled=True):
    results = [train(mode, steps, compiled) for mode in (by_reverse_mode, by_forward_mode)]
    for mode, (before, after) in zip(("reverse", "forward"), results, strict=True):
        print(f"dV/dt by {mode} mode: {before:.4f} before training, {after:.4f} after")
    return results


if __name__ == "__main__":
    main()
