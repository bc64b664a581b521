"""The differential equations: their exact solutions, and training on small budgets."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from examples import allen_cahn, burgers, inverse_diffusion, kdv, poisson_100d

pytestmark = pytest.mark.filterwarnings("error:gg.compile")

STEP = 1e-4


def difference(f, order):
    """The central difference of `f` at 0."""
    if not order:
        return f(0.0)
    return difference(lambda s: (f(s + STEP) - f(s - STEP)) / (2 * STEP), order - 1)


def test_the_cole_hopf_solution_meets_the_equation_and_its_conditions():
    xt = burgers.uniform(200).clamp(min=torch.tensor([-1, 0.01]))

    def partial(axis, order):
        return difference(lambda s: burgers.exact(xt + s * torch.eye(2).double()[axis]), order)

    residual = partial(1, 1) + partial(0, 0) * partial(0, 1) - burgers.VISCOSITY * partial(0, 2)
    assert residual.abs().median() < 1e-6
    assert residual.abs().max() < 1e-3 * partial(0, 1).abs().max()
    edge = torch.cat([xt * torch.tensor([1, 0]), torch.stack([xt[:, 0].sign(), xt[:, 1]], 1)])
    values = -torch.sin(torch.pi * edge[:, :1])
    torch.testing.assert_close(burgers.exact(edge), values)
    torch.testing.assert_close(burgers.Solution(4, 2)(edge), values)


def test_the_soliton_meets_its_equation():
    x, t = torch.linspace(-4, 4, 30).double(), torch.linspace(0, 2, 30).double()
    u, u_x, u_xxx = (difference(lambda s: kdv.exact(x + s, t), k) for k in (0, 1, 3))
    u_t = difference(lambda s: kdv.exact(x, t + s), 1)
    assert (u_t + 6 * u * u_x + u_xxx).abs().max() < 1e-3


def test_the_source_is_the_laplacian_of_the_solution():
    x, waves = poisson_100d.in_ball(5).double(), torch.randn(100, 4).double()
    laplacian = sum(
        difference(lambda s, axis=axis: poisson_100d.exact(x + s * axis, waves), 2)
        for axis in torch.eye(100).double()
    )
    torch.testing.assert_close(poisson_100d.source(x, waves), laplacian, rtol=1e-5, atol=1e-4)


def test_the_spectral_solution_agrees_with_finite_differences():
    """The oracle takes Heun's steps on a plain grid, and is good to about 1e-4."""
    cells, steps = 2_048, 1_000
    u = allen_cahn.initial(torch.arange(cells, dtype=torch.float64) * 2 / cells - 1)

    def rate(u):
        u_xx = (u.roll(1) - 2 * u + u.roll(-1)) * (cells / 2) ** 2
        return 1e-4 * u_xx + 5 * u - 5 * u**3

    for _ in range(steps):
        u = u + (rate(u) + rate(u + rate(u) / steps)) / (2 * steps)
    found = allen_cahn.spectral(finer=4, substeps=4)[:, -1]
    assert (found - u[::4]).norm() < 3e-4 * found.norm()


@pytest.mark.sweep
def test_allen_cahn(tmp_path):
    assert allen_cahn.main(rounds=6, points=1_500, width=10, depth=4, out=tmp_path) < 0.01
    assert (tmp_path / "allen_cahn.png").exists()


@pytest.mark.sweep
@pytest.mark.skipif(not find_spec("deepxde"), reason="needs DeepXDE")
def test_inverse_deepxde():
    """In a process of its own: importing DeepXDE changes PyTorch's defaults."""
    script = Path(burgers.__file__).with_name("inverse_deepxde.py")
    environment = os.environ | {"DDE_BACKEND": "pytorch"}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    found = [float(line.split(",")[0].split()[-1]) for line in printed.splitlines()[-2:]]
    assert found == pytest.approx([0.05, 0.7], rel=1e-3)


def test_burgers(tmp_path):
    assert burgers.main(rounds=6, points=1_000, width=8, depth=4, out=tmp_path) < 0.01
    assert (tmp_path / "burgers.png").exists()


def test_kdv(tmp_path):
    assert kdv.main(rounds=3, points=500, out=tmp_path) < 0.01
    assert (tmp_path / "kdv.png").exists()


def test_inverse_diffusion(tmp_path):
    found = inverse_diffusion.main(steps=10, out=tmp_path)
    assert found == pytest.approx((inverse_diffusion.SPEED, inverse_diffusion.DIFFUSIVITY), rel=0.2)
    assert (tmp_path / "inverse_diffusion.png").exists()


def test_poisson_100d(tmp_path):
    assert poisson_100d.main(steps=1_000, out=tmp_path) < 0.2
    assert (tmp_path / "poisson_100d.png").exists()
