"""Whole models, with the layers and devices of PyTorch that hide their operators."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.oracles import assert_gradient_is_slope, eager_and_compiled, tanh_network
from tests.taylor.oracle import assert_near, by_differences


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def tokens(x):
    return (x[:, :, None] * torch.arange(1, 5, dtype=x.dtype)).sin()


def coupling(network, x):
    out = x.clone()
    out[:, 1:] *= network(x[:, :1]).exp()
    return out


def determinant(network, x):
    return torch.linalg.slogdet(network(x).view(-1, 2, 2) + 2 * torch.eye(2))[1]


def recomputed(network, x):
    return gg.scan(lambda h, _: (network(h), None), x, length=2, recompute=True)[0]


MODELS = {
    "transformer": lambda: Wrapped(
        nn.TransformerEncoderLayer(4, 2, 5, 0.0, "gelu", batch_first=True),
        lambda m, x: m(tokens(x)),
    ),
    "lstm": lambda: Wrapped(nn.LSTM(4, 3, batch_first=True), lambda m, x: m(tokens(x))[0][:, -1]),
    "convolutional": lambda: Wrapped(
        nn.Sequential(
            nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(inplace=True), nn.AvgPool1d(2)
        ),
        lambda m, x: m(tokens(x)),
    ),
    "in place on a view": lambda: Wrapped(
        nn.Sequential(nn.Linear(4, 2), nn.ELU(inplace=True), nn.Linear(2, 1)),
        lambda m, x: m(tokens(x)),
    ),
    "weight norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 2)), nn.Mish()),
    "coupling": lambda: Wrapped(tanh_network(1, 4, 2), coupling),
    "determinant": lambda: Wrapped(tanh_network(3, 4, 4), determinant),
    "vmap": lambda: Wrapped(tanh_network(3, 4, 2), lambda m, x: torch.vmap(m)(x)),
    "jacrev": lambda: Wrapped(
        tanh_network(3, 4, 2), lambda m, x: torch.vmap(torch.func.jacrev(m))(x)
    ),
    "scan": lambda: Wrapped(tanh_network(3, 4, 3), recomputed),
    "checkpoint": lambda: Wrapped(
        nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh()),
        lambda m, x: checkpoint(m, x, use_reentrant=False),
    ),
}


def assert_laplacian_is_right(model, prepare):
    x = torch.randn(2, 3, dtype=torch.float64)
    operator = prepare(gg.laplacian(model, full=True))
    _, slopes, laplacian = gg.laplacian(model, full=True)(x)
    assert_near(slopes, by_differences(model, x))
    assert_near(laplacian, by_differences(gg.jacobian(model), x).diagonal(0, -2, -1).sum(-1))
    assert_near(operator(x)[2], laplacian, 1e-10)
    assert_gradient_is_slope(lambda: operator(x)[2].square().sum(), model.parameters())


@pytest.mark.parametrize("name", MODELS)
@eager_and_compiled
def test_the_laplacian_of_a_model(name, prepare):
    assert_laplacian_is_right(MODELS[name]().double(), prepare)


@pytest.mark.parametrize("name", ["vmap", "convolutional"])
def test_inside_a_backward_pass_that_wants_other_gradients(name):
    model, x, found = MODELS[name]().double(), torch.randn(2, 3, dtype=torch.float64), []
    scale = torch.ones(1, requires_grad=True)
    (doubled := 2 * scale).register_hook(lambda _: found.append(gg.laplacian(model)(x)))
    torch.autograd.grad(doubled.sum(), scale)
    assert_near(found[0], by_differences(gg.jacobian(model), x).diagonal(0, -2, -1).sum(-1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    model = tanh_network(3, 4, 4, 1)
    assert_laplacian_is_right(torch.jit.script(model), lambda f: f)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class ThroughNumpy(Once):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return torch.from_numpy(gradient.detach().numpy() * x.detach().cos().numpy())


class SavesAnIntermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "sine",
    [
        Once.apply,
        ThroughNumpy.apply,
        SavesAnIntermediate.apply,
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    ],
    ids=["once", "numpy", "intermediate", "reentrant"],
)
@pytest.mark.parametrize("order", [1, 3])
def test_a_hidden_derivative_is_right_or_refused(sine, order):
    x = torch.randn(3, dtype=torch.float64)
    try:
        got = gg.taylor(sine, x, torch.ones_like(x), order)[order]
    except gg.errors.DerivativeError:
        return
    assert_near(got, (x + order * torch.pi / 2).sin())


def test_a_checkpointed_block_runs_once():
    calls = []

    def block(x):
        calls.append(x)
        return x.sin().exp().sin()

    gg.laplacian(lambda x: checkpoint(block, x, use_reentrant=False))(torch.randn(2, 3))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("f", "curvature"),
    [
        (lambda t: (-t.exp()).exp(), lambda t: (2 * t - t.exp()).exp() - (t - t.exp()).exp()),
        (lambda t: 1 / (1 + t.exp()), lambda t: (t / 2).tanh() / (t / 2).cosh() ** 2 / 4),
        (lambda t: (1 + t.exp()).log(), lambda t: 1 / (t / 2).cosh() ** 2 / 4),
    ],
    ids=["gompertz", "sigmoid", "softplus"],
)
def test_a_saturated_function_has_a_finite_curvature_in_float32(f, curvature):
    t = torch.linspace(-80, 80, 81)
    got = gg.taylor(f, t, torch.ones_like(t), 2)[2]
    torch.testing.assert_close(got, curvature(t.double()).float())
