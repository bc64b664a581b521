"""PyTorch's known faults, one case for each, in losses written without gradgrad.

`check` finds each one that spoils a loss or its gradient. tests/twins holds the right values of
those that `higher_order()` mends.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import gradgrad as gg
from gradgrad._diagnose.differences import differentiate
from tests.diagnose.cases import (
    SineOnce,
    SwishSavingSigmoid,
    d,
    mlp,
    only_finding,
    points,
    slope_loss,
)

pytestmark = pytest.mark.usefixtures("check_both_ways")


def loss_in(modes, f, *shapes, dtype=torch.float64):
    """A loss whose training needs the derivative `modes` of `f`, along a line through its inputs.

    Modes read outermost first, so the first is the R of training itself.
    """
    starts = [s if torch.is_tensor(s) else torch.randn(s, dtype=dtype) for s in shapes]
    weights = [start.to(dtype, copy=True).requires_grad_() for start in starts]
    slopes = [torch.randn_like(w) for w in weights]

    def along(s):
        y = f(*(w + s * v for w, v in zip(weights, slopes, strict=True)))
        return (y + torch.arange(y.numel()).view(y.shape)).sin().sum()

    return lambda: differentiate(along, modes[1:])(torch.zeros((), dtype=dtype))


class SineWithJvp(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin())

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()

    jvp = backward


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


ROWS = torch.tensor([0, 1, 1])
WITH_ZEROS = torch.tensor([0.0, 2.0, 0.0, 3.0])

SILENTLY_WRONG = {
    "layer_norm RRR": ("RRR", layer_norm, (3, 4)),
    "layer_norm RF": ("RF", layer_norm, (3, 4)),
    "layer_norm FF": ("RFF", layer_norm, (3, 4)),
    "instance_norm RRR": ("RRR", F.instance_norm, (2, 2, 4)),
    "batch_norm RRR": ("RRR", batch_norm, (5, 2)),
    "batch_norm RF": ("RF", batch_norm, (5, 2)),
    "weight_norm RR": ("RR", lambda v, g: torch._weight_norm(v, g, 0), (3, 4), (3, 1)),
    "det RF": ("RF", torch.linalg.det, (3, 3)),
    "slogdet RF": ("RF", lambda a: torch.linalg.slogdet(a)[1], (3, 3)),
    "slogdet FF": ("RFF", lambda a: torch.linalg.slogdet(a)[1], (3, 3)),
    "logdet RF": ("RF", lambda a: torch.logdet(a @ a.T), (3, 3)),
    "solve RF": ("RF", torch.linalg.solve, (3, 3), (3,)),
    "singular det R": ("R", torch.linalg.det, torch.tensor([[1.0, 2.0], [2.0, 4.0]])),
    "cholesky_inverse F": ("RF", lambda a: torch.cholesky_inverse(a + 3 * torch.eye(3)), (3, 3)),
    "householder_product F": ("RF", torch.linalg.householder_product, (3, 2), (2,)),
    "as_strided_scatter": ("RF", lambda x, y: x.as_strided_scatter(y, (2,), (2,), 1), (5,), (2,)),
    "saved intermediate RR": ("RR", SwishSavingSigmoid.apply, (3,)),
}
# The derivative's value is wrong here, and the gradient is true to that wrong value.
WRONG_VALUE = {
    "triangular_solve F": (
        "RF",
        lambda b, a: torch.triangular_solve(b, a, transpose=True)[0],
        (3, 1),
        (3, 3),
    ),
    "scatter_reduce F": ("RF", lambda x, y: x.scatter_reduce(0, ROWS, y, "prod"), (2,), (3,)),
    "custom Function FF": ("RFF", SineWithJvp.apply, (3,)),
}
LABELS = torch.tensor([1, 2])
MISSING = {
    "once_differentiable RR": ("RR", SineOnce.apply, (3,)),
    "attention RR": ("RR", lambda x: F.scaled_dot_product_attention(x, x, x), (1, 2, 3, 4)),
    "attention F": ("RF", lambda x: F.scaled_dot_product_attention(x, x, x), (1, 2, 3, 4)),
    "ctc_loss RR": (
        "RR",
        lambda x: F.ctc_loss(x.log_softmax(2), LABELS[None], [4], [2]),
        (4, 1, 3),
    ),
    "embedding_bag RR": ("RR", lambda w: F.embedding_bag(ROWS[None], w), (2, 3)),
    "cdist RR": ("RR", torch.cdist, (3, 2), (4, 2)),
    "pdist RR": ("RR", F.pdist, (3, 2)),
    "multi_margin_loss RR": ("RR", lambda x: F.multi_margin_loss(x, LABELS), (2, 3)),
    "segment_reduce RR": ("RR", lambda x: torch.segment_reduce(x, "sum", lengths=LABELS), (3,)),
    "hardsigmoid RR": ("RR", F.hardsigmoid, (3,)),
    "conv_transpose RRR": (
        "RRR",
        lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1, 1, 2),
        (1, 1, 3),
        (1, 1, 3),
    ),
    "grid_sample F": (
        "RF",
        lambda x, at: F.grid_sample(x, at, align_corners=True),
        (1, 1, 2, 2),
        (1, 1, 1, 2),
    ),
    "packed sequence F": ("RF", lambda x: pack_padded_sequence(x, [2, 1]).data, (2, 2, 1)),
    "cholesky F": ("RF", lambda a: torch.cholesky(a @ a.T), (2, 2)),
    "ormqr F": ("RF", torch.ormqr, (3, 2), (2,), (3, 2)),
    "index_reduce F": ("RF", lambda x, y: x.index_reduce(0, ROWS, y, "mean"), (2,), (3,)),
    "glu FF": ("RFF", F.glu, (4,)),
    "huber_loss FR": ("RFR", F.huber_loss, (3,), (3,)),
    "soft_margin_loss FR": ("RFR", lambda x: F.soft_margin_loss(x, torch.ones_like(x)), (3,)),
}
MASK = torch.tensor([[False, False], [True, True]])


def adam_step(w):
    (gradient,) = torch.autograd.grad(w.square().sum(), w, create_graph=True)
    return w - 0.1 * gradient / (gradient.square().sqrt() + 1e-8)


# Each is finite as a whole. (order, function, where, the operator to be named)
NAN = {
    "logaddexp": (2, lambda s: torch.logaddexp(s, torch.zeros(())), -100.0, "logaddexp"),
    "mish": (2, F.mish, 100.0, "mish"),
    "logcumsumexp": (3, lambda s: (s * torch.arange(3.0)).logcumsumexp(0), 0.5, "logcumsumexp"),
    "powers": (2, lambda s: s ** torch.arange(4.0), 0.0, "pow"),
    "sinc": (2, torch.sinc, 0.0, "sinc"),
    "det": (2, lambda s: torch.det(torch.eye(2) + s * torch.ones(2, 2)), 0.0, "det"),
    "where": (1, lambda s: torch.where(s > 1, s.sqrt(), s**3), -2.0, "sqrt"),
    "softmax": (1, lambda s: (s + torch.where(MASK, -torch.inf, 0)).softmax(1)[0], 1.0, "softmax"),
    "logsumexp": (
        1,
        lambda s: (s + torch.where(MASK, -torch.inf, 0)).logsumexp(1)[0],
        1.0,
        "logsumexp",
    ),
    "norm": (2, lambda s: (s * torch.ones(3)).norm().cos(), 0.0, "norm"),
    "adam": (1, adam_step, [0.0, 1.0], "sqrt"),
}


# PyTorch 2.14 raises on the first two, and has mended or removed the others.
RAISES = ["instance_norm RRR", "batch_norm RRR"] * (torch.__version__ >= "2.14")
if torch.__version__ >= "2.14":
    del MISSING["cdist RR"], MISSING["pdist RR"], MISSING["cholesky F"]


@pytest.mark.parametrize("name", SILENTLY_WRONG)
def test_silently_wrong(name):
    kind = "not_differentiable" if name in RAISES else "wrong_derivative"
    finding = only_finding(gg.check(loss_in(*SILENTLY_WRONG[name])), kind)
    assert name.split()[0] in finding.message or name.startswith(("singular", "saved"))


@pytest.mark.parametrize("name", WRONG_VALUE)
def test_wrong_value(name):
    finding = only_finding(gg.check(loss_in(*WRONG_VALUE[name])), "wrong_derivative")
    assert name.split()[0] in finding.message


@pytest.mark.parametrize("name", MISSING)
def test_missing(name):
    finding = only_finding(gg.check(loss_in(*MISSING[name])), "not_differentiable")
    assert name.split()[0].removesuffix("ed") in finding.message


def test_missing_in_stock_layers(request):
    if "script" in request.node.name:
        reason = "a script runs without oneDNN's LSTM, which has no float64 form"
        request.applymarker(pytest.mark.xfail(reason=reason))
    lstm = nn.LSTM(2, 2)
    only_finding(
        gg.check(loss_in("RF", lambda x: lstm(x)[0], (3, 1, 2), dtype=torch.float32)),
        "not_differentiable",
    )
    only_finding(
        gg.check(lambda: torch.vmap(lstm)(torch.ones(2, 3, 2))[0].sum()), "not_differentiable"
    )
    only_finding(
        gg.check(loss_in("RFR", lambda w: F.embedding(ROWS, w, sparse=True), (3, 2))),
        "not_differentiable",
    )


@pytest.mark.parametrize("name", NAN)
def test_nan_where_the_answer_is_finite(name):
    order, f, at, operator = NAN[name]
    s = torch.tensor(at, requires_grad=True)

    def loss():
        y = f(s).sum()
        for _ in range(order - 1):
            y = d(y, s)
        return y

    assert f"`{operator}`" in only_finding(gg.check(loss), "non_finite").message


@pytest.mark.parametrize(("modes", "f"), [("RF", lambda x: x.cumprod(0)), ("RFF", torch.prod)])
def test_products_with_zeros(modes, f):
    assert "prod`" in only_finding(gg.check(loss_in(modes, f, WITH_ZEROS)), "non_finite").message


class TestTrapsInUse:
    """Those that are not here are in test_check_findings.py and in tests/core."""

    def test_forgotten_create_graph(self):
        k, x = torch.tensor(1.5, requires_grad=True), torch.tensor(2.0, requires_grad=True)

        def forgetful():
            return k * x**2 + torch.autograd.grad(k * x**2, x)[0] ** 2

        only_finding(gg.check(forgetful), "inert_term", "autograd.grad")
        mended = k * x**2 + gg.grad(lambda x: k * x**2)(x) ** 2
        assert torch.autograd.grad(mended, k)[0] == 52

    def test_several_outputs_and_a_vector_of_ones(self):
        model, x = mlp(outputs=2), points()
        # That is a sound vector-Jacobian product, so only `gg.grad` can tell that it is not meant.
        assert gg.check(slope_loss(model), x).ok
        with pytest.raises((ValueError, gg.errors.DerivativeError), match="jacobian"):
            gg.grad(model)(x)

    def test_derivative_that_is_constant_or_zero(self):
        x = points()
        only_finding(gg.check(lambda: d(d(3 * x, x), x).sum()), "not_differentiable")
        second = gg.grad(lambda x: gg.grad(lambda x: 3 * x.sum())(x).sum())(x)
        assert torch.equal(second, torch.zeros_like(x))

    def test_backward_with_create_graph(self):
        model, x = mlp(), points()

        def loss():
            model(x).sum().backward(create_graph=True)
            return x.grad.square().mean()

        assert gg.check(loss).ok  # The leak is of memory: the gradient is right.
        gg.grad(model)(x)
        assert all(tensor.grad is None for tensor in (x, *model.parameters()))

    def test_forces_under_inference_mode(self):
        model, x = mlp(), points()
        report = gg.check(torch.inference_mode()(slope_loss(model)), x)
        assert "inference_mode" in only_finding(report, "not_differentiable").message
        with torch.inference_mode():
            forces = gg.grad(model)(x)
        torch.testing.assert_close(forces, d(model(x), x).detach())
