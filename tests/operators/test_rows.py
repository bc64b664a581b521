import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgrad as gg
from gradgrad._operators import rows
from gradgrad.errors import RowsCoupledError
from tests.oracles import eager_and_compiled
from tests.taylor.oracle import assert_near, by_differences

# The number of rows equals the width throughout, so that shapes alone tell nothing apart.
N = 4
W = torch.linspace(-1, 1, N * N, dtype=torch.float64).view(N, N).cos()


def routed(x):
    first = x[:, 0] > 0
    out = torch.zeros_like(x)
    out[first] = x[first].sin()
    out[~first] = x[~first].exp()
    return out


def filled(x):
    out = torch.zeros_like(x)
    out[:, 1] = x[:, 0].sin()
    return out


CLEARED_BY_SHAPES = {
    "transposed product": lambda x: (W @ x.T).tanh().T,
    "folded": lambda x: (x.reshape(-1, 2) @ W[:2]).tanh().reshape(x.shape[0], -1),
    "channels first": lambda x: torch.stack([x, x.sin()]).flatten(0, 1).exp().view(2, -1, N).sum(0),
    "per-row argument": lambda x: torch.einsum("ni,nij->nj", x, W.expand(N, N, N)).tanh() * W,
    "columns": lambda x: torch.cat([x[:, :1] * x[:, [2, 1]], x.flip(1).softmax(-1)], 1),
    "norms": lambda x: F.layer_norm(x, (N,)) + F.batch_norm(x, W[0], W[1]) + x.norm(dim=1)[:, None],
    "convolution": lambda x: F.avg_pool1d(F.conv1d(x[:, None], W[:, None], padding=2), 2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None, :, None] * W] * 3),
    "centres": lambda x: (x[:, None] - W).square().sum(-1),
    "unused statistic": lambda x: (x.mean(0), x.sin())[1],
    "gradient": gg.grad(lambda x: (x @ W).tanh().square().sum()),
    "laplacian": gg.laplacian(lambda x: (x @ W).tanh().sigmoid()),
}

CLEARED_BY_GRADIENTS = {
    "routed": routed,
    "filled": filled,
    "chunks": lambda x: torch.cat([part.sin() for part in x.split(3)]),
    "there and back": lambda x: x.flip(0).sin().flip(0),
    "diagonal": lambda x: (x @ x.T).diagonal(),
}

MIXING = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "largest": lambda x: x / x.max(),
    "transpose": lambda x: x.T,
    "left product": lambda x: W @ x,
    "gram": lambda x: x @ x.T,
    "broadcast": lambda x: x[:, :1] + x[:, 0],
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(2, 0),
    "cumsum": lambda x: x.cumsum(0),
    "last row": lambda x: x - x[-1],
    "pairs": lambda x: x.view(-1, 2, N).flip(1).flatten(0, 1),
    "reshape": lambda x: x.T.reshape(-1, N),
    "faint": lambda x: x + 1e-30 * x.sum(0),
    "sums to one": lambda x: (x - x.mean(0)).softmax(1),
    "unknown operator": lambda x: torch.fft.fft(x, dim=0).real,
    "attention over rows": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
}


@pytest.fixture
def x():
    return torch.randn(N, N, dtype=torch.float64)


@pytest.mark.parametrize("f", CLEARED_BY_SHAPES.values(), ids=CLEARED_BY_SHAPES)
def test_ordinary_models_cost_no_backward_pass(f, x, monkeypatch):
    monkeypatch.setattr(rows, "_mixes", lambda *args: pytest.fail("probed"))
    assert_near(gg.jacobian(f)(x), by_differences(f, x))


@pytest.mark.parametrize("f", CLEARED_BY_GRADIENTS.values(), ids=CLEARED_BY_GRADIENTS)
def test_no_false_alarm(f, x):
    assert_near(gg.jacobian(f)(x), by_differences(f, x))


def test_a_compiled_function_checks_its_data_on_every_call(x):
    slopes = gg.compile(gg.jacobian(lambda x, order: filled(x[order])), strict=True, max_traces=1)
    assert_near(slopes(x, torch.arange(N)), by_differences(filled, x))
    with pytest.raises(RowsCoupledError, match=r"test_rows.py:\d+: the operator Index"):
        slopes(x, torch.arange(N).flip(0))


@pytest.mark.parametrize("f", MIXING.values(), ids=MIXING)
def test_mixing_is_refused_with_its_line(f, x):
    where = rf"test_rows.py:({f.__code__.co_firstlineno}: the operator|\d+: the function)"
    with pytest.raises(RowsCoupledError, match=where):
        gg.laplacian(f)(x)
    y = f(x.requires_grad_())
    assert rows.mixing_nodes(y, x)


def test_a_stopped_statistic_is_a_constant(x):
    slopes = gg.jacobian(lambda x: x - gg.stop_gradient(x.mean(0)))(x)
    assert torch.equal(slopes, torch.eye(N, dtype=x.dtype).expand(N, N, N))


def test_the_line_is_found_without_grad_mode_too(x):
    with torch.inference_mode(), pytest.raises(RowsCoupledError, match="operator Cumsum"):
        gg.jacobian(MIXING["cumsum"])(x)


@eager_and_compiled
@pytest.mark.parametrize(
    "operator", [gg.jacobian, gg.grad, lambda f: gg.partials(f, "x t -> u", "u_xx")]
)
def test_batch_norm_is_named(operator, prepare):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.BatchNorm1d(3)), nn.Linear(3, 1))
    x, derivative = torch.randn(5, 2), prepare(operator(model))
    with pytest.raises(RowsCoupledError, match=r"batch norm in training mode \(layer '1.0', Batch"):
        derivative(x)
    assert model[1][0].num_batches_tracked <= 1
    model.eval()
    assert derivative(x)[0].isfinite().all()


def test_mixing_is_refused_under_vmap():
    with pytest.raises(RowsCoupledError, match="Mean"):
        torch.vmap(gg.jacobian(MIXING["mean"]))(torch.randn(2, N, N))


def test_points_on_a_second_axis_may_not_mix_either():
    with pytest.raises(RowsCoupledError, match="Cumsum"):
        gg.partials(lambda x: x.cumsum(1), "x t -> u", "u_x")(torch.randn(3, 3, 2))
