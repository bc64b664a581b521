"""Burgers' equation, u_t + u u_x = 0.01/π u_xx, solved by a network that never sees the solution.

The problem is that of Raissi, Perdikaris and Karniadakis (2019): u(x, 0) = -sin(πx) and
u(±1, t) = 0, which steepens into a shock at x = 0.
"""

import argparse
import math
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradgrad as gg

VISCOSITY = 0.01 / math.pi
LONG = {"rounds": 50, "points": 10_000, "width": 14, "depth": 7}


class Solution(nn.Module):
    """Meets the initial and boundary values whatever its weights, so only the equation is left."""

    def __init__(self, width, depth):
        super().__init__()
        layers = []
        for fan_in, fan_out in pairwise([2, *[width] * depth, 1]):
            layers += [nn.Linear(fan_in, fan_out, dtype=torch.float64), nn.Tanh()]
            nn.init.xavier_normal_(layers[-2].weight)
            nn.init.zeros_(layers[-2].bias)
        self.network = nn.Sequential(*layers[:-1])

    def forward(self, xt):
        x, t = xt.split(1, 1)
        return t * (1 - x * x) * self.network(xt) - torch.sin(math.pi * x)


def exact(xt):
    """The Cole-Hopf solution: the initial value, averaged with weights from the heat kernel."""
    x, t = xt.double().split(1, 1)
    z = torch.linspace(-12, 12, 241, dtype=torch.float64)
    origin = math.pi * (x - (4 * VISCOSITY * t).sqrt() * z)
    weights = torch.softmax(-z * z - origin.cos() / (2 * math.pi * VISCOSITY), 1)
    return -(weights * origin.sin()).sum(1, keepdim=True)


def uniform(count):
    return torch.rand(count, 2, dtype=torch.float64) * torch.tensor([2, 1]) - torch.tensor([1, 0])


def choose_points(residual, count):
    """Half of the points lie evenly, and half where the equation is worst met."""
    candidates = uniform(5 * count)
    with torch.no_grad():
        worst = torch.multinomial(residual(candidates).abs().flatten(), count // 2)
    return torch.cat([uniform(count - count // 2), candidates[worst]])


def draw(grid, u, truth, path):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    solution, error, slices = figure.subplots(1, 3)
    for axes, values, colours, title in (
        (solution, u, "RdBu_r", "solution u(x, t)"),
        (error, (u - truth).abs(), "magma", "error against the exact solution"),
    ):
        figure.colorbar(axes.pcolormesh(grid[..., 1], grid[..., 0], values, cmap=colours))
        axes.set(title=title, xlabel="t", ylabel="x")
    for column in (25, 50, 99):
        x, t = grid[:, column].T
        slices.plot(x, u[:, column], linewidth=3, label=f"t = {t[0]:.2f}")
        slices.plot(x, truth[:, column], "k--", linewidth=1)
    slices.set(title="network (colour) and exact (dashed)", xlabel="x", ylabel="u")
    slices.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(seed=0, rounds=25, points=4_000, width=12, depth=5, out="out"):
    """Train on fresh points each round, and give the relative L2 error."""
    torch.manual_seed(seed)
    model = Solution(width, depth)
    derivatives = gg.partials(model, "x t -> u", f"u, u_x, u_t - {VISCOSITY} u_xx")

    def residual(xt):
        u, u_x, linear = derivatives(xt)
        return linear + u * u_x

    start = time.perf_counter()
    optimizer = gg.optim.GaussNewton(model.parameters())
    for _ in (progress := trange(rounds, desc="Gauss-Newton")):
        loss = optimizer.step(partial(residual, choose_points(residual, points)))
        progress.set_postfix_str(f"loss {loss:.1e}")
    seconds = time.perf_counter() - start

    # The grid of the published figure.
    xt = torch.cartesian_prod(torch.linspace(-1, 1, 256), torch.arange(100) / 100).double()
    with torch.no_grad():
        u, truth = model(xt).view(256, 100), exact(xt).view(256, 100)
    error = ((u - truth).norm() / truth.norm()).item()
    picture = Path(out) / "burgers.png"
    draw(xt.view(256, 100, 2), u, truth, picture)
    print(f"relative L2 error {error:.1e} (in 2019: 6.7e-04) in {seconds:.0f} s; see {picture}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--long", action="store_true", help="a larger network, for some minutes")
    options = parser.parse_args()
    main(options.seed, **(LONG if options.long else {}))
