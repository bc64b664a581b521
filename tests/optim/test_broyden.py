import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._optim.broyden import _Dense


def test_each_update_meets_the_damped_secant_equation_and_stays_positive_definite():
    root = torch.randn(6, 6, dtype=torch.float64)
    hessian, state = root @ root.T + 0.1 * torch.eye(6), {}
    dense, gradient = _Dense(state, torch.float64), torch.randn(6, dtype=torch.float64)
    direction = -0.01 * gradient
    for length in (1.0, 0.3, 2.0, 0.7, 1.0, 0.1):
        move = length * direction
        before, gradient = gradient, gradient + hessian @ move
        direction = dense.update(direction, length, before, gradient)
        damping = 0.1 * (move @ hessian @ move) / (move @ move)
        torch.testing.assert_close(state["matrix"] @ (hessian @ move + damping * move), move)
        torch.testing.assert_close(direction, -state["matrix"] @ gradient)
        assert torch.linalg.eigvalsh(state["matrix"]).min() > 0


def test_a_matrix_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"test_broyden.py:\d+: .*gg.optim.LBFGS"):
        gg.optim.Broyden(nn.Linear(2_000, 1_000).parameters())
