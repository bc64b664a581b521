"""A line for each rule. Its arguments lie on curves, so that every channel of them is in play."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad._taylor import engine
from gradgrad._torch.nodes import Saved
from tests.oracles import assert_gradient_is_slope
from tests.taylor.oracle import assert_near, assert_taylor_is_right, by_differences

ROWS = torch.tensor([2, 0, 2])
MASK = torch.arange(12).view(3, 4) % 3 == 1
K = torch.linspace(-1, 2, 12, dtype=torch.float64).view(3, 4)


def square(a):
    return a[:, :3] + 3 * torch.eye(3, dtype=a.dtype)


def written(a, b):
    out = a.clone()
    out[:, 1] = b[:, 0] * a[:, 2]
    out[1:].mul_(b[:2]).sin_()
    return out


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a**3 * b, a > 0, a + b

    @staticmethod
    def backward(ctx, first, _, second):
        a, b = ctx.saved_tensors
        return 3 * a * a * b * first + second, a**3 * first + second


UNARY = """
    tanh sigmoid sin cos tan sinh cosh exp exp2 expm1 erf erfc erfinv atan asin acos asinh atanh neg
    square abs sign floor frac sinc deg2rad relu clone t
"""
POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal lgamma digamma"
ACTIVATIONS = """
    silu gelu mish elu selu celu softplus softsign logsigmoid leaky_relu hardtanh hardswish
    hardsigmoid relu6 tanhshrink softshrink glu normalize
