"""A free wave packet of Schrödinger's equation, i ψ_t + ψ_xx / 2 = 0.

The field is complex and the points are real. The network is told the first profile and the values
at the two ends. That the packet drifts and spreads follows from the equation.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradgrad as gg

MOMENTUM, HALF_WIDTH, DURATION = 1.0, 5.0, 1.5


def exact(xt):
    x, t = xt.split(1, -1)
    spread = 1 + 1j * t
    phase = MOMENTUM * (x - MOMENTUM * t / 2)
    return torch.exp(-((x - MOMENTUM * t) ** 2) / (2 * spread) + 1j * phase) / spread.sqrt()


def points(x, t):
    """From coordinates between 0 and 1."""
    return torch.stack([HALF_WIDTH * (2 * x - 1), DURATION * t], -1)


def main(seed=0, rounds=20, count=1_000, out="out"):
    """Gives the relative L2 error."""
    torch.manual_seed(seed)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(32, 32), nn.Tanh())]
    network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 2))

    def psi(xt):
        return torch.complex(*network(xt).split(1, -1))

    derivatives = gg.partials(psi, "x t -> psi", "psi_t, psi_xx")
    inside = points(*torch.rand(2, count))
    line, zeros = torch.linspace(0, 1, 100), torch.zeros(100)
    edge = torch.cat([points(line, zeros), points(zeros, line), points(zeros + 1, line)])
    known = exact(edge)

    optimizer = torch.optim.LBFGS(
        network.parameters(), max_iter=50, history_size=50, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        psi_t, psi_xx = derivatives(inside)
        errors = 1j * psi_t + psi_xx / 2, psi(edge) - known
        # The factor keeps L-BFGS clear of its fixed thresholds as the loss gets small.
        loss = 1e4 * sum(torch.view_as_real(error).square().mean() for error in errors)
        loss.backward()
        return loss

    for _ in trange(rounds, desc="L-BFGS"):
        optimizer.step(closure)

    grid = points(*torch.meshgrid(line, line, indexing="ij"))
    with torch.no_grad():
        found, truth = psi(grid)[..., 0], exact(grid)[..., 0]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    profiles, errors = figure.subplots(1, 2)
    x = grid[:, 0, 0]
    for name, part in ("real", torch.real), ("imaginary", torch.imag), ("modulus", torch.abs):
        profiles.plot(x, part(found[:, -1]), linewidth=3, label=name)
        profiles.plot(x, part(truth[:, -1]), "k--", linewidth=1)
    profiles.set(title=f"network (colour) and exact (dashed) at t = {DURATION}", xlabel="x")
    profiles.legend()
    figure.colorbar(errors.pcolormesh(*grid.unbind(-1), (found - truth).abs(), cmap="magma"))
    errors.set(title="error", xlabel="x", ylabel="t")
    Path(out).mkdir(parents=True, exist_ok=True)
    figure.savefig(picture := Path(out) / "schrodinger.png", dpi=120)
    error = ((found - truth).norm() / truth.norm()).item()
    print(f"relative L2 error {error:.1e}; see {picture}")
    return error


if __name__ == "__main__":
    main()
