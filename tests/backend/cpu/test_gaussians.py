"""A Gaussian basis in float64 gives what the formula gives, and nothing else is promoted."""

import pytest
import torch

from gradgrad._backend.cpu.gaussians import with_wide_gaussians
from gradgrad._backend.cpu.native import Native
from tests.backend.harness import Compiled
from tests.compile.helpers import slope


def plain(gap):
    return torch.exp(-18 * gap**2)


def scaled(gap):
    return (-(z := gap / 0.2) * z / 2).exp() * gap[:, :1].cos()


def normalised(gap):
    return (basis := plain(gap)) / basis.sum(1, keepdim=True)


def force_loss(basis):
    def loss(distance, centres, w, b):
        energy = torch.nn.functional.linear(basis(distance - centres), w, b).tanh()
        return energy.square().mean() + slope(energy, distance).square().mean()

    return loss


def arguments():
    leaves = 4 * torch.rand(70, 1), torch.randn(9, 25), torch.randn(9)
    distance, w, b = (x.requires_grad_() for x in leaves)
    return distance, torch.linspace(0, 4, 25), w, b


def promoted(fn, *args):
    compiled = Compiled(fn, *args, dynamic=False)
    graph = with_wide_gaussians(compiled.graph)
    assert graph is not compiled.graph
    compiled.program = Native(graph)
    return compiled


@pytest.mark.parametrize("basis", [plain, scaled, normalised])
def test_a_loss_and_its_gradients(basis):
    promoted(force_loss(basis), *arguments()).check()


def test_the_tails_are_kept():
    distance, centres = torch.linspace(2, 2.3, 8)[:, None], torch.zeros(4)
    tails = lambda distance, centres, w: (plain(distance - centres) @ w).log()  # noqa: E731
    (found,) = promoted(tails, distance, centres, torch.full((4, 1), 1e30))()
    torch.testing.assert_close(
        found, torch.tensor(4e30).log() - 18 * distance**2, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda d, c, w, b: plain(d @ c[None]) @ w.T,
        lambda d, c, w, b: (d - c).softmax(1) @ w.T,
        lambda d, c, w, b: plain(d - c).sum(),
    ],
    ids=["activation", "softmax", "no product"],
)
def test_other_exponentials_stay_as_they_are(fn):
    graph = Compiled(fn, *arguments(), dynamic=False).graph
    assert with_wide_gaussians(graph) is graph
