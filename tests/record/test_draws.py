"""A recording draws what eager mode draws, and leaves the generator where eager mode does."""

import pytest
import torch
from torch.testing import assert_close

import gradgrad as gg

DRAWS = {
    "fused dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "fused dropout, in training by default": lambda x: torch.native_dropout(x, 0.3, None)[0],
    "fused dropout, out of training": lambda x: torch.native_dropout(x, 0.3, False)[0],
    "leaky slopes": lambda x: torch.rrelu(x, training=True),
    "leaky slopes, out of training": lambda x: torch.rrelu(x, training=False),
    "cauchy": lambda x: x * x.detach().clone().cauchy_(),
    "geometric": lambda x: x * x.detach().clone().geometric_(0.4),
    "log normal": lambda x: x * x.detach().clone().log_normal_(),
    "normal of numbers": lambda x: x * torch.normal(1.0, 2.0, x.shape),
    "normal about a tensor": lambda x: x * torch.normal(x.detach(), 2.0),
    "normal with a tensor's spread": lambda x: x * torch.normal(0.0, x.detach().abs()),
    "bernoulli of a number": lambda x: x * torch.bernoulli(x.detach(), 0.4),
    "bernoulli of a tensor": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_values_gradients_and_later_draws_are_eager_modes(draw):
    def loss(x):
        return draw(x.sin()).square().sum()

    def steps(f):
        torch.manual_seed(0)
        points = [torch.randn(7, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        return [(y := f(x), torch.autograd.grad(y, x)) for x in points], torch.rand(2)

    assert_close(steps(gg.compile(loss)), steps(loss))
