import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._optim import shares
from tests.optim.cases import APART, OTHERS, Setting, differences, linearised, network


def assert_right(residuals, parameters):
    found = gg.weight_jacobian(residuals, parameters)
    torch.testing.assert_close(found, differences(residuals, parameters), rtol=1e-6, atol=1e-8)
    assert type(found) is torch.Tensor
    return found


@pytest.mark.parametrize("name", [*APART, *OTHERS])
def test_agrees_with_finite_differences(name):
    setting = Setting()
    residuals = getattr(setting, name)
    assert assert_right(residuals, setting.parameters).any()
    assert all(p.grad is None for p in setting.parameters)
    if name in APART:
        linear = linearised(residuals, setting.parameters)
        assert (len(linear.groups), linear.slow_rows <= 4) == (APART[name], True)


@pytest.mark.parametrize("name", ["equation", "periodic", "quadrature"])
def test_blocks_of_a_few_rows_add_up(name, monkeypatch):
    monkeypatch.setattr(shares, "block_rows", lambda columns: 4)
    setting = Setting()
    setting.points = torch.rand(13, 2, dtype=torch.float64)  # A graph that no other test has kept.
    residuals = getattr(setting, name)
    assert_right(residuals, setting.parameters)


def test_python_state_and_points_may_change_between_calls():
    model = network(1, 3, 1)
    state = {"x": torch.rand(6, 1).double(), "power": 2, "rows": torch.arange(5)}

    def residuals():
        return model(state["x"])[state["rows"]] ** state["power"]

    parameters = list(model.parameters())
    for change in ({}, {"x": torch.rand(6, 1).double()}, {"power": 3}, {"rows": 5 - state["rows"]}):
        state.update(change)
        assert_right(residuals, parameters)
    state["x"].numpy()[:] += 1
    assert_right(residuals, parameters)


def test_data_that_is_overwritten_in_mid_call():
    slope, buffer = nn.Parameter(torch.ones(()).double()), torch.zeros(5).double()

    def residuals():
        first = slope + buffer.fill_(1)
        return first * (slope + buffer.fill_(2))

    assert gg.weight_jacobian(residuals, [slope]).flatten().tolist() == [5.0] * 5


def test_the_function_runs_once_with_real_values_and_its_own_draws():
    weight, seen = nn.Parameter(torch.ones(8)), []

    def residuals():
        seen.append(nn.functional.dropout(weight))
        return seen[-1]

    jacobian = gg.weight_jacobian(residuals, weight)
    after = torch.rand(1)
    torch.manual_seed(0)
    assert torch.equal(jacobian, nn.functional.dropout(weight).detach().diag())
    assert torch.equal(after, torch.rand(1))
    assert [tensor.tolist() for tensor in seen] == [jacobian.diag().tolist()]


def test_frozen_unused_and_repeated_parameters_keep_their_columns():
    frozen, unused, used = (nn.Parameter(torch.full((1,), 2.0)) for _ in range(3))
    frozen.requires_grad_(False)
    x = torch.arange(6.0)
    with torch.no_grad():
        found = gg.weight_jacobian(lambda: frozen * used * x, [frozen, used, unused, used])
    assert torch.equal(found, torch.stack([0 * x, 2 * x, 0 * x, 2 * x], 1))


def test_an_extension_that_writes_behind_pytorchs_back():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x * 1
            result.numpy()[:] *= 2
            return result

        @staticmethod
        def backward(ctx, seed):
            return 2 * seed

    weight, x = nn.Parameter(torch.tensor(3.0)), torch.arange(6.0)
    found = gg.weight_jacobian(lambda: Doubled.apply(weight * x).square(), [weight])
    torch.testing.assert_close(found[:, 0], 24 * x * x)


def test_bad_arguments():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"test_jacobian.py:\d+: residuals must be a function"):
        gg.weight_jacobian(model(torch.ones(1)), model.parameters())
    with pytest.raises(TypeError, match=r"model.parameters\(\)"):
        gg.weight_jacobian(lambda: model.bias, model)
    with pytest.raises(ValueError, match="empty"):
        gg.weight_jacobian(lambda: model.bias, [])
    for returned in (None, 1.0, model.bias.long()):
        with pytest.raises(TypeError, match="Return the tensors"):
            gg.weight_jacobian(lambda returned=returned: returned, model.parameters())
