"""Operators that take a function call it once, on placeholders."""

import logging
from logging.handlers import BufferingHandler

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


def force_by_autograd(q, w):
    return torch.autograd.grad((q * w).sin().sum(), q, create_graph=True)[0]


FORCES = {
    "requires_grad_": lambda q, w: force_by_autograd(q.requires_grad_(), w),
    "a new leaf": lambda q, w: force_by_autograd(
        q if q.requires_grad else q.detach().requires_grad_(), w
    ),
    "a branch": lambda q, w: force_by_autograd(q, w) if q.requires_grad else w * (q * w).cos(),
    "functional": lambda q, w: torch.autograd.functional.vjp(
        lambda q: (q * w).sin().sum(), q, create_graph=True
    )[1],
}


@pytest.mark.usefixtures("nothing_is_unfit")
@pytest.mark.parametrize("name", FORCES)
def test_a_first_carry_with_no_history_does_not_cut_the_later_ones(name):
    w, start, force = (
        torch.randn(3).double().requires_grad_(),
        torch.randn(3).double(),
        FORCES[name],
    )

    def loss(force):
        return gg.scan(lambda q, _: (q + 0.3 * force(q, w), q), start.clone(), length=6)[1].sum()

    with gg.compiling():
        (found,) = torch.autograd.grad(loss(force), w)
    (expected,) = torch.autograd.grad(loss(lambda q, w: w * (q * w).cos()), w)
    torch.testing.assert_close(found, expected)


def test_such_a_scan_is_still_one_loop(built):
    def loss(model, step):
        def move(q, _):
            q.requires_grad_()
            return q + torch.autograd.grad(model(q).sum(), q, create_graph=True)[0], None

        return gg.scan(move, points(), length=50)[0].square().mean()

    assert "3 of 4" in assert_trains_alike(loss)
    assert len(built[0].nodes) < 300


@pytest.mark.usefixtures("nothing_is_unfit")
@pytest.mark.parametrize(
    "transform",
    [func.vmap, lambda f: lambda x: func.jvp(f, (x,), (x.clone(),))],
    ids=["vmap", "jvp"],
)
def test_a_write_to_the_argument_of_a_transform_reaches_the_callers_tensor(transform):
    x, w = torch.ones(4, 3), torch.ones(3, requires_grad=True)
    with gg.compiling():
        transform(lambda x: x.mul_(2) * w)(x)
    assert x.unique().tolist() == [2]


def test_a_bad_shape_logs_nothing_beside_its_error():
    log, records = logging.getLogger("torch._subclasses.fake_tensor"), BufferingHandler(10)
    log.addHandler(records)
    try:
        with gg.compiling(), pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(2, 3, requires_grad=True) @ torch.ones(7, 2)
    finally:
        log.removeHandler(records)
    assert not records.buffer


@pytest.mark.xfail(reason="the placeholder for a sample has the flags of the batch")
def test_a_sample_of_vmap_does_not_require_grad():
    seen = []
    with gg.compiling():
        func.vmap(lambda x: seen.append(x.requires_grad) or x)(points().requires_grad_())
    assert seen == [False]


def test_a_recorded_step_writes_to_copies_of_its_carry_and_x():
    start, xs, w = torch.zeros(2), torch.ones(3, 2), torch.ones(2, requires_grad=True)
    with gg.compiling():
        last, _ = gg.scan(lambda c, x: (c.add_(x.mul_(2)) * w, None), start, xs)
        last.sum().backward()
    assert (last.tolist(), w.grad.tolist()) == ([6, 6], [12, 12])
    assert (start.sum(), xs.sum()) == (0, 6)
