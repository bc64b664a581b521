"""The five problems that the library exists for."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from examples import (
    adversarial_embedding,
    fit_slope,
    lyapunov,
    sum_of_slopes,
    weight_gradient_penalty,
)
from tests.oracles import (
    assert_gradient_is_slope,
    assert_trains_as,
    eager_and_compiled,
    input_gradient,
    weight_gradients,
)

pytestmark = pytest.mark.filterwarnings("error:.*eager")


@eager_and_compiled
def test_fit_slope(prepare):
    layer, x, target = nn.Linear(3, 1), torch.randn(5, 3), torch.randn(3)
    prepare(partial(fit_slope.slope_error, layer))(x, target).backward()
    assert_close(layer.weight.grad, 2 * (layer.weight - target) / 3)


@eager_and_compiled
@pytest.mark.parametrize("mode", [lyapunov.by_reverse_mode, lyapunov.by_forward_mode])
def test_lyapunov(prepare, mode, monkeypatch):
    v, x = lyapunov.network().double(), torch.tensor([0.9, 0.9], dtype=torch.float64)
    loss = prepare(partial(mode, v))
    for a in (-1, 3):
        monkeypatch.setitem(lyapunov.COEFFICIENTS, "a", a)
        flow = -(4 * a * 1.62 + 4) * x
        assert_trains_as(loss(x), input_gradient(v, x) @ flow, v.parameters())


@eager_and_compiled
@pytest.mark.parametrize("batch_size", [6, 4, 1])
def test_sum_of_slopes(prepare, batch_size):
    x = torch.linspace(-1, 1, 6, dtype=torch.float64)[:, None]

    def train(make_loss):
        torch.manual_seed(0)
        model = sum_of_slopes.network().double()
        loss, optimizer = make_loss(model), torch.optim.SGD(model.parameters(), lr=0.05)
        for rows in x.split(batch_size) * 10:
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
        return model.state_dict()

    got = train(lambda model: prepare(partial(sum_of_slopes.total_slope, model)))
    assert_close(got, train(lambda model: lambda x: input_gradient(model, x).sum()))
    assert x.grad is None and not x.requires_grad


@eager_and_compiled
def test_adversarial_embedding(prepare):
    model, batch = adversarial_embedding.Classifier().double(), adversarial_embedding.sentences(6)
    weight = model.embed.weight

    def at(matrix):
        return F.cross_entropy(functional_call(model, {"embed.weight": matrix}, batch[0]), batch[1])

    gradient = input_gradient(at, weight).detach()
    expected = at(weight) + at(weight + adversarial_embedding.EPSILON * gradient / gradient.norm())
    loss = prepare(lambda *batch: sum(adversarial_embedding.clean_and_perturbed(model, *batch)))
    assert_trains_as(loss(*batch), expected, model.parameters())


@eager_and_compiled
def test_weight_gradient_penalty(prepare):
    cell = nn.GRUCell(3, 4).double()
    x, target = torch.randn(2, 5, 3, dtype=torch.float64), torch.rand(5, 4, dtype=torch.float64)
    penalty = prepare(lambda x: weight_gradient_penalty.error_and_penalty(cell, x, target)[1])
    gradients = weight_gradients(weight_gradient_penalty.error(cell, x, target), cell.parameters())
    assert_close(penalty(x), sum(gradient.square().sum() for gradient in gradients))
    assert_gradient_is_slope(lambda: penalty(x), cell.parameters())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
class TestAsScripts:
    def test_fit_slope(self, compiled):
        assert fit_slope.main(80, compiled) < 1e-5

    def test_lyapunov(self, compiled):
        (before, after), forward = lyapunov.main(30, compiled)
        assert after < before - 0.05
        assert forward == pytest.approx((before, after), abs=1e-5)

    def test_sum_of_slopes(self, compiled):
        results = sum_of_slopes.main(3, compiled)
        assert all(after < before - 0.05 for before, after in results.values())
        assert results[1] == pytest.approx(results[64], abs=0.05)

    def test_adversarial_embedding(self, compiled):
        before, after = adversarial_embedding.main(60, compiled)
        assert after.clean < after.perturbed < before.clean / 2

    def test_weight_gradient_penalty(self, compiled):
        results = weight_gradient_penalty.main(60, compiled)
        assert results[5][1] < results[0][1] / 2
