"""Operators that take a function call it once, on placeholders."""

import pytest
import torch
import torch.nn.functional as F
from torch import func

import gradgrad as gg
from gradgrad._autodiff.scope import eagerly
from tests.compile.helpers import assert_trains_alike, points

USES = {
    "grad": lambda f, x, model, k: gg.grad(lambda k, x: k * f(x), 1)(k, x),
    "wrt": lambda f, x, model, k: gg.grad(lambda: k * f(x).sum(), wrt=model)()["0.weight"],
    "jvp": lambda f, x, model, k: gg.jvp(f, (x,), (k * x,))[1],
    "vjp": lambda f, x, model, k: gg.vjp(f, x)[1](k * x[:, :1])[0],
    "partials": lambda f, x, model, k: gg.partials(f, "x t -> u", "u_t - u_xx")(x)[0],
    "sampled": lambda f, x, model, k: gg.laplacian(f, samples=2)(x),
    "taylor": lambda f, x, model, k: gg.taylor(f, x, x.cos(), 3)[3],
    "penalty": lambda f, x, model, k: gg.losses.gradient_penalty(f, x, target=1.0),
    "adversarial": lambda f, x, model, k: (
        gg.losses.adversarial(lambda: f(x).square().mean(), model[0], 0.1, steps=2).perturbed
    ),
    "jacrev": lambda f, x, model, k: func.vmap(func.jacrev(f))(x),
    "hessian": lambda f, x, model, k: func.vmap(func.hessian(f))(x),
}


PINS_ROWS = {
    "hessian": pytest.mark.xfail(reason="forward mode's zero tensors have fixed sizes"),
    "jacrev": pytest.mark.xfail(torch.__version__ < "2.13", reason="it fixes the batch size"),
}


def test_a_hessian_compiles_for_fixed_rows(built):
    def loss(model, step):
        return (0.9**step * func.vmap(func.hessian(model))(points(5))).square().mean()

    assert "4 of 5" in assert_trains_alike(loss, steps=5)
    assert len(built) == 1


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=PINS_ROWS.get(name, ())) for name in USES]
)
def test_it_compiles_with_changing_floats_and_rows(name, built):
    calls = []

    def loss(model, step):
        def f(x):
            calls.append(step)
            return model(x) * (1 + step / 10)

        calls.clear()
        value = USES[name](f, points(5 + step), model, 0.9**step).square().mean()
        counts.append(len(calls))
        return value

    counts = []
    assert "4 of 5" in assert_trains_alike(loss, steps=5)
    assert counts[:5] == [1] * 5
    assert len(built) == 1


def test_a_scan_draws_as_its_python_loop_does(built):
    def loss(model, step):
        def cell(h, x):
            return F.dropout(model(x + h), 0.3) + torch.randn(6, 1, dtype=x.dtype), h

        return gg.scan(cell, points(6, 1), torch.randn(20, 6, 2).double())[1].square().mean()

    assert "3 of 4" in assert_trains_alike(loss)
    assert len(built[0].nodes) < 100


def test_an_argument_that_turns_real_keeps_its_derivative():
    def f(x):
        with eagerly():
            return x.sin().sum()

    x = points()
    with gg.compiling():
        slope = gg.grad(f)(x)
    torch.testing.assert_close(slope, x.cos())


def test_vmap_refuses_a_read_of_the_argument_itself():
    with gg.compiling(), pytest.raises(RuntimeError, match="vmap"):
        func.vmap(lambda x: x * x.item())(points()[:, 0].requires_grad_())


def test_vmap_still_refuses_a_read_and_a_draw():
    w = points().requires_grad_()
    with gg.compiling():
        with pytest.raises(RuntimeError, match="item"):
            torch.vmap(lambda x: x * x.sum().item())(w * 2)
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(lambda x: x * torch.rand(()))(w * 2)


def test_a_function_that_no_body_can_hold_is_right():
    def loss(model, step):
        def f(x):
            y = model(F.dropout(x))
            y.register_hook(lambda g: g)
            return y

        return gg.grad(f)(points()).square().mean()

    assert "0 of 4" in assert_trains_alike(loss)


def hooked_sine(x):
    y = x.sin()
    y.register_hook(lambda g: None)
    return y


# Each gives the derivative of this order of the sine, at `x`.
AT_ONCE = {
    "vjp": (1, lambda x: func.vjp(hooked_sine, x)[1](torch.ones_like(x))[0]),
    "jacrev": (1, lambda x: func.jacrev(hooked_sine)(x).diagonal()),
    "hessian": (2, lambda x: func.hessian(lambda x: hooked_sine(x).sum())(x).diagonal()),
    "vmap of grad": (1, lambda x: func.vmap(func.grad(hooked_sine))(x)),
    "closed over": (
        1,
        lambda x: func.grad(lambda y: hooked_sine(x + y).sum())(torch.zeros(3).double()),
    ),
}


@pytest.mark.usefixtures("nothing_is_unfit")
@pytest.mark.parametrize("name", AT_ONCE)
def test_a_transform_that_runs_at_once_is_right_on_what_waits(name):
    (order, derivative), w = AT_ONCE[name], torch.randn(3).double().requires_grad_()
    with gg.compiling():
        found = [derivative(w * 2) for _ in range(2)]  # The second call tries no recording.
        sum(found).sum().backward()
    angle = 2 * w.detach() + order * torch.pi / 2
    torch.testing.assert_close((*found, w.grad), (angle.sin(), angle.sin(), 4 * angle.cos()))


@pytest.mark.usefixtures("nothing_is_unfit")
def test_an_argument_that_is_no_tensor_gets_the_operators_own_error():
    with gg.compiling(), pytest.raises(TypeError, match=r"test_nested.py:\d+: .*torch.tensor"):
        gg.grad(torch.sum)(1.0)
