"""Each way to spell a sum of squares. The oracle is the loss itself, at several weights."""

import pytest
import torch
from torch import nn
from torch.nn.functional import huber_loss, l1_loss, mse_loss

import gradgrad as gg
from gradgrad._optim.residuals import Residuals, mean_squares
from gradgrad._optim.weights import Weights
from tests.optim.cases import network

X = torch.linspace(-1, 1, 14, dtype=torch.float64).view(7, 2)
W = torch.linspace(0, 3, 7, dtype=torch.float64)


def accumulated(r):
    total = torch.zeros((), dtype=r.dtype)
    for column in r.unbind(1):
        total += column.pow(2).mean()
    return total


def filled(r):
    terms = torch.zeros(2, dtype=r.dtype)
    terms[0], terms[1] = r[:3].square().mean(), 4 * r[3:].square().mean()
    return terms.sum()


def wave(r):
    return torch.complex(r[:, 0], r[:, 1]) * (1 + 2j) - 1j


SQUARES = {
    "mean": lambda r: r.square().mean(),
    "sum": lambda r: (r**2).sum() / 2,
    "mse_loss": lambda r: mse_loss(r, X),
    "mse_loss of a target": lambda r: mse_loss(X, r, reduction="sum"),
    "mse_loss unreduced": lambda r: (mse_loss(r, X, reduction="none").sum(1) * W).mean(),
    "product": lambda r: (r * r).mean(),
    "weighted product": lambda r: (W * r[:, 0] * r[:, 0]).sum(),
    "repeated difference": lambda r: ((r - X) * (r - X)).mean(),
    "dot": lambda r: r[:, 0] @ r[:, 0],
    "matrix product": lambda r: (r[:, :1].T @ r[:, :1]).squeeze(),
    "norm": lambda r: r.norm() ** 2,
    "norms of rows": lambda r: (W * torch.linalg.norm(r, dim=1).square()).mean(),
    "scaled norm": lambda r: (r.norm() / 3).square(),
    "root": lambda r: r.square().mean().sqrt() ** 2,
    "abs": lambda r: r.abs().pow(2).mean(),
    "stacked": lambda r: (torch.stack([r[:3].square().mean(), r.square().sum()]) * W[1:3]).sum(),
    "weights by dot": lambda r: W.dot(r.square().sum(1)),
    "accumulated": accumulated,
    "filled": filled,
    "masked": lambda r: r.square()[X[:, 0] > 0].mean() + r.square().where(X < 0, 0).sum(),
    "hinge": lambda r: (r + 0.3 * X).relu().square().mean(),
    "fourth power": lambda r: r.square().square().mean(),
    "constant term": lambda r: r.square().mean() + 3,
    "complex abs": lambda r: wave(r).abs().square().mean(),
    "complex conjugate": lambda r: (wave(r) * wave(r).conj()).real.mean(),
    "complex parts": lambda r: (wave(r).real.square() + wave(r).imag.square()).mean(),
    "complex vdot": lambda r: torch.vdot(z := wave(r), z).real,
}
OTHERS = {
    "l1_loss": lambda r: l1_loss(r, X),
    "huber_loss": lambda r: huber_loss(r, X),
    "norm": lambda r: r.norm(),
    "log": lambda r: r.square().mean().log(),
    "energy": lambda r: (r.square() / 2 - r * X).mean(),
    "negative": lambda r: -r.square().mean(),
    "two factors": lambda r: (r[:, 0] * r[:, 1]).mean(),
    "two differences": lambda r: ((r - X) * (r + X)).mean(),
    "other constants": lambda r: ((r - X) * (r - 2 * X)).mean(),
    "ratio": lambda r: r.square().sum() / (r + 1).square().sum(),
    "maximum": lambda r: r.square().max(),
    "complex square": lambda r: wave(r).square().real.mean(),
}


def closure_of(loss):
    def closure():
        value = loss()
        value.backward()
        return value

    return closure


@pytest.mark.parametrize("name", SQUARES)
def test_the_squares_add_up_to_the_loss(name):
    model = network(2, 3, 2)
    weights = Weights(list(model.parameters()))

    def loss():
        return SQUARES[name](model(X))

    residuals = Residuals(closure_of(loss), weights, mean_squares)
    constant = 3 if name == "constant term" else 0
    for _ in range(2):
        weights.write(torch.randn(weights.count, dtype=torch.float64))
        found = residuals.evaluated().residual
        assert len(found) >= 7, "the entries are kept apart"
        assert found.dot(found).item() + constant == pytest.approx(loss().item(), rel=1e-12)


@pytest.mark.parametrize(
    "name",
    ["mse_loss", "norm", "norms of rows", "abs", "filled", "complex abs", "complex conjugate"],
)
def test_the_recording_gives_the_loss_and_its_gradient_at_other_weights(name):
    model = network(2, 3, 2)
    weights = Weights(list(model.parameters()))
    closure = closure_of(lambda: SQUARES[name](model(X)))
    compiled = Residuals(closure, weights, mean_squares).linearised()[2]
    point = torch.randn(weights.count, dtype=torch.float64)
    linear = compiled.linearised(point)
    weights.write(point)
    model.zero_grad()
    assert linear.slow_rows == 0
    torch.testing.assert_close(linear.residual.square().sum(), closure().detach())
    gradient = weights.joined([p.grad for p in model.parameters()])
    torch.testing.assert_close(2 * linear.residual @ linear.matrix(), gradient)


@pytest.mark.parametrize("name", OTHERS)
def test_another_loss_is_refused_with_the_line_of_its_term(name):
    model = network(2, 3, 2)
    before = [p.clone() for p in model.parameters()]

    def loss():
        r = model(X)
        return r.square().mean() + OTHERS[name](r)

    line = OTHERS[name].__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf"test_squares.py:{line}: .*gg.optim.Broyden"):
        gg.optim.GaussNewton(model.parameters()).step(closure_of(loss))
    assert all(map(torch.equal, model.parameters(), before))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", ["mean", "mse_loss", "norm", "stacked"])
def test_a_loss_in_place_of_residuals_is_refused(name):
    model = network(2, 3, 2)
    with pytest.raises(TypeError, match=r"a loss, not residuals. Call backward\(\)"):
        gg.optim.GaussNewton(model.parameters()).step(lambda: SQUARES[name](model(X)))


def test_any_other_single_number_draws_a_warning():
    model = nn.Linear(2, 2).double()
    with pytest.warns(UserWarning, match="looks like a loss"):
        gg.optim.GaussNewton(model.parameters(), max_iter=1).step(lambda: l1_loss(model(X), X))


def test_a_loss_that_rises_outside_its_squares_is_refused():
    x = nn.Parameter(torch.zeros((), dtype=torch.float64))
    closure = closure_of(lambda: torch.where(x < 1, (x - 3) ** 2, 100))
    with pytest.raises(ValueError, match=r"test_squares.py:\d+: the loss rose.*Broyden"):
        gg.optim.GaussNewton([x]).step(closure)
    assert (x.item(), x.grad) == (0, None)
