import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._optim import systems
from gradgrad._optim.weights import Weights
from tests.optim.cases import Setting, differences, linearised, network


@pytest.mark.parametrize("name", ["equation", "centred"])
def test_the_whole_jacobian_gives_the_damped_solution(name):
    setting, damping = Setting(), 1e-3
    residuals, weights = getattr(setting, name), Weights(setting.parameters)
    system = systems.System(linearised(residuals, setting.parameters), weights, 0, 0)
    jacobian = differences(residuals, setting.parameters)
    damped = jacobian.T @ jacobian + damping * torch.eye(weights.count, dtype=torch.float64)
    solver, r = system.solver(damping), system.residual
    first = torch.linalg.solve(damped, -r @ jacobian)
    second = torch.linalg.solve(damped, (jacobian @ first - r / 2) @ jacobian)
    found = solver.move, solver.corrected(r / 2, solver.move)
    torch.testing.assert_close(found, (first, second), rtol=1e-5, atol=1e-6)


def test_a_sketch_ends_at_the_true_minimum_of_noisy_data(monkeypatch):
    """A sketch of the residuals too would end at its own minimum, some 0.1 away."""
    monkeypatch.setattr(systems, "_height", lambda *_: 60)
    x, y = torch.randn(2_000, 10, dtype=torch.float64), torch.randn(2_000, 1, dtype=torch.float64)
    model = nn.Linear(10, 1, bias=False).double()
    gg.optim.GaussNewton(model.parameters(), max_iter=30).step(lambda: model(x) - y)
    expected = torch.linalg.lstsq(x, y).solution.T
    torch.testing.assert_close(model.weight.detach(), expected, rtol=0, atol=1e-6)


def test_the_height_follows_the_rank_and_not_the_weights():
    for count in (10_000, 100_000):
        weights = Weights([torch.empty(count, dtype=torch.float64)])
        assert systems._height(50_000, 0, weights, 200) == 600
    assert systems._height(900, 0, Weights([torch.empty(500)]), 200) == 900


def test_little_memory_shrinks_the_sketch_and_then_refuses(monkeypatch):
    model, x = network(1, 60, 60, 1), torch.rand(5_000, 1, dtype=torch.float64)
    weights = Weights(list(model.parameters()))
    monkeypatch.setattr(systems, "capacity", lambda device: 100 << 20)
    assert 256 < systems._height(5_000, 0, weights, 1_000) < 800
    monkeypatch.setattr(systems, "capacity", lambda device: 10 << 20)
    with pytest.raises(ValueError, match=r"test_systems.py:\d+: .*gg.optim.LBFGS"):
        gg.optim.GaussNewton(model.parameters()).step(lambda: model(x))
