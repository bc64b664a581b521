import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradgrad as gg
from tests.oracles import assert_trains_as, input_gradient, slope, tanh_network


def points(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def test_jvp_trains_weights_primals_and_tangents(device):
    model = tanh_network(3, 4, 2, device=device).insert(1, nn.LayerNorm(4).to(device).double())
    x, v = (points(5, 3, device=device).requires_grad_() for _ in range(2))
    output, tangent = gg.jvp(model, (x,), (v,))
    expected = slope(lambda s: model(x + s * v), step=1e-4)
    assert_close(output, model(x))
    assert_trains_as(tangent.square().sum(), expected.square().sum(), [x, v, *model.parameters()])


def test_jvp_on_pytrees_with_aux_and_detach():
    a, b, k = points(3), points(3), points().requires_grad_()
    f = lambda d: ({"y": k * d["a"] * d["b"], "flat": k + 1, "i": d["a"].argmax()}, "aux")  # noqa: E731
    primals, tangents = ({"a": a, "b": b},), ({"b": 2 * b, "a": a},)
    output, tangent, aux = gg.jvp(f, primals, tangents, has_aux=True, detach=True)
    assert_close(tangent["y"], 3 * k * a * b)
    assert tangent["flat"] == 0 and tangent["i"] == 0 and aux == "aux"
    assert output["y"].requires_grad and not tangent["y"].requires_grad


def test_vjp_can_be_pulled_often_and_under_vmap():
    model, x = tanh_network(3, 4, 2), points(3)
    output, pull, aux = gg.vjp(lambda x: (model(x), 2 * x), x, has_aux=True)
    assert_close((output, aux), (model(x), 2 * x))
    expected = torch.stack([input_gradient(lambda x, i=i: model(x)[i], x) for i in range(2)])
    basis = torch.eye(2, dtype=torch.float64)
    for rows in (torch.stack([pull(e)[0] for e in basis]), torch.vmap(pull)(basis)[0]):
        assert_trains_as(rows.square().sum(), expected.square().sum(), model.parameters())
    assert not pull(basis[0], create_graph=False)[0].requires_grad


def test_a_pullback_made_without_gradients_is_still_a_function_of_its_cotangent():
    x = points(3)
    with torch.no_grad():
        _, pull = gg.vjp(torch.sin, x)
    assert_close(gg.grad(lambda u: pull(u)[0].sum())(points(3)), x.cos())


def test_hvp_of_several_arguments_trains():
    a, b, u, v = (points(3) for _ in range(4))
    k = points().requires_grad_()
    by_a, by_b = gg.hvp(lambda a, b: (k * a**2 * b).sum(), (a, b), (u, v))
    assert_close((by_a, by_b), (2 * k * (b * u + a * v), 2 * k * a * u))
    assert_trains_as(by_b.sum(), (2 * k * a * u).sum(), [k])
    assert_close(gg.hvp(torch.sum, (a,), (u,)), (torch.zeros_like(a),))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    k = points().requires_grad_()
    f = lambda x: (k * x**3).sum()  # noqa: E731
    with mode():
        x, v = points(3), points(3)
        value, pull = gg.vjp(f, x)
        got = (*gg.jvp(f, (x,), (v,)), *pull(torch.ones_like(value)), *gg.hvp(f, (x,), (v,)))
        assert_close(got, (f(x), 3 * k * x**2 @ v, 3 * k * x**2, 6 * k * x * v))
    assert not any(result.requires_grad for result in (value, *got))


def by_wrt(f):
    def derivative(s):
        t = s.clone()
        return gg.grad(lambda: f(t.clone()), wrt=t)()

    return derivative


# Each maps a function of one number to its derivative.
DERIVATIVES = {
    "grad": gg.grad,
    "wrt": by_wrt,
    "jvp": lambda f: lambda s: gg.jvp(f, (s,), (torch.ones_like(s),))[1],
    "vjp": lambda f: lambda s: gg.vjp(f, s)[1](torch.ones_like(s))[0],
    "func.grad": torch.func.grad,
    "func.jvp": lambda f: lambda s: torch.func.jvp(f, (s,), (torch.ones_like(s),))[1],
    "vmap": lambda f: lambda s: torch.vmap(gg.grad(f))(s[None])[0],
}


@pytest.mark.parametrize("names", list(itertools.product(DERIVATIVES, repeat=2)), ids=" of ".join)
def test_operators_nest_in_any_order(names):
    k, s = points().requires_grad_(), points()
    outer, inner = (DERIVATIVES[name] for name in names)
    for innermost in DERIVATIVES.values():
        third = outer(inner(innermost(lambda s: (k * s).sin())))(s)
        assert_trains_as(third, -(k**3) * (k * s).cos(), [k])


@pytest.mark.parametrize("name", DERIVATIVES)
def test_an_inner_derivative_is_not_confused_with_an_outer_one(name):
    derivative, s = DERIVATIVES[name], points()
    assert derivative(lambda x: x * derivative(lambda y: x + y)(x))(s) == 1


@pytest.mark.parametrize("name", DERIVATIVES)
def test_stop_gradient_is_a_constant_at_every_order(name):
    derivative, s = DERIVATIVES[name], points()
    f = lambda s: s**2 * gg.stop_gradient({"s": s, "other": 1})["s"]  # noqa: E731
    assert_close(derivative(derivative(f))(s), 2 * s)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gg.jvp(torch.sin, x, x), TypeError, r"\(x,\), \(v,\)"),
        (lambda x: gg.jvp(torch.sin, (x,), (x, x)), ValueError, "same structure"),
        (lambda x: gg.jvp(torch.sin, (x,), (x[:2],)), ValueError, r"\(2,\) for \(3,\)"),
        (lambda x: gg.jvp(torch.sin, (x,), (1.0,)), TypeError, "floating-point"),
        (lambda x: gg.jvp(lambda x: 1.0, (x,), (x,)), TypeError, "return tensors"),
        (lambda x: gg.vjp(torch.sin), ValueError, "no tensor"),
        (lambda x: gg.vjp(torch.sin, x)[1]((x,)), ValueError, "same structure"),
        (lambda x: gg.hvp(torch.sin, (x,), (x,)), ValueError, "one number"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(points(3))
