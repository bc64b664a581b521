"""Sobolev training: fit values and slopes at a few points, against fitting the values alone."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import gradgrad as gg


def truth(x):
    return torch.sin(3 * x[:, :1]) * torch.cos(3 * x[:, 1:]) + 0.5 * x.prod(1, keepdim=True)


def fit(x, slope_weight, steps):
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1)
    )
    values, slopes = gg.value_and_grad(truth)(x)

    @gg.compile
    def loss(x, values, slopes):
        value, slope = gg.value_and_grad(model)(x)
        return (value - values).square().mean() + slope_weight * (slope - slopes).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=f"slope weight {slope_weight}"):
        optimizer.zero_grad()
        loss(x, values, slopes).backward()
        optimizer.step()
        schedule.step()
    return model


def main(steps=2_000, points=32, out="out"):
    x = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(points) * 2 - 1
    models = {"values alone": fit(x, 0.0, steps), "values and slopes": fit(x, 0.2, steps)}

    axis = torch.linspace(-1, 1, 100)
    grid, errors = torch.cartesian_prod(axis, axis), {}
    figure, panels = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    for panel, (name, f) in zip(panels, {"truth": truth, **models}.items(), strict=True):
        with torch.no_grad():
            values = f(grid)
        if f is not truth:
            errors[name] = (values - truth(grid)).square().mean().sqrt().item()
            name = f"{name}: RMS error {errors[name]:.3f}"
            print(name)
        panel.imshow(
            values.view(100, 100).T.numpy(),
            origin="lower",
            extent=(-1, 1, -1, 1),
            vmin=-1.3,
            vmax=1.3,
            cmap="RdBu_r",
        )
        panel.plot(*x.T.numpy(), "k.")
        panel.set(title=name, aspect="equal")
    picture = Path(out) / "sobolev.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    plt.close(figure)
    print(f"saved {picture}")
    return errors


if __name__ == "__main__":
    main()
