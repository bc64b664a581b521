import math

import pytest
import torch

import gradgrad as gg
from gradgrad._optim import systems
from tests.optim.cases import Setting, d, differences, network
from tests.optim.fits import scalar


def test_weighs_each_residual_by_its_number_of_entries():
    x = scalar(0.0)
    many, few = torch.zeros(9, 2, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    loss = gg.optim.GaussNewton([x]).step(lambda: {"many": x - many, "few": [x - few]})
    assert (x.item(), loss.item()) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize("sketched", [False, True])
def test_finds_a_solution_and_a_coefficient_from_redrawn_points(sketched, monkeypatch):
    if sketched:
        monkeypatch.setattr(systems, "_height", lambda *_: 40)
    model, stiffness = network(1, 12, 1), scalar(1.0)
    sensors = torch.linspace(0, 1, 6, dtype=torch.float64)[:, None]
    optimizer = gg.optim.GaussNewton([*model.parameters(), stiffness])

    def residuals():
        x = points.clone().requires_grad_()
        u = model(x)
        return d(d(u, x), x) + stiffness * u, model(sensors) - torch.sin(2 * sensors)

    for _ in range(5):
        points = torch.rand(60, 1, dtype=torch.float64)
        optimizer.step(residuals)
    assert stiffness.item() == pytest.approx(4, abs=1e-6)
    assert (model(points) - torch.sin(2 * points)).abs().max() < 1e-7


def test_python_that_branches_on_a_value_is_followed():
    x = scalar(5.0)
    gg.optim.GaussNewton([x], max_iter=30).step(lambda: x - 1 if x > 2 else 3 * x - 5)
    assert x.item() == pytest.approx(5 / 3)


def test_a_function_that_reads_no_value_runs_twice_in_a_step():
    setting, calls = Setting(), []

    def residuals():
        calls.append(None)
        return setting.equation() - 1

    optimizer = gg.optim.GaussNewton(setting.parameters, max_iter=2)
    optimizer.step(residuals)
    calls.clear()
    optimizer.step(residuals)
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["logged", "batch_norm", "through_numpy", "masked_by_its_values"])
def test_the_slow_paths_train_too(name):
    setting = Setting()

    def residuals():
        return getattr(setting, name)() - 0.5

    before = residuals().square().mean().item()
    loss = gg.optim.GaussNewton(setting.parameters, max_iter=4).step(residuals).item()
    assert loss < 0.5 * before or (name == "batch_norm" and loss < before)
    assert math.isclose(loss, residuals().square().mean().item(), rel_tol=1e-6)


@pytest.mark.parametrize("block", ["higher_order", "compiling"])
def test_inside_a_block(block):
    setting = Setting()
    expected = differences(setting.equation, setting.parameters)
    with getattr(gg, block)():
        jacobian = gg.weight_jacobian(setting.equation, setting.parameters)
        loss = gg.optim.GaussNewton(setting.parameters).step(lambda: setting.equation() - 1)
    torch.testing.assert_close(jacobian, expected, rtol=1e-6, atol=1e-8)
    assert loss < 1e-6
