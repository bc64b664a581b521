"""Gradients that are cut in silence, closures, and sound code that looks like either."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.diagnose.cases import (
    Apply,
    SineWithWrongSlope,
    assert_sound,
    curvature_loss,
    d,
    mlp,
    only_finding,
    points,
    slope_loss,
)

pytestmark = pytest.mark.usefixtures("check_both_ways")

OPERATORS = {
    "grad": gg.grad,
    "laplacian": gg.laplacian,
    "partials": lambda f: lambda x: gg.partials(f, "x t -> u", "u_t + u_xxx")(x)[0],
}
MODELS = {
    "scaled input": lambda net: lambda x: net(x / 2),
    "scaled output": lambda net: lambda x: 10.0 * net(x),
    "hard boundary": lambda net: lambda x: (1 - x[:, :1] ** 2) * net(x),
}


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("model", MODELS)
def test_numbers_and_hard_boundaries(operator, model):
    derivative = OPERATORS[operator](MODELS[model](mlp()))
    assert_sound(gg.check(lambda x: derivative(x).square().mean(), torch.rand(6, 2)))


@pytest.mark.parametrize("operator", [gg.grad, gg.laplacian, lambda f: lambda x: d(f(x), x)])
@pytest.mark.parametrize(
    ("cut", "kind"),
    [
        (lambda a: torch.tensor([a * a, a])[0], "inert_term"),
        (lambda a: math.sin(a), "not_differentiable"),
    ],
)
def test_a_cut_between_the_input_and_a_slope(operator, cut, kind):
    net = mlp()
    derivative = operator(lambda x: net(x) + cut(x[0, 0]))
    only_finding(gg.check(lambda x: derivative(x).square().sum(), points(1)), kind, "lambda a")


@pytest.mark.parametrize("number", [math.exp, float])
def test_a_weight_that_becomes_a_number(number):
    net, rate = mlp(), nn.Parameter(torch.tensor(0.5))

    def loss(x):
        scale = 2 * number(rate)
        return (scale * d(net(x), x) + rate).square().mean()

    only_finding(gg.check(loss, points()), "not_differentiable", "number(rate)")


def test_numbers_that_are_logged_or_declared_constant():
    net, rate, log = mlp(), nn.Parameter(torch.tensor(0.5)), []

    def loss(x):
        value = math.exp(rate.item()) * slope_loss(net)(x) + rate * math.sin(x[0, 0])
        log.append((math.sqrt(value.abs()), float(rate), math.isnan(value)))
        return value

    assert_sound(gg.check(loss, points()))


def test_a_term_through_a_copy():
    net = mlp()

    def loss(x, frozen):
        other = copy.deepcopy(net).requires_grad_(not frozen)
        return net(x).square().mean() + other(x + net(x)).square().mean()

    only_finding(gg.check(loss, points(), frozen=False), "inert_term", "deepcopy")
    assert_sound(gg.check(loss, points(), frozen=True))


@pytest.mark.parametrize("declared", [False, True])
def test_an_inner_step_without_a_graph_gets_a_note(declared):
    w = torch.tensor(1.0, requires_grad=True)

    def loss():
        (g,) = torch.autograd.grad(1.5 * w**2, w)
        return (w - 0.5 * (g.detach() if declared else g)) ** 2

    assert_sound(report := gg.check(loss))
    assert ("create_graph" in str(report)) is not declared


def test_an_inner_step_through_data_blames_no_layer():
    net, x = mlp(), points()

    def loss():
        (g,) = torch.autograd.grad(net(x).square().mean(), net[0].weight, create_graph=True)
        net[0].weight.data -= 0.1 * g
        return net(x + 1).square().mean()

    assert gg.check(loss).ok


def test_a_wrong_backward_that_only_the_inner_derivative_uses():
    net = nn.Sequential(mlp(), Apply(SineWithWrongSlope))
    only_finding(gg.check(slope_loss(net), points()), "wrong_derivative", "apply")


@pytest.mark.parametrize("returns", [lambda v: v, torch.Tensor.item, lambda v: None])
def test_a_closure_that_takes_a_whole_step(returns):
    x = points()

    def closure_for(net):
        optimizer = torch.optim.Adam(net.parameters())

        def closure():
            optimizer.zero_grad()
            value = curvature_loss(net)(x)
            (value / 4).backward()
            optimizer.step()
            return returns(value)

        return closure, optimizer

    closure, optimizer = closure_for(net := mlp())
    before = copy.deepcopy(net.state_dict())
    assert_sound(gg.check(closure))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and net[0].weight.grad is None
    assert not gg.check(closure_for(mlp(nn.LayerNorm(6), nn.Tanh()))[0]).ok


def test_each_pass_of_a_closure_is_examined():
    net, x, target = mlp(), points(), torch.randn(9)

    def closure():
        fit = (net(x) - target).square().mean()
        fit.backward()
        penalty = slope_loss(net)(x)
        penalty.backward(torch.tensor(10.0))
        return fit + penalty

    only_finding(gg.check(closure), "broadcast", "- target")


def test_a_network_that_is_built_in_the_loss():
    net = mlp()

    def loss(x):
        other = mlp()
        return slope_loss(net)(x) + slope_loss(other)(x)

    only_finding(gg.check(loss, points()), "inert_term", "other = mlp()")


def test_a_term_that_is_made_a_new_leaf():
    net = mlp()

    def loss(x):
        penalty = slope_loss(net)(x).detach().requires_grad_()
        return net(x).mean() + penalty

    only_finding(gg.check(loss, points()), "inert_term", "penalty = ")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_reentrant_checkpoint_of_data(is_frozen):
    encoder, net = mlp(outputs=2).requires_grad_(not is_frozen), mlp()

    def loss(x):
        code = checkpoint(encoder, x.detach(), use_reentrant=True)
        return d(net(x + code), x).square().mean()

    if is_frozen:
        assert_sound(gg.check(loss, points()))
    else:
        finding = only_finding(gg.check(loss, points()), "inert_term", "code = ")
        assert "use_reentrant=False" in finding.message


@pytest.mark.parametrize("slope", [gg.grad, lambda f: lambda x: d(f(x), x)])
def test_a_function_without_a_gradient_that_only_the_slope_needs(slope):
    class Blind(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.sin()

        @staticmethod
        def backward(ctx, gradient):
            return None

    net = mlp()

    def model(x):
        return net(x) + Blind.apply(net(x))

    report = gg.check(lambda x: slope(model)(x).square().mean(), points())
    only_finding(report, "wrong_derivative", "Blind.apply")
