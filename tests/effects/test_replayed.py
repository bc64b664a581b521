import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from gradgrad._effects.replayed import Replayed
from gradgrad.errors import DerivativeError

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "fused dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "randn": lambda x: x + torch.randn(x.shape) * torch.rand_like(x),
    "in place": lambda x: x.clone().exponential_().mul_(2),
    "into a tensor": lambda x: torch.rand(x.shape, out=torch.empty_like(x)),
    "bernoulli of a number": lambda x: torch.bernoulli(x, 0.4),
    "bernoulli": lambda x: torch.bernoulli(x) + x.clone().bernoulli_(x),
    "normal": lambda x: torch.normal(x, 2.0) + torch.normal(0.0, x),
}


class Average(nn.Module):
    """Its output depends on a buffer that it replaces, and on one that it writes to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        self.calls += 1
        return x - self.mean + self.calls


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("traced", [False, True])
def test_evaluations_share_their_draws(draw, traced):
    def twice(x):
        f = Replayed(draw)
        return f(x), f(x)

    x = torch.rand(20_000)
    run = make_fx(twice, tracing_mode="symbolic")(x) if traced else twice
    first, second = run(x)
    assert torch.equal(first, second)
    assert not torch.equal(first, run(x)[0])
    assert_close(torch.std_mean(first), torch.std_mean(draw(x)), rtol=0.05, atol=0.05)


def test_generators_advance_once():
    own = torch.Generator()

    def draws(evaluations):
        torch.manual_seed(1), own.manual_seed(2)
        draw = lambda: torch.rand(3) + torch.rand(3, generator=own)  # noqa: E731
        f = Replayed(draw)
        return [f() for _ in range(evaluations)][-1], draw()

    assert_close(draws(3), draws(1))


def test_a_trace_that_cannot_share_its_draws_says_so():
    def twice(x):
        f = Replayed(torch.poisson)
        return f(x), f(x)

    with pytest.raises(DerivativeError, match="poisson"):
        make_fx(twice, tracing_mode="fake")(torch.rand(3))


def test_buffers_are_updated_once_and_look_the_same_to_each_evaluation():
    shared = Average()
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = nn.Sequential(layer, nn.BatchNorm1d(4, momentum=None), shared, shared)
    plain, x = copy.deepcopy(model), torch.randn(5, 4)
    f = Replayed(model)
    first, second, _ = f(x), f(x), f(x + 1)
    assert_close((first, second), (plain(x),) * 2)
    assert_close(model.state_dict(), plain.state_dict())
    (first + second).sum().backward()


def test_running_statistics_outside_any_module():
    mean, variance, x = torch.zeros(4), torch.ones(4), torch.randn(5, 4)
    f = Replayed(lambda x: F.batch_norm(x, mean, variance, training=True))
    f(x), f(x + 1)
    assert_close(mean, 0.1 * x.mean(0))


def test_an_error_puts_the_buffers_back():
    model = nn.BatchNorm1d(4)
    mean, f = model.running_mean, Replayed(model)
    f(torch.randn(5, 4))
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        f(torch.randn(4))
    assert model.running_mean is mean
    model(torch.randn(5, 4))
    assert model.num_batches_tracked == 2
