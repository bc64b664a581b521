import pytest
import torch

import gradgrad as gg
from gradgrad._optim import systems
from gradgrad._optim.residuals import Residuals
from gradgrad._optim.systems import InRows, InWeights, MatrixFree, system_for
from gradgrad._optim.weights import Weights
from tests.optim.cases import NumpySine, Setting, differences, network


def linearised(residuals, parameters):
    weights = Weights(list(parameters))
    return Residuals(residuals, weights).linearised(), weights


@pytest.mark.parametrize("name", ["equation", "centred", "masked_by_its_values"])
@pytest.mark.parametrize("space", ["rows", "weights", "weights in blocks", "krylov"])
def test_each_space_gives_the_damped_solution(name, space, monkeypatch):
    monkeypatch.setattr(systems, "_PANEL", 8)
    monkeypatch.setattr(systems, "_MISFIT", 1e-12)
    if space == "weights in blocks":
        monkeypatch.setattr(systems, "_KEPT_NUMBERS", 0)
    setting, damping = Setting(), 1e-3
    residuals = getattr(setting, name)
    linear, weights = linearised(residuals, setting.parameters)
    if space == "krylov":
        system = MatrixFree(linear, weights, weights.count, damping)
    else:
        system = (InRows if space == "rows" else InWeights)(linear, weights)
    factor = len(system.residual) ** -0.5
    jacobian = factor * differences(residuals, setting.parameters)
    damped = jacobian.T @ jacobian + damping * torch.eye(weights.count, dtype=torch.float64)
    solve, move = system.solver(damping), torch.zeros(weights.count, dtype=torch.float64)
    for r in (system.residual, 0.5 * factor * residuals().detach()):
        expected = torch.linalg.solve(damped, jacobian.T @ (jacobian @ move - r))
        move = solve(r, move)
        torch.testing.assert_close(move, expected, rtol=1e-5, atol=1e-6)


def test_the_smaller_space_is_chosen(monkeypatch):
    model = network(1, 4, 1)

    def chosen(rows):
        x = torch.rand(rows, 1, dtype=torch.float64)
        return type(system_for(*linearised(lambda: model(x), model.parameters()), 0.0))

    assert (chosen(6), chosen(30)) == (InRows, InWeights)
    monkeypatch.setattr(systems, "_LARGEST_DENSE", 10)
    assert (chosen(6), chosen(30)) == (InRows, MatrixFree)


def test_a_backward_pass_that_cannot_be_transposed_is_refused(monkeypatch):
    monkeypatch.setattr(systems, "_LARGEST_DENSE", 1)
    model, x = network(1, 4, 1), torch.rand(9, 1, dtype=torch.float64)
    with pytest.raises(gg.errors.NotDifferentiableError, match=r"gg\.register"):
        gg.optim.GaussNewton(model.parameters()).step(lambda: NumpySine.apply(model(x)))
