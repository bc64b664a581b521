"""An inverse problem: recover the speed and diffusivity of a drifting pulse from noisy readings.

The pulse obeys u_t + c u_x = D u_xx. The two coefficients are parameters of the loss, trained
together with a network that fits the readings.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import gradgrad as gg

SPEED, DIFFUSIVITY = 0.8, 0.05


def exact(xt):
    x, t = xt.split(1, 1)
    variance = 0.04 + 2 * DIFFUSIVITY * t
    return (0.04 / variance).sqrt() * torch.exp(-((x + 0.4 - SPEED * t) ** 2) / (2 * variance))


def uniform(count):
    return torch.stack([2 * torch.rand(count) - 1, torch.rand(count)], 1)


def main(seed=0, steps=20, out="out"):
    """Gives the recovered speed and diffusivity."""
    torch.manual_seed(seed)
    sensors = uniform(300)
    readings = exact(sensors) + 0.01 * torch.randn(300, 1)

    model = nn.Sequential(
        nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    speed, log_diffusivity = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(-1.0))
    # A coefficient that is learned multiplies its term outside the string.
    derivatives = gg.partials(model, "x t -> u", "u_t, u_x, u_xx")

    def residuals():
        u_t, u_x, u_xx = derivatives(points)
        return model(sensors) - readings, u_t + speed * u_x - log_diffusivity.exp() * u_xx

    optimizer = gg.optim.GaussNewton([*model.parameters(), speed, log_diffusivity], max_iter=2)
    history = []
    for _ in trange(steps, desc="Gauss-Newton"):
        points = uniform(2_000)
        optimizer.step(residuals)
        history.append((speed.item(), log_diffusivity.exp().item()))

    xt = torch.cartesian_prod(torch.linspace(-1, 1, 100), torch.linspace(0, 1, 50))
    with torch.no_grad():
        u, truth = model(xt), exact(xt)
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    field, *traces = figure.subplots(1, 3)
    figure.colorbar(
        field.imshow(u.view(100, 50), extent=(0, 1, -1, 1), origin="lower", aspect="auto")
    )
    field.plot(sensors[:, 1], sensors[:, 0], "w.", markersize=2)
    field.set(title="recovered u, and the sensors", xlabel="t", ylabel="x")
    coefficients = {"speed": SPEED, "diffusivity": DIFFUSIVITY}.items()
    for axes, (name, true), values in zip(
        traces, coefficients, zip(*history, strict=True), strict=True
    ):
        axes.plot(values)
        axes.axhline(true, color="k", linestyle="--")
        axes.set(title=f"{name} (dashed: true)", xlabel="step")
        print(f"{name}: {values[-1]:.4f}, true {true}")
    Path(out).mkdir(parents=True, exist_ok=True)
    figure.savefig(picture := Path(out) / "inverse_diffusion.png", dpi=120)
    print(f"relative L2 error of u {(u - truth).norm() / truth.norm():.1e}; see {picture}")
    return history[-1]


if __name__ == "__main__":
    main()
