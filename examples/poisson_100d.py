"""Poisson's equation, Δu = f, in the unit ball of 100 dimensions, with u = 0 on the sphere.

The exact Laplacian would carry 100 directions through the network. An estimate carries two.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradgrad as gg

DIMENSIONS = 100


def bubble(x):
    return 1 - x.square().sum(1)


def exact(x, waves):
    return bubble(x) * (x @ waves + 1).sin().mean(1)


def source(x, waves):
    """The Laplacian of the exact solution, worked out by hand."""
    phase = x @ waves
    curvature = 2 * DIMENSIONS + bubble(x)[:, None] * waves.square().sum(0)
    return -(curvature * (phase + 1).sin() + 4 * phase * (phase + 1).cos()).mean(1)


def in_ball(count):
    """Even in radius. Points even in volume would all lie next to the sphere."""
    return nn.functional.normalize(torch.randn(count, DIMENSIONS)) * torch.rand(count, 1)


def main(seed=0, steps=4_000, out="out"):
    """Gives the relative L2 error."""
    torch.manual_seed(seed)
    waves = torch.randn(DIMENSIONS, 4)
    network = nn.Sequential(
        nn.Linear(DIMENSIONS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )

    def model(x):
        return bubble(x) * network(x).squeeze(1)

    laplacian = gg.laplacian(model, samples=2)

    @gg.compile
    def loss(x):
        # The square of an estimate is biased by its variance. A product of two is not.
        f = source(x, waves)
        return ((laplacian(x) - f) * (laplacian(x) - f)).mean()

    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="Adam"):
        optimizer.zero_grad()
        loss(in_ball(256)).backward()
        optimizer.step()
        schedule.step()

    x, distance = in_ball(10_000), torch.linspace(-1, 1, 200)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    agreement, diameters = figure.subplots(1, 2)
    with torch.no_grad():
        u, truth = model(x), exact(x, waves)
        for direction in nn.functional.normalize(torch.randn(3, DIMENSIONS)):
            diameters.plot(distance, model(distance[:, None] * direction), linewidth=3)
            diameters.plot(
                distance, exact(distance[:, None] * direction, waves), "k--", linewidth=1
            )
    diameters.set(title="along three diameters (dashed: exact)", xlabel="distance", ylabel="u")
    agreement.plot(truth, u - truth, ".", markersize=1)
    agreement.set(title="at 10,000 new points", xlabel="exact u", ylabel="error")
    Path(out).mkdir(parents=True, exist_ok=True)
    figure.savefig(picture := Path(out) / "poisson_100d.png", dpi=120)
    error = ((u - truth).norm() / truth.norm()).item()
    print(f"relative L2 error {error:.1e}; see {picture}")
    return error


if __name__ == "__main__":
    main()
