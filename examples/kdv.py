"""A soliton of the Korteweg-de Vries equation, u_t + 6 u u_x + u_xxx = 0.

The network is told the first profile and the values at the two ends. That the hump keeps its
shape, and how fast it travels, follow from the equation.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradgrad as gg

SPEED, HALF_WIDTH, DURATION = 2.0, 8.0, 2.0


def exact(x, t):
    return SPEED / 2 / torch.cosh(SPEED**0.5 / 2 * (x + 2 - SPEED * t)) ** 2


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.Tanh())]
        self.network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), *hidden, nn.Linear(16, 1))

    def forward(self, x, t):
        return self.network(torch.stack([x / 2, t - 1], -1)).squeeze(-1)


def main(seed=0, rounds=8, points=2_000, out="out"):
    """Gives the relative L2 error."""
    torch.manual_seed(seed)
    model = Wave().double()
    derivatives = gg.partials(model, "x, t -> u", "u, u_x, u_t + u_xxx")

    line = torch.linspace(0, 1, 100, dtype=torch.float64)
    edge_x = HALF_WIDTH * torch.cat([2 * line - 1, -torch.ones(100), torch.ones(100)])
    edge_t = DURATION * torch.cat([torch.zeros(100), line, line])
    edge_u = exact(edge_x, edge_t)

    def residuals():
        u, u_x, linear = derivatives(x, t)
        return linear + 6 * u * u_x, model(edge_x, edge_t) - edge_u

    optimizer = gg.optim.GaussNewton(model.parameters())
    for _ in trange(rounds, desc="Gauss-Newton"):
        across, along = torch.rand(2, points, dtype=torch.float64)
        x, t = HALF_WIDTH * (2 * across - 1), DURATION * along
        optimizer.step(residuals)

    grid = torch.meshgrid(
        torch.linspace(-HALF_WIDTH, HALF_WIDTH, 200).double(),
        torch.linspace(0, DURATION, 51).double(),
        indexing="ij",
    )
    with torch.no_grad():
        u, truth = model(*grid), exact(*grid)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    profiles, errors = figure.subplots(1, 2)
    for column in (0, 25, 50):
        profiles.plot(grid[0][:, 0], u[:, column], linewidth=3, label=f"t = {grid[1][0, column]:g}")
    profiles.plot(grid[0][:, 0], truth[:, ::25], "k--", linewidth=1)
    profiles.set(title="network (colour) and exact (dashed)", xlabel="x", ylabel="u")
    profiles.legend()
    figure.colorbar(errors.pcolormesh(*grid, (u - truth).abs(), cmap="magma"))
    errors.set(title="error", xlabel="x", ylabel="t")
    Path(out).mkdir(parents=True, exist_ok=True)
    figure.savefig(picture := Path(out) / "kdv.png", dpi=120)
    error = ((u - truth).norm() / truth.norm()).item()
    print(f"relative L2 error {error:.1e}; see {picture}")
    return error


if __name__ == "__main__":
    main()
