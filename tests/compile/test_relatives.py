"""Hooks on results, and derivatives by them, where one result is computed from another."""

import pytest
import torch

import gradgrad as gg
from tests.compile.helpers import network, points, slope


def flipped(gradient):
    return None if gradient is None else -gradient


def hook_that_outlives_its_tensor(results):
    results.pop().register_hook(flipped)
    results[0].backward()


def prehook(results):
    results[1].grad_fn.register_prehook(lambda gradients: tuple(map(flipped, gradients)))
    results[0].backward()


def retained(results):
    results[1].retain_grad()
    results[0].backward()
    return results[1].grad


def to_third_order(results):
    (first,) = torch.autograd.grad(results[0], results[1], create_graph=True)
    (second,) = torch.autograd.grad(first.sin().sum(), results[1], create_graph=True)
    second.square().sum().backward()
    return first, second


def both_at_once(results):
    (results[0] + results[1].sum()).backward()


@pytest.mark.parametrize(
    "use", [hook_that_outlives_its_tensor, prehook, retained, to_third_order, both_at_once]
)
@pytest.mark.parametrize("as_a_view", [False, True])
@pytest.mark.parametrize("prepare", [gg.compile, gg.compiling()], ids=["function", "block"])
def test_the_gradient_at_an_activation_under_a_penalty(prepare, as_a_view, use):
    model = network()

    def both(x):
        whole = model[:2](x)
        hidden = whole[:, :3] if as_a_view else whole
        y = model[2](whole) + hidden.square().sum(1, keepdim=True)
        return [y.square().mean() + slope(y, x).square().mean(), hidden]

    def outcome(fn, x):
        model.zero_grad()
        return use(fn(x.clone().requires_grad_())), [p.grad for p in model.parameters()]

    fast = prepare(both)
    for x in (points(), points(), points()):
        torch.testing.assert_close(outcome(fast, x), outcome(both, x))


def test_a_derivative_of_a_tanh_leads_back_through_its_result():
    compiled, x = gg.compile(lambda x: (2 * x).tanh()), points().requires_grad_()
    for _ in range(3):
        y = compiled(x)
        (by_result,) = torch.autograd.grad(slope(y, x).sum(), y)
        torch.testing.assert_close(by_result, -4 * y)


def test_related_results_that_nobody_watches_need_no_replay(monkeypatch):
    model = network()
    compiled = gg.compile(lambda x: ((hidden := model[:2](x)), model[2](hidden).sum()))
    compiled(points())[1].backward()
    monkeypatch.setattr("gradgrad._compile.relatives.replayed_on_stand_ins", None)
    model.zero_grad()
    compiled(points())[1].backward()
    assert model[2].bias.grad.item() == 6


def test_a_late_hook_on_an_input_misses_the_earlier_derivative():
    with gg.compiling():
        for _ in range(4):
            x = torch.full((), 3.0, requires_grad=True)
            loss = slope(x**3, x)
            x.register_hook(lambda g: 10 * g)
            loss.backward()
            assert (loss.item(), x.grad.item()) == (27, 180)
