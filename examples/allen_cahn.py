"""The Allen-Cahn equation, u_t = 0.0001 u_xx + 5 u - 5 u³, in which sharp walls form.

The problem is that of Raissi, Perdikaris and Karniadakis (2019): u(x, 0) = x² cos(πx), periodic on
[-1, 1], up to t = 1. The script computes its own reference, by a spectral method.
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

DIFFUSIVITY = 1e-4


def initial(x):
    return x * x * torch.cos(math.pi * x)


def reaction(u):
    return 5 * u * (1 - u * u)


def spectral(cells=512, frames=101, finer=32, substeps=20):
    """u at `cells` even values of x from -1 on, and `frames` even times. The shape is (x, t).

    The initial value has a kink where its ends meet. So its Fourier series is taken from a far
    finer grid, and the method's own grid is `finer` times that of the result. Time advances by
    Strang's splitting into diffusion and reaction, each solved exactly. Richardson's extrapolation
    from two lengths of step then removes the leading error.
    """
    size = cells * finer
    start = initial(torch.arange(64 * size, dtype=torch.float64) / (32 * size) - 1)
    start = torch.fft.rfft(start)[: size // 2 + 1] / 64
    rates = DIFFUSIVITY * (math.pi * torch.arange(len(start), dtype=torch.float64)) ** 2

    def march(steps):
        dt = 1 / ((frames - 1) * steps)
        half, decay, modes = torch.exp(-rates * dt / 2), math.exp(-10 * dt), start
        yield initial(torch.arange(cells, dtype=torch.float64) * 2 / cells - 1)
        for _ in range(frames - 1):
            for _ in range(steps):
                u = torch.fft.irfft(half * modes)
                modes = half * torch.fft.rfft(u * (decay + (1 - decay) * u * u).rsqrt())
            yield torch.fft.irfft(modes)[::finer]

    coarse, fine = (torch.stack([*march(steps)], 1) for steps in (substeps // 2, substeps))
    return (4 * fine - coarse) / 3


class Solution(nn.Module):
    """Periodic, even in x as the problem is, and equal to the initial value whatever the weights.

    Diffusion rounds off the initial kink at x = ±1, within a layer of width √t. That layer is
    built in, as the heat equation alone would make it, and the network adds the rest.
    """

    def __init__(self, width, depth):
        super().__init__()
        layers = []
        for fan_in, fan_out in pairwise([3, *[width] * depth, 1]):
            layers += [nn.Linear(fan_in, fan_out, dtype=torch.float64), nn.Tanh()]
            nn.init.xavier_normal_(layers[-2].weight)
            nn.init.zeros_(layers[-2].bias)
        self.network = nn.Sequential(*layers[:-1])

    def forward(self, xt):
        """For x ≥ 0."""
        x, t = xt.split(1, 1)
        layer = (4 * DIFFUSIVITY * t + 1e-30).sqrt()
        z = (1 - x) / layer
        rounded = initial(x) + 2 * layer * (torch.exp(-z * z) / math.pi**0.5 - z * torch.erfc(z))
        # No input has a slope at x = 0 or x = 1, so the mirror images join smoothly.
        inputs = torch.cat([2 * rounded, 2 * torch.cos(math.pi * x), 2 * t - 1], 1)
        return rounded + t * self.network(inputs)


def choose_points(residual, count, until):
    """Half of the points lie evenly, and half where the equation is worst met."""
    candidates = torch.rand(6 * count, 2, dtype=torch.float64) * torch.tensor([1, until])
    with torch.no_grad():
        worst = torch.multinomial(residual(candidates).abs().flatten(), count // 2)
    return torch.cat([candidates[: count - count // 2], candidates[worst]])


def draw(grid, u, truth, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, values, colours, title in zip(
        figure.subplots(1, 2),
        (u, (u - truth).abs()),
        ("RdBu_r", "magma"),
        ("solution u(x, t)", "error against the spectral solution"),
        strict=True,
    ):
        figure.colorbar(axes.pcolormesh(grid[..., 1], grid[..., 0], values, cmap=colours))
        axes.set(title=title, xlabel="t", ylabel="x")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(seed=0, rounds=12, points=4_000, width=12, depth=5, out="out"):
    """Train on fresh points each round, and give the relative L2 error."""
    torch.manual_seed(seed)
    model = Solution(width, depth)
    derivatives = gg.partials(model, "x t -> u", f"u, u_t - {DIFFUSIVITY} u_xx")

    def residual(xt):
        u, linear = derivatives(xt)
        return linear - reaction(u)

    start = time.perf_counter()
    optimizer = gg.optim.GaussNewton(model.parameters())
    for done in (progress := trange(rounds, desc="Gauss-Newton")):
        # u = 0 and u = ±1 all meet the equation. Early times come first, and lead to the right one.
        until = min((done + 1) / 4, 1)
        loss = optimizer.step(partial(residual, choose_points(residual, points, until)))
        progress.set_postfix_str(f"loss {loss:.1e}")
    seconds = time.perf_counter() - start

    truth = spectral()
    x, t = torch.arange(512).double() / 256 - 1, torch.arange(101).double() / 100
    with torch.no_grad():
        u = model(torch.cartesian_prod(x.abs(), t)).view_as(truth)
    error = ((u - truth).norm() / truth.norm()).item()
    picture = Path(out) / "allen_cahn.png"
    draw(torch.cartesian_prod(x, t).view(512, 101, 2), u, truth, picture)
    print(f"relative L2 error {error:.1e} in {seconds:.0f} s; see {picture}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
