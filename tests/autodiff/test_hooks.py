"""Backward hooks: counted, or refused by their line, in every mode."""

from functools import partial

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad.errors import DerivativeError, NotDifferentiableError
from tests.oracles import input_gradient, slope, tanh_network

X = torch.tensor([[0.3, -0.5], [0.8, 0.1], [-0.2, 0.4]], dtype=torch.float64)
ONES = torch.ones_like(X)
HERE = r"test_hooks.py:\d+: the backward hook"


def cell(z, x):
    return 0.4 * torch.tanh(z.flip(1)) * x.cos() + x**2


def solved(x):
    z = torch.zeros_like(x)
    for _ in range(50):
        z = cell(z, x)
    return z


def adjoint(image, state, gradient, **options):
    total = gradient
    for _ in range(50):
        total = gradient + torch.autograd.grad(image, state, total, retain_graph=True, **options)[0]
    return total


def tutorial(x, **options):
    with torch.no_grad():
        z = solved(x)
    z = cell(z, x)
    state = z.clone().detach().requires_grad_()
    image = cell(state, x)
    z.register_hook(lambda g: adjoint(image, state, g, **options))
    return z


def self_removing(x):
    with torch.no_grad():
        state = solved(x)
    z = cell(state.requires_grad_(), x)

    def hook(gradient):
        handle.remove()
        return adjoint(z, state, gradient)

    handle = z.register_hook(hook)
    return z


def on_the_node(x):
    state = gg.stop_gradient(solved(x)).requires_grad_()
    z, image = cell(state.detach(), x), cell(state, x)
    z.grad_fn.register_prehook(lambda gs: (adjoint(image, state, gs[0]),))
    return z