"""

# Each argument has shape (3, 4) and entries within (-0.9, 0.9).
WITH_RULES = {
    **{name: lambda a, n=name: getattr(torch, n)(a) for name in UNARY.split()},
    **{name: lambda a, n=name: getattr(torch, n)(a + 1.5) for name in POSITIVE.split()},
    **{name: lambda a, n=name: getattr(F, n)(3.7 * a) for name in ACTIVATIONS.split()},
    "gelu tanh": lambda a: F.gelu(a, approximate="tanh"),
    "softplus threshold": lambda a: F.softplus(a, beta=5, threshold=2),
    "prelu": lambda a, b: F.prelu(a, b[0]),
    "elu in place": lambda a: F.elu(a * 2, inplace=True),
    "powers": lambda a: a**3 + a**1 + a**0 + (a + 2) ** -1.5 + 2**a,
    "tensor power": lambda a, b: (a + 2) ** b,
    "sums": lambda a, b: torch.add(a, b[0], alpha=2) - b[1, 1] + (3 - a).sub(b, alpha=0.5),
    "writes": lambda a, b: a.clone().copy_(b[0]).mul_(a).sin_().add_(b),
    "rsub": lambda a, b: torch.rsub(a, b, alpha=3),
    "products": lambda a, b: a * b[0] * K + 2 * a * a,
    "product with itself": lambda a: a * a,
    "quotients": lambda a, b: a / (b[0] + 2) + a / 3 + K / (a + 2),
    "atan2 hypot": lambda a, b: torch.atan2(a, b[0] + 2) + torch.hypot(a, b + 2),
    "logaddexp lerp": lambda a, b: torch.logaddexp(a, b) + torch.lerp(a, b, a),
    "addcmul": lambda a, b: torch.addcmul(a[0], a, b, value=3),
    "maximum clamp": lambda a, b: torch.maximum(a, b[0]) + a.clamp(-0.2, 0.3) + a.clamp(min=b),
    "where": lambda a, b: torch.where(MASK, a, b[0]) + a.masked_fill(MASK, 2.0),
    "where hides NaN": lambda a: torch.where(a > 5, (a.detach() - 5).sqrt(), a**3),
    "mm": lambda a, b: a @ b.T + K @ a.T,
    "addmm": lambda a, b: torch.addmm(a[0, :3], a, b.T, beta=0.5, alpha=2),
    "bmm": lambda a, b: torch.baddbmm(a[0, 0], a.view(3, 2, 2), b.view(3, 2, 2)),
    "mv dot": lambda a, b: a @ b[0] + a[0] @ b[1],
    "einsum": lambda a, b: torch.einsum("ij,kj,jl->ikl", a, b, K.T),
    "conv": lambda a, b: F.conv1d(a[None], b.view(2, 3, 2), b[0, :2], padding=1),
    "conv transposed": lambda a: F.conv_transpose2d(a[None, None], K[None, None], stride=2),
    "reshapes": lambda a: a.T.reshape(2, 1, 6).squeeze(1).unsqueeze(0).flatten(),
    "permute": lambda a: a.view(3, 2, 2).permute(2, 0, -2).transpose(0, -1),
    "expand repeat": lambda a: a[:1].expand(2, 3, 4).repeat(2, 1, 2, 1),
    "slices": lambda a: a[-1, ::2] * a[:2, -2],
    "split": lambda a: a.split(3, -1)[1] * a.split([1, 3], 1)[1] + a.unbind(1)[2],
    "cat": lambda a, b: torch.cat([K, a, K[:1], b[1:]]),
    "stack": lambda a, b: torch.stack([a, K, b], -2),
    "sum mean": lambda a: a.sum() * a.sum(0) + a.mean() * a.mean(-1, keepdim=True),
    "extremes": lambda a: a.amax(0) * a.min(1, keepdim=True).values + a.topk(3, 0).values,
    "cumsum flip roll": lambda a: a.cumsum(1).flip(0).roll(1, -1).roll(5),
    "triangles": lambda a: a.tril(1) * a.triu() + a.diagonal(1)[:, None] * a.trace(),
    "pad unfold": lambda a: F.pad(a, (1, 2, 0, -1), value=3.0).unfold(1, 3, 2),
    "index": lambda a: a[ROWS, 1:] + a[ROWS, ROWS] + a[:, ROWS] + a.index_select(1, ROWS),
    "index apart": lambda a: a.view(3, 1, 4)[ROWS, :, ROWS],
    "gather": lambda a: a.gather(1, ROWS.expand(2, 3)),
    "index_add": lambda a, b: a.index_add(0, ROWS, b, alpha=2) + K.index_add(0, ROWS, b),
    "scatter_add": lambda a, b: a.scatter_add(1, ROWS.expand(3, 3), b[:, 1:]),
    "scatter": lambda a, b: a.scatter(0, ROWS[:2, None].expand(2, 4), b[:2]),
    "index_put": lambda a, b: a.index_put((ROWS[:2],), b[0]),
    "accumulate": lambda a, b: a.index_put((ROWS,), b, accumulate=True),
    "softmax": lambda a: a.softmax(0) + a.log_softmax(-1) + a.logsumexp(1, keepdim=True),
    "masked softmax": lambda a: a.masked_fill(MASK, -torch.inf).softmax(1),
    "var std norm": lambda a: a.var(0) + a.std(1, keepdim=True) + a.norm(dim=0) + a.norm(),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,), b[0], b[1]),
    "rms_norm": lambda a, b: F.rms_norm(a, (4,), b[0]),
    "group_norm": lambda a, b: F.group_norm(a[None].mT, 2, b[0], K[0]),
    "batch_norm": lambda a: F.batch_norm(a, None, None, training=True),
    "frozen batch_norm": lambda a, b: F.batch_norm(a, K[0], K[2], b[0], K[1]),
    "attention": lambda a, b: F.scaled_dot_product_attention(*(t[None, None] for t in (a, b, a))),
    "solve": lambda a, b: torch.linalg.solve(square(a), b),
    "solve vector": lambda a, b: torch.linalg.solve(square(a), b[:, 0]),
    "inverse": lambda a: torch.linalg.inv(square(a)),
    "slogdet": lambda a: torch.linalg.slogdet(square(a)).logabsdet,
    "gradient": lambda a: gg.grad(lambda z: (z.tanh() * z.sigmoid()).softmax(1)[1:, 0].sum())(a),
    "checkpoint": lambda a: checkpoint(lambda z: z.tanh() * z, a, use_reentrant=False),
}

WITHOUT_RULES = {
    "writes to views": written,
    "custom Function": lambda a: sum(Cube.apply(a, a.sin())[::2]),
    "prod": lambda a: a.prod(1) + a.cumprod(1)[:, 2],
    "cholesky": lambda a: torch.linalg.cholesky(square(a) @ square(a).T),
    "eigh": lambda a: torch.linalg.eigh(a @ a.T).eigenvalues,
    "pool": lambda a: F.max_pool2d(a[None], 2, 1) * F.avg_pool2d(a[None], 2, 1),
    "complex": lambda a, b: torch.fft.ifft(torch.fft.fft(a) * torch.complex(a, b).exp()).abs(),
    "sparse": lambda a: torch.sparse.mm(K.to_sparse(), a.T),
    "mask": lambda a: a[MASK].exp(),
}


def on_curves(op):
    """`op` as a function of one point with three coordinates, and the weights that place it."""
    parameters = inspect.signature(op).parameters.values()
    count = sum(parameter.default is parameter.empty for parameter in parameters)
    weights = torch.randn(count, 3, 12, dtype=torch.float64, requires_grad=True)

    def f(x):
        return op(*[0.9 * (x @ w).sin().view(3, 4) for w in weights]).reshape(1, -1)

    return f, weights


def assert_right_in_every_algebra(op):
    f, weights = on_curves(op)
    x, v = torch.randn(2, 1, 3, dtype=torch.float64)
    assert_taylor_is_right(f, x, v / 2, 4)

    _, slopes, laplacian = gg.laplacian(f, full=True)(x)
    assert_near(slopes, by_differences(f, x))
    second = by_differences(lambda x: gg.laplacian(f, full=True)(x)[1], x)
    assert_near(laplacian, second.diagonal(0, -2, -1).sum(-1))

    terms = gg.partials(f, "x y z -> u", "u_xy, u_xxz + u_yyz + u_zzz - 3 u_y + 0.5 u_xz")
    third = by_differences(gg.laplacian(f), x)
    u_xy, collapsed = terms(x)
    assert_near(u_xy, second[..., 0, 1])
    assert_near(collapsed, third[..., 2] - 3 * slopes[..., 1] + 0.5 * second[..., 0, 2])

    if collapsed.abs().max() > 0:
        assert_gradient_is_slope(lambda: terms(x)[1].square().sum(), [weights], 1e-5, 1e-5)


@pytest.mark.parametrize("name", WITH_RULES)
def test_an_operator_with_a_rule(name, monkeypatch):
    monkeypatch.setattr(engine, "by_reverse_mode", lambda step: pytest.fail(step.node.name()))
    assert_right_in_every_algebra(WITH_RULES[name])


@pytest.mark.parametrize("name", WITHOUT_RULES)
def test_an_operator_without_a_rule(name):
    assert_right_in_every_algebra(WITHOUT_RULES[name])


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "silu", "gelu", "erf", "rsqrt"])
def test_closed_forms_to_order_eight(name):
    f, _ = on_curves(WITH_RULES[name])
    x, v = torch.randn(2, 1, 3, dtype=torch.float64)
    assert_taylor_is_right(f, x, v / 4, 8)


@pytest.mark.parametrize("name", ["tanh", "quotients", "softmax", "cat", "conv"])
def test_a_rule_that_a_release_of_pytorch_breaks_falls_back(name, monkeypatch):
    monkeypatch.setattr(engine, "Saved", lambda node: Saved(None))
    f, _ = on_curves(WITH_RULES[name])
    x, v = torch.randn(2, 1, 3, dtype=torch.float64)
    assert_taylor_is_right(f, x, v, 2)
