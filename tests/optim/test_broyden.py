import pytest
import torch
from torch import nn

import gradgrad as gg
from benchmarks.optimizers.problems import burgers
from gradgrad._optim.broyden import _Dense
from tests.optim.cases import vector


def test_each_update_meets_the_damped_secant_equation_and_stays_positive_definite():
    root = torch.randn(6, 6, dtype=torch.float64)
    hessian, state = root @ root.T + 0.1 * torch.eye(6), {}
    dense, gradient = _Dense(state, torch.float64), torch.randn(6, dtype=torch.float64)
    direction = -0.01 * gradient
    for length in (1.0, 0.3, 2.0, 0.7, 1.0, 0.1):
        move = length * direction
        before, gradient = gradient, gradient + hessian @ move
        direction = dense.update(direction, length, before, gradient)
        damping = 0.3 * (move @ hessian @ move) / (move @ move)
        torch.testing.assert_close(state["matrix"] @ (hessian @ move + damping * move), move)
        torch.testing.assert_close(direction, -state["matrix"] @ gradient)
        assert torch.linalg.eigvalsh(state["matrix"]).min() > 0


def test_a_settled_fit_is_not_damped():
    state = {"matrix": torch.eye(2, dtype=torch.float64), "largest_gain": 1e12}
    move, change = torch.tensor([[1.0, 0.0], [2.0, 1.0]], dtype=torch.float64)
    _Dense(state, torch.float64).update(move, 1.0, -move, change - move)
    torch.testing.assert_close(state["matrix"] @ change, move)


@pytest.mark.sweep
def test_fixed_points_do_not_lead_to_a_wrong_shock():
    """Without damping, the weights pass a norm of 40 by now, and the loss is over 1e-4."""
    problem = burgers()
    optimizer, loss = gg.optim.Broyden(problem.model.parameters()), gg.compile(problem.loss)
    for _ in range(75):
        optimizer.step(lambda: (value := loss(), value.backward())[0])
    assert problem.error() < 3e-3
    assert vector(problem.model.parameters()).norm() < 33


def test_a_matrix_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"test_broyden.py:\d+: .*gg.optim.LBFGS"):
        gg.optim.Broyden(nn.Linear(2_000, 1_000).parameters())
