"""Writes to tensors, and random draws."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.compile.helpers import assert_same_effects, network, penalty, points, slope, strictly


def fill(x, model):
    out = torch.zeros(x.shape[0], 3, dtype=x.dtype)
    out[:, 0] = model(x)[:, 0]
    out[:, 1:] += x * out[:, :1].clone()
    return out


def fill_a_constant(x, model):
    out = torch.eye(2, dtype=x.dtype)
    row = out[0]
    out[0, 1] = model(x).sum()
    return row * 2, out


def through_views(x, model):
    y = model(x) * x
    first = y[0]
    y.T[1].mul_(2)
    y.view(-1)[::3].add_(1)
    y.diagonal().zero_()
    y.unsqueeze(0).permute(2, 0, 1)[0, 0, 2] = 7
    return y, first * 1


def masked(x, model):
    y = model(x) * x
    y[x > 0] = 0
    y[x < -1] = x[x < -1]
    y[torch.tensor([0, 2])] += 1
    return y


def with_out(x, model):
    torch.add(x, 1, out=x)
    x.split(2)[1].neg_()
    torch._foreach_mul_([x[0], x[1]], 3)
    return model(x.clone())


def clamped(x, model):
    model[0].weight.data.clamp_(-0.1, 0.1)
    with torch.no_grad():
        model[0].bias.mul_(0.5)
    return penalty(model, x)


def reshaped(x, model):
    return model(x).squeeze_(1).unsqueeze_(0).t_().relu_()


def narrower(x, model):
    y = x.float()
    y += model(x)
    return y


@pytest.mark.parametrize(
    "fn", [fill, fill_a_constant, through_views, masked, with_out, clamped, reshaped, narrower]
)
def test_writes(fn):
    assert_same_effects(lambda model: lambda x: fn(x, model), network(), points())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(5),
        lambda: nn.utils.spectral_norm(nn.Linear(5, 5)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)),
    ],
)
@pytest.mark.parametrize("use", [penalty, lambda model, x: model(x)])
def test_layers_that_update_themselves(layer, use):
    model = network(layer(), nn.Tanh())
    assert_same_effects(lambda model: lambda x: use(model, x), model, points(), calls=3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_a_hook_computes_is_kept_fresh():
    layer = nn.utils.weight_norm(nn.Linear(2, 3).double())
    compiled = strictly(lambda x: penalty(layer, x), max_traces=1)
    for _ in range(2):
        layer.weight_g.data.mul_(2)
        compiled(points()).backward()
        torch.testing.assert_close(layer.weight.norm(dim=1, keepdim=True), layer.weight_g)


def test_the_kernel_of_batch_norm_updates_its_statistics():
    def make(model):
        stats = model.running_mean, model.running_var
        return lambda x: torch.native_batch_norm(x, None, None, *stats, True, 0.1, 1e-5)[0]

    assert_same_effects(make, nn.BatchNorm1d(2).double(), points())


def test_two_calls_before_one_backward():
    def make(model):
        def fn(x):
            model.scale.mul_(2)
            return model(x) * model.scale.clone()

        return fn

    found = []
    for wrap in (strictly, lambda fn: fn):
        torch.manual_seed(0)
        model, x = network(), points()
        model.register_buffer("scale", torch.ones(()))
        fn = wrap(make(model))
        found.append(torch.autograd.grad((fn(x) * fn(x)).sum(), list(model.parameters())))
    torch.testing.assert_close(*found)


def test_a_write_to_an_argument_that_requires_grad():
    def use(fn):
        x = w * 2
        total = torch.zeros(2, dtype=torch.float64)
        y = fn(x, total)
        return x, total, y, torch.autograd.grad((x * y).sum() + total.square().sum(), w)

    def fn(x, total):
        total += x.relu_().sum(0)
        return x + 1

    w = points().requires_grad_()
    torch.testing.assert_close(use(strictly(fn)), use(fn))


def test_a_write_to_memory_that_another_argument_shows():
    compiled, x = gg.compile(lambda a, b: a.add_(1).sum() + b.sum()), torch.zeros(4)
    assert compiled(torch.zeros(3), torch.zeros(3)) == 3
    assert compiled(x[:3], x[1:]) == 5


def test_a_check_inside_still_raises():
    compiled = strictly(torch.linalg.cholesky)
    compiled(torch.eye(2))
    with pytest.raises(RuntimeError, match="positive-definite"):
        compiled(-torch.eye(2))


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        F.dropout,
        lambda x: torch.rand(40) * x,
        lambda x: torch.empty(40).uniform_() * x,
        lambda x: torch.randperm(x.shape[0]),
        lambda x: torch.bernoulli(x / 2),
        lambda x: torch.distributions.Normal(x, x, validate_args=False).rsample(),
    ],
)
def test_draws_are_fresh_and_follow_the_seed(draw):
    compiled, x = strictly(lambda x: (draw(x), draw(x))), torch.ones(40)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    assert len({tuple(y.tolist()) for y in (*first, *second)}) == 4
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(x), first)


def test_a_generator_of_ones_own():
    generator = torch.Generator()
    compiled = strictly(lambda: torch.rand(3, generator=generator))
    generator.manual_seed(1)
    got = compiled(), compiled()
    generator.manual_seed(1)
    torch.testing.assert_close(got, tuple(torch.rand(3, generator=generator) for _ in got))


def dropped(x):
    return F.dropout(x, 0.5) * x


@pytest.mark.parametrize("reduce", [torch.sum, torch.clone])
@pytest.mark.parametrize("fn", [dropped, lambda x: checkpoint(dropped, x, use_reentrant=False)])
def test_every_derivative_sees_the_same_draws(fn, reduce):
    x = torch.ones(60, requires_grad=True)
    compiled = strictly(lambda x: (lambda y: (reduce(y), y.detach()))(fn(x)))
    for _ in range(2):
        value, y = compiled(x)
        (plain,) = torch.autograd.grad(value.sum(), x, retain_graph=True)
        first = slope(value, x)
        torch.testing.assert_close((plain, first, slope(first, x)), (2 * y, 2 * y, 2 * y))


def test_draws_that_every_call_would_repeat():
    def fn():
        with torch.random.fork_rng(devices=[]):
            return torch.rand(3)

    compiled = gg.compile(fn)
    torch.testing.assert_close(compiled(), compiled())
