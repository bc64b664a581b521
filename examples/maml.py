"""Meta-learning a network that fits a new sinusoid from five points, with `scan` as the inner loop.

The setting is that of Finn, Abbeel and Levine (2017), "Model-Agnostic Meta-Learning for Fast
Adaptation of Deep Networks". The outer gradient passes through the inner one.
"""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from tqdm import trange

import gradgrad as gg

INNER_RATE = 0.01
PAPER = {1: 0.67, 5: 0.38, 10: 0.35}  # Its 5-shot errors, by the number of inner steps.
DIVERGED = 100  # Predicting zero gives an error of about 4.
GRID = torch.linspace(-5, 5, 100)[:, None]


def random_sinusoids(tasks):
    amplitude, phase = 0.1 + 4.9 * torch.rand(tasks, 1, 1), math.pi * torch.rand(tasks, 1, 1)
    return lambda x: amplitude * torch.sin(x + phase)


def random_points(tasks, count):
    return 10 * torch.rand(tasks, count, 1) - 5


def adapt(model, x, y, queries, steps):
    """What `model` predicts at `queries` after each step of gradient descent on one task."""

    def error(weights):
        return F.mse_loss(functional_call(model, weights, x), y)

    def descend(weights, _):
        slopes = gg.grad(error)(weights)
        weights = {name: weight - INNER_RATE * slopes[name] for name, weight in weights.items()}
        return weights, functional_call(model, weights, queries)

    return gg.scan(descend, dict(model.named_parameters()), length=steps)[1]


def train(model, steps, inner_steps):
    @gg.compile
    def loss(x, y, queries, answers):
        predictions = torch.vmap(lambda *task: adapt(model, *task, inner_steps)[-1])(x, y, queries)
        return F.mse_loss(predictions, answers)

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in trange(steps, desc="meta-training"):
        sinusoids, x, queries = random_sinusoids(25), random_points(25, 10), random_points(25, 10)
        optimizer.zero_grad()
        loss(x, sinusoids(x), queries, sinusoids(queries)).backward()
        optimizer.step()


def plot(x, y, truth, predictions, out):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3), sharey=True, layout="constrained")
    for task, axis in enumerate(axes):
        axis.plot(GRID, truth[task], "k", linewidth=1, label="truth")
        for steps in (1, 10):
            axis.plot(GRID, predictions[task, steps - 1], "--", label=f"after step {steps}")
        axis.plot(x[task], y[task], "ko", label="the five points")
    axes[0].legend()
    Path(out).mkdir(exist_ok=True)
    figure.savefig(Path(out) / "maml.png")
    plt.close(figure)


def main(steps=70_000, inner_steps=1, test_tasks=600, out="out"):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    )
    train(model, steps, inner_steps)

    sinusoids, x = random_sinusoids(test_tasks), random_points(test_tasks, 5)
    with torch.no_grad():
        predictions = torch.vmap(lambda x, y: adapt(model, x, y, GRID, 10))(x, sinusoids(x))
    errors = (predictions - sinusoids(GRID)[:, None]).square().mean((2, 3))
    # Points bunched at an end can make a fixed rate diverge, and one such task would be the mean.
    errors = errors[(errors < DIVERGED).all(1)]
    print(f"Gradient descent diverged on {test_tasks - len(errors)} of {test_tasks} new sinusoids.")
    print("Mean squared error on the others, from five points each:")
    for count, published in PAPER.items():
        mean, spread = errors[:, count - 1].mean(), errors[:, count - 1].std() / len(errors) ** 0.5
        print(f"after step {count:2}: {mean:.2f} ± {1.96 * spread:.2f}   (the paper: {published})")
    plot(x, sinusoids(x), sinusoids(GRID), predictions, out)
    return {count: errors[:, count - 1].mean().item() for count in PAPER}


if __name__ == "__main__":
    main()
