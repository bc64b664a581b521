"""Whole training runs on a device: the random loops, and the second-order optimizers."""

from functools import partial

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.devices.helpers import fit_for_a_gpu
from tests.optim.cases import d, network
from tests.optim.fits import OPTIMIZERS, loss_of, step
from tests.record import loops

STEPS = 8  # A program is built, then captured, and then replayed a few times.


@pytest.mark.parametrize("way", ["in a block", "with a compiled loss"])
@pytest.mark.parametrize(
    ("seed", "kernels"),
    [
        *((seed, "PyTorch's") for seed in range(3)),
        *(pytest.param(seed, "PyTorch's", marks=pytest.mark.sweep) for seed in range(3, 60)),
        *(pytest.param(seed, "Inductor's", marks=pytest.mark.sweep) for seed in range(60, 72)),
    ],
)
def test_a_random_loop_in_cuda_graphs(seed, kernels, way, cuda, monkeypatch, request):
    if kernels == "PyTorch's":
        request.getfixturevalue("without_inductor")
    monkeypatch.setattr(loops, "MOVES", fit_for_a_gpu(loops.MOVES))

    def outcome(block, prepare=lambda losses: losses):
        with cuda:
            loop = loops.Loop(seed)
            with block:
                seen = loop.train(STEPS, prepare)
            return loop.outcome(seen)

    if way == "in a block":
        found = outcome(gg.compiling(cuda_graphs=True))
    else:
        found = outcome(torch.enable_grad(), partial(gg.compile, cuda_graphs=True))
    torch.testing.assert_close(found, outcome(gg.higher_order()), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("block", [gg.higher_order, gg.compiling])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_takes_the_steps_that_it_takes_on_the_cpu(kind, block, cuda):
    def trained(device, block):
        torch.manual_seed(0)
        model = network(1, 6, 1).to(device)
        stiffness = nn.Parameter(torch.ones((), dtype=torch.float64, device=device))
        points = torch.rand(40, 1, dtype=torch.float64).to(device)

        def residuals():
            x = points.clone().requires_grad_()
            u = model(x)
            return d(d(u, x), x) + stiffness * u, model(points[:6]) - torch.sin(2 * points[:6])

        weights = [*model.parameters(), stiffness]
        optimizer, first = kind(weights, max_iter=3), loss_of(residuals).item()
        with block():
            for _ in range(3):
                step(optimizer, residuals)
        assert loss_of(residuals).item() < first / 2
        return [weight.detach().cpu() for weight in weights]

    torch.testing.assert_close(trained(cuda, block), trained("cpu", gg.higher_order))