LAYERS = [tutorial, lambda x: tutorial(x, create_graph=True), self_removing, on_the_node]
HIGHER = {
    "taylor": lambda f: gg.taylor(f, X, ONES, 2)[2],
    "partials": lambda f: gg.partials(f, "x t -> u v", "u_xx")(X)[0],
    "laplacian": lambda f: gg.laplacian(f)(X),
    "hessian": lambda f: gg.hessian(f)(X),
    "jvp": lambda f: gg.jvp(f, (X,), (ONES,))[1],
    "hvp": lambda f: gg.hvp(lambda x: f(x).sum(), (X,), (ONES,))[0],
    "grad twice": lambda f: gg.grad(lambda x: gg.grad(lambda x: f(x).sum())(x).sum())(X),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_an_equilibrium_has_its_first_derivatives(layer):
    columns = [input_gradient(lambda x, i=i: solved(x)[:, i], X) for i in range(2)]
    torch.testing.assert_close(gg.jacobian(layer)(X), torch.stack(columns, 1))
    torch.testing.assert_close(gg.grad(lambda x: layer(x).sum(1))(X), sum(columns))
    torch.testing.assert_close(gg.divergence(layer)(X), columns[0][:, 0] + columns[1][:, 1])


@pytest.mark.parametrize("operator", HIGHER)
@pytest.mark.parametrize("layer", LAYERS)
def test_and_no_others(layer, operator):
    with pytest.raises(DerivativeError, match=rf"{HERE}|test_hooks.py:\d+ re-roots"):
        HIGHER[operator](layer)


def linear_equilibrium(k, hook):
    def layer(x):
        z = k * (x**2 / (1 - k)).detach() + x**2
        z.register_hook(hook)
        return z

    return layer


def test_a_penalty_trains_through_a_hook_that_stays_in_the_graph():
    k, x = torch.tensor(0.5, requires_grad=True), torch.tensor([[1.5]])
    layer = linear_equilibrium(k, lambda g: g / (1 - k))
    assert torch.autograd.grad(gg.losses.gradient_penalty(layer, x), k)[0] == 144
    assert gg.jvp(layer, (x,), (torch.ones_like(x),))[1] == 6


@pytest.mark.parametrize(
    "hook",
    [
        lambda k: lambda g: g / (1 - k.detach()),
        lambda k: lambda g: g / (1 - k.item()),
        lambda k: partial(torch.mul, 1 / (1 - k.detach())),
        lambda k: lambda g: torch.from_numpy(2 * g.detach().numpy()),
    ],
)
def test_and_is_refused_through_one_that_leaves_it(hook):
    k = torch.tensor(0.5, requires_grad=True)
    penalty = gg.losses.gradient_penalty(linear_equilibrium(k, hook(k)), torch.tensor([[1.5]]))
    assert penalty == 36
    with pytest.raises(NotDifferentiableError, match=HERE):
        torch.autograd.grad(penalty + k, k)


def test_forward_mode_refuses_a_hook_that_it_would_skip():
    k, x = torch.tensor(0.5, requires_grad=True), torch.tensor([[1.5]])
    forward_ad = torch.autograd.forward_ad
    with (
        pytest.raises(NotDifferentiableError, match=HERE),
        gg.higher_order(),
        forward_ad.dual_level(),
    ):
        linear_equilibrium(k, lambda g: 2 * g)(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("operator", HIGHER)
@pytest.mark.parametrize("hook", [lambda g: None, lambda g: g, torch.clone])
def test_a_hook_that_only_watches_changes_nothing(operator, hook):
    model = tanh_network(2, 4, 2)
    want = HIGHER[operator](model)
    model[1].register_full_backward_hook(lambda module, into, out: None)

    def watched(x):
        y = model(x)
        y.register_hook(hook)
        return y

    torch.testing.assert_close(HIGHER[operator](watched), want)


@pytest.mark.parametrize(
    "register", ["register_full_backward_hook", "register_full_backward_pre_hook"]
)
def test_a_module_hook_that_scales(register):
    layer = nn.Tanh()
    getattr(layer, register)(lambda module, gradients, *_: (2 * gradients[0],))
    want = 2 * input_gradient(torch.tanh, X)
    with gg.higher_order():
        torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(X), want)
    with pytest.raises(NotDifferentiableError, match=HERE):
        gg.taylor(layer, X, ONES, 1)


def test_a_module_hook_watches_under_transforms():
    model, seen = tanh_network(2, 4, 1), []
    want = slope(lambda s: input_gradient(model, X[0] + s))
    model[0].register_full_backward_hook(lambda module, into, out: seen.append(out[0].shape))
    with gg.higher_order():
        hessian = torch.func.hessian(lambda x: model(x).sum())(X[0])
    torch.testing.assert_close(hessian.sum(1), want)
    assert seen == [(4,)] * 2  # The first is the trial that forward mode makes.


def test_a_watching_hook_does_not_excuse_a_new_leaf():
    def f(x):
        y = x.detach().requires_grad_().sin() + x
        y.register_hook(lambda g: None)
        return y.sum()

    with pytest.raises(DerivativeError, match="re-roots"):
        gg.grad(f)(X)


def behind_a_test(k):
    def layer(x):
        z = x.sin()
        if z.requires_grad:
            z.register_hook(lambda g: k and k * g)
        return z

    return layer


def before_a_node(k):
    def layer(x):
        if (node := (z := x.sin()).grad_fn) is not None:
            node.register_prehook(lambda gs: k and (k * gs[0],))
        return z

    return layer


def after_a_node(k):
    def layer(x):
        if (z := x.sin()).grad_fn:
            z.grad_fn.register_hook(lambda into, out: k and (k * into[0],))
        return z

    return layer


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def on_a_module(register):
    def hooked(k):
        getattr(layer := Sine(), register)(lambda module, gs, *_: k and (k * gs[0],))
        return layer

    return hooked


def by_duals(f, requires_grad):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        x = forward_ad.make_dual(X.clone().requires_grad_(requires_grad), ONES)
        return forward_ad.unpack_dual(f(x)).tangent


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    "push",
    [
        lambda f: torch.func.jvp(f, (X,), (ONES,))[1],
        lambda f: torch.func.jacfwd(f)(X).sum((2, 3)),
        partial(by_duals, requires_grad=False),
        partial(by_duals, requires_grad=True),
    ],
)
@pytest.mark.parametrize(
    "hooked",
    [
        *(behind_a_test, before_a_node, after_a_node),
        *(on_a_module(f"register_{kind}hook") for kind in ("full_backward_", "full_backward_pre_")),
        on_a_module("register_backward_hook"),
    ],
)
@pytest.mark.parametrize("block", [gg.higher_order, gg.compiling])
def test_forward_mode_skips_no_hook_in_silence(block, hooked, push, monkeypatch):
    monkeypatch.setattr("gradgrad._record.nested._unfit", set())
    with block():
        torch.testing.assert_close(push(hooked(None)), X.cos())
        monkeypatch.setattr("gradgrad._record.nested._unfit", set())
        with pytest.raises(NotDifferentiableError, match=HERE):
            push(hooked(2))
