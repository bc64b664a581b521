"""A compiled function inside other derivatives and modes."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.compile.helpers import assert_as_eager, network, penalty, points, slope, strictly


def both(fn):
    return strictly(fn), gg.higher_order()(fn)


def assert_same_use(use, fn):
    compiled, eager = both(fn)
    torch.testing.assert_close(use(compiled), use(eager))


@pytest.mark.parametrize("reduce", [torch.sum, torch.sin])
def test_finite_differences_to_second_order(reduce):
    def fn(x, w):
        x = x * 1
        return reduce(slope((x @ w).tanh(), x))

    args = points(3).requires_grad_(), points(2).requires_grad_()
    assert torch.autograd.gradcheck(strictly(fn), args, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(strictly(fn), args)


def test_every_order():
    x = torch.tensor(0.5, requires_grad=True)
    y = strictly(lambda x: (2 * x).exp())(x)
    for order in range(1, 5):
        y = slope(y, x)
        torch.testing.assert_close(y, 2**order * (2 * x).exp())


def test_a_second_derivative_is_first_asked_for_after_many_steps():
    model, x = network(), points().requires_grad_()
    compiled = strictly(model)
    compiled(x).sum().backward()
    with torch.no_grad():
        model[0].weight.mul_(2)
    assert_as_eager(
        *(lambda x, f=f: slope(f(x), x) for f in (compiled, model)),
        x,
        parameters=model.parameters(),
    )


def test_outputs_are_differentiated_separately():
    a, b = points().requires_grad_(), torch.zeros(2, requires_grad=True)
    first, second = strictly(lambda: (a.square().sum(), b.sqrt().sum()))()
    first.backward()
    assert b.grad is None
    second.backward()
    torch.testing.assert_close(a.grad, 2 * a)


def test_backward_repeats_with_retain_graph_and_then_frees():
    w = points().requires_grad_()
    loss = strictly(lambda: w.square().sum())()
    loss.backward(retain_graph=True)
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(w.grad, 10 * w)
    with pytest.raises(gg.errors.DerivativeError, match=r"(?s)second time.*test_autograd.py"):
        loss.backward()


def test_a_kept_loss_does_not_keep_its_batch():
    model, x = network(), points()
    loss = strictly(partial(penalty, model))(x)
    loss.backward()
    batch = weakref.ref(x)
    del x
    gc.collect()
    assert batch() is None


def test_an_input_changed_before_backward_is_an_error():
    w = points().requires_grad_()
    y = strictly(lambda: w.sin())()
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(gg.errors.DerivativeError, match="modified by an inplace"):
        y.sum().backward()


def test_results_can_be_changed_in_place():
    w = points().requires_grad_()
    for fn in (lambda: w.sum().view(()), lambda: (w * 2).T):
        assert_same_use(lambda f: torch.autograd.grad(f().mul_(3).sum(), w), fn)


def test_unused_and_frozen_parameters_get_no_gradient():
    model, x = network(), points()
    model[0].bias.requires_grad_(False)
    strictly(lambda x: slope(model(x.requires_grad_()), x).square().sum())(x).backward()
    assert [p.grad is None for p in model.parameters()] == [False, True, False, True]


def test_requires_grad_is_set_on_the_argument_as_in_eager_mode():
    model, x = network(), points()

    def use(f):
        given = x.clone()
        for _ in range(2):
            f(given).backward()
        return given.grad

    assert_same_use(use, lambda x: slope(model(x.requires_grad_()), x).square().sum())


def test_a_frozen_model_still_gives_a_loss_that_requires_grad():
    model = network().requires_grad_(False)
    loss = strictly(partial(penalty, model))(points())
    assert loss.requires_grad
    loss.backward()


def test_hooks_on_parameters_run_once_on_real_gradients():
    w, seen = points().requires_grad_(), []
    w.register_hook(lambda g: seen.append(g.sum().item()) or 2 * g)
    strictly(lambda: w.sum())().backward()
    assert (seen, w.grad.sum().item()) == ([12], 24)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-LIMIT, LIMIT)


LIMIT = torch.tensor(1.5, dtype=torch.float64)


def hooked(x):
    y = x * 1
    y.register_hook(lambda g: g.clamp(-1.5, 1.5))
    return y


@pytest.mark.parametrize("clip", [Clip.apply, hooked])
@pytest.mark.parametrize("seed", [1.0, 4.0])
def test_a_backward_pass_that_is_not_linear(clip, seed):
    w = points().requires_grad_()
    (strictly(lambda: clip(w).sum())() * seed).backward()
    assert w.grad.unique().item() == min(seed, 1.5)


def test_a_tensor_from_outside_with_history():
    w, state = points().requires_grad_(), {}

    def use(f):
        state["h"] = w.sin()
        state["h"].retain_grad()
        return torch.autograd.grad(f(), [w, state["h"]])

    for fn in both(lambda: (state["h"] * w).sum()):
        for _ in range(2):
            torch.testing.assert_close(use(fn), (w.sin() + w * w.cos(), w))


def test_a_derivative_through_history_from_before_the_call():
    def fn(x, y):
        return slope(x * y, x)

    compiled, x = gg.compile(fn), points().requires_grad_()
    torch.testing.assert_close(compiled(x, x.detach().clone().requires_grad_() * 2), 2 * x)
    torch.testing.assert_close(compiled(x, x * 2), 4 * x)


def test_an_argument_that_is_also_closed_over():
    x = points().requires_grad_()
    compiled = strictly(lambda given: slope(x * given, given))
    torch.testing.assert_close(compiled(x), 2 * x)
    torch.testing.assert_close(compiled(points().requires_grad_()), x)


def test_one_tensor_as_two_arguments():
    compiled = strictly(lambda a, b: slope(a * b, a))
    a, b = points().requires_grad_(), points().requires_grad_()
    torch.testing.assert_close([compiled(a, b), compiled(a, a), compiled(a, b)], [b, 2 * a, b])


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_it_gives_the_detached_value(mode, backend):
    model, x = network(), points()
    compiled = strictly(partial(penalty, model), backend=backend)
    with mode():
        value = compiled(x.clone())
        assert not torch.is_grad_enabled()
    assert not value.requires_grad
    torch.testing.assert_close(value, penalty(model, x))
    assert_as_eager(compiled, partial(penalty, model), x, parameters=model.parameters())


def test_under_no_grad_parameters_can_be_updated():
    w = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        strictly(lambda: w.mul_(3).sum())()
    assert w.tolist() == [3, 3]


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


USES = {
    "grad": lambda f, x: gg.grad(f)(x),
    "hvp": lambda f, x: gg.hvp(lambda x: f(x).sum(), (x,), (x.cos(),)),
    "laplacian": lambda f, x: gg.laplacian(f)(x),
    "taylor": lambda f, x: gg.taylor(f, x, x.cos(), 3),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "func.hessian": lambda f, x: torch.func.hessian(f)(x),
    "dual": dual,
    "vectorized": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "compile": lambda f, x: strictly(partial(penalty, f))(x),
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "higher_order": lambda f, x: gg.higher_order()(penalty)(f, x),
}


@pytest.mark.parametrize("name", USES)
def test_inside_other_operators(name):
    model = network()
    uses = [partial(USES[name], f) for f in (strictly(model), model)]
    assert_as_eager(*uses, points(), parameters=model.parameters())


@pytest.mark.parametrize("name", sorted(USES.keys() - {"compile", "vectorized"}))
def test_around_other_operators(name):
    model = network()
    fn = partial(USES[name], model)
    assert_as_eager(strictly(fn), fn, points(), parameters=model.parameters())


def test_functional_call_on_a_compiled_module_to_second_order():
    model, x = network(), points()
    compiled = strictly(model, max_traces=2)

    def adapted(module, x):
        weights = dict(module.named_parameters())
        for _ in range(3):
            error = torch.func.functional_call(module, weights, x).square().sum()
            slopes = torch.autograd.grad(error, list(weights.values()), create_graph=True)
            weights = {k: w - 0.01 * g for (k, w), g in zip(weights.items(), slopes, strict=True)}
        return error

    assert_as_eager(
        partial(adapted, compiled), partial(adapted, model), x, parameters=model.parameters()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, x = network().float(), points().float()
    compiled = strictly(model)
    assert compiled(x).dtype == torch.float32
    for _ in range(2):
        with torch.autocast("cpu", dtype):
            assert_as_eager(compiled, model, x, parameters=model.parameters())
        model[0].weight.data.mul_(2)


def test_a_scaler_lifts_small_float16_gradients():
    model, x = nn.Linear(2, 1), points().float()
    loss = strictly(lambda x: model(x).float().sum() * 1e-9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with torch.autocast("cpu", torch.float16):
        value = loss(x)
    scaler.scale(value).backward()
    torch.testing.assert_close(model.bias.grad / 2**24, torch.tensor([6e-9]), rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    "shaped",
    [
        lambda a, b: a + torch.zeros_like(b),
        lambda a, b: a * b.detach(),
        lambda a, b: a.type_as(b),
        lambda a, b: a[:1].expand_as(b),
    ],
    ids=["zeros_like", "detach", "type_as", "expand_as"],
)
def test_a_function_that_no_gradient_reaches_is_not_called(shaped):
    calls = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            calls.append(g)
            return g * 2

    def losses(x, y):
        fit = shaped(x.sin(), Logged.apply(y)).square().sum()
        return fit, fit + x.sum()

    x, y = points().requires_grad_(), points().requires_grad_()
    gg.compile(losses)(x, y)[1].backward()
    assert x.grad is not None and y.grad is None and not calls
