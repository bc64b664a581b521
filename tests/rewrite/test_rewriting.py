"""Nested gradients of a network whose derivatives of every order have a closed form."""

import math

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.oracles import assert_trains_as

TAYLOR = "in Taylor mode"


class Waves(nn.Module):
    """A sum of sines in three coordinates, for each of two columns."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(3, 5).double(), nn.Linear(5, 2).double()

    def forward(self, x):
        return self.outer(self.inner(x).sin())

    def exact(self, x):
        """From a name such as `u_xy` to that derivative. The columns are `u` and `v`."""

        def derivative(name):
            by = ["xyt".index(letter) for letter in name[2:]]
            waves = (self.inner(x) + len(by) * math.pi / 2).sin() * self.inner.weight[:, by].prod(1)
            column = "uv".index(name[0])
            return waves @ self.outer.weight[column] + (0 if by else self.outer.bias[column])

        return derivative


def d(y, x, **options):
    return torch.autograd.grad(y.sum(), x, **{"create_graph": True} | options)[0]


def by_ones(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def summed(net, x):
    u = net(x)[:, 0]
    u_x, _, u_t = d(u, x).unbind(1)
    return u_t + u * u_x - 0.1 * d(u_x, x)[:, 0]


def with_ones(net, x):
    u = net(x)[:, 0:1]
    slope = by_ones(u, x)
    return slope[:, 2:3] + u * slope[:, :1] - 0.1 * by_ones(slope[:, :1], x)[:, :1]


def joined_columns(net, points):
    x, y, t = (points.detach()[:, [i]].requires_grad_() for i in range(3))
    u, _ = net(torch.cat([x, y, t], 1)).split(1, 1)
    u_x = by_ones(u, x)
    return by_ones(u, t) + u * u_x - 0.1 * by_ones(u_x, x)


def stacked_vectors(net, points):
    x, y, t = (column.requires_grad_() for column in points.detach().unbind(1))
    u = net(torch.stack([x, y, t], -1))[..., 0]
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    return u_t + u * u_x - 0.1 * d(u_x, x)


def burgers(e, x):
    return e("u_t") + e("u") * e("u_x") - 0.1 * e("u_xx")


def laplacian_in_a_loop(net, x):
    slope, total = d(net(x)[:, 0], x), 0
    for i in range(3):
        total += d(slope[:, i], x)[:, i]
    return total


def trace_of_a_hessian(net, x):
    slope = d(net(x)[:, 0], x)
    return torch.stack([d(row, x) for row in slope.unbind(1)], 1).diagonal(0, 1, 2).sum(1)


def laplacian(e, x):
    return e("u_xx") + e("u_yy") + e("u_tt")


def cached_jacobians(net, x):
    """As DeepXDE does it: each row of a Jacobian is found once, and sliced for each use."""
    y = net(x)
    rows = [by_ones(y[:, i : i + 1], x) for i in range(2)]
    second = by_ones(rows[0][:, 1:2], x)
    return rows[0][:, 0:1] * rows[1][:, 1:2] + second[:, 0:1] * second[:, 1:2]


def fourth_order(net, x):
    u_xx = d(d(net(x)[:, 0], x)[:, 0], x)[:, 0]
    return u_xx + d(d(u_xx, x)[:, 0], x)[:, 0]


def boundary_factor(net, x):
    u = net(x)[:, 0] * (1 - x[:, 0] ** 2)
    return d(d(u, x)[:, 0], x)[:, 0]


def flux(net, x):
    u, v = net(x).unbind(1)
    return d(v.exp() * d(u, x)[:, 0], x)[:, 0]


def detached_factor(net, x):
    u, v = net(x).unbind(1)
    return d(v.detach() * d(u, x)[:, 0], x)[:, 0]


def detached_term(net, x):
    slope = d(net(x)[:, 0], x)
    return d(slope[:, 0], x)[:, 0] + d(slope[:, 1], x)[:, 1].detach()


def last_without_a_graph(net, x):
    slope = d(net(x)[:, 0], x)
    return d(slope[:, 0], x)[:, 0] + d(slope[:, 1], x, create_graph=False, retain_graph=True)[:, 1]


def weighted_by_row(net, x):
    slope = d(net(x)[:, 0], x)
    return x[:, 2] * d(slope[:, 0], x)[:, 0] + d(slope[:, 1], x)[:, 1]


def centred_output(net, x):
    u = net(x)[:, 0]
    return d(d(u - 0.5 * u.mean(), x)[:, 0], x)[:, 0]


def half_detached(e, x):
    return e("u_xx") + e("u_yy").detach()


REWRITTEN = {
    summed: burgers,
    with_ones: burgers,
    joined_columns: burgers,
    stacked_vectors: burgers,
    laplacian_in_a_loop: laplacian,
    trace_of_a_hessian: laplacian,
    cached_jacobians: lambda e, x: e("u_x") * e("v_y") + e("u_xy") * e("u_yy"),
    fourth_order: lambda e, x: e("u_xx") + e("u_xxxx"),
    boundary_factor: lambda e, x: (
        e("u_xx") * (1 - x[:, 0] ** 2) - 4 * x[:, 0] * e("u_x") - 2 * e("u")
    ),
    flux: lambda e, x: e("v").exp() * (e("v_x") * e("u_x") + e("u_xx")),
    detached_factor: lambda e, x: e("v").detach() * e("u_xx"),
    detached_term: half_detached,
    last_without_a_graph: half_detached,
    weighted_by_row: lambda e, x: x[:, 2] * e("u_xx") + e("u_yy"),
    centred_output: lambda e, x: 0.5 * e("u_xx"),
}


def one_gradient(net, x):
    return d(net(x)[:, 0], x).square().sum(1)


def mixed_rows(net, x):
    slope = d(net(x + x.roll(1, 0))[:, 0], x)
    return d(slope[:, 0], x)[:, 0]


def of_mixed_rows(net, x):
    u_xx = net.exact(x + x.roll(1, 0))("u_xx")
    return 2 * (u_xx + u_xx.roll(-1))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def custom_backward(net, x):
    return d(d(net(Halved.apply(x))[:, 0], x)[:, 0], x)[:, 0]


def hooked(net, x):
    inner = x * 1
    inner.register_hook(lambda gradient: gradient / 2)
    return d(d(net(inner)[:, 0], x)[:, 0], x)[:, 0]


KEPT = {
    one_gradient: lambda net, x: sum(net.exact(x)(f"u_{letter}") ** 2 for letter in "xyt"),
    mixed_rows: of_mixed_rows,
    custom_backward: lambda net, x: net.exact(x)("u_xx") / 4,
    hooked: lambda net, x: net.exact(x)("u_xx") / 4,
}


def points(rows=7):
    return torch.randn(rows, 3, dtype=torch.float64)


def loss_of(residual, net):
    return lambda x: (residual(net, x.detach().requires_grad_()) - 1).square().mean()


def assert_is_right(loss, want, net):
    assert_trains_as(loss, (want - 1).square().mean(), net.parameters(), 1e-11)


@pytest.mark.parametrize("residual", REWRITTEN, ids=lambda f: f.__name__)
def test_each_spelling_is_rewritten(residual):
    net, x = Waves(), points()
    loss = gg.compile(loss_of(residual, net), strict=True)
    assert_is_right(loss(x), REWRITTEN[residual](net.exact(x), x), net)
    assert TAYLOR in loss.explain(x)


@pytest.mark.parametrize("residual", KEPT, ids=lambda f: f.__name__)
def test_what_taylor_mode_would_change_or_slow_stays_in_reverse_mode(residual):
    net, x = Waves(), points()
    loss = gg.compile(loss_of(residual, net))
    assert_is_right(loss(x), KEPT[residual](net, x), net)
    assert TAYLOR not in loss.explain(x)


def test_a_laplacian_takes_one_channel_more_than_its_dimensions():
    assert "by 4 channels" in gg.compile(loss_of(laplacian_in_a_loop, Waves())).explain(points())


def test_a_term_that_is_returned_too_is_right_on_its_own():
    net, x = Waves(), points().requires_grad_()

    @gg.compile(strict=True)
    def terms(x):
        slope = d(net(x)[:, 0], x)
        u_xx, u_yy = d(slope[:, 0], x)[:, 0], d(slope[:, 1], x)[:, 1]
        return u_xx + u_yy, u_yy

    e = net.exact(x)
    for got, want in zip(terms(x), (e("u_xx") + e("u_yy"), e("u_yy")), strict=True):
        assert_trains_as(got.sin().sum(), want.sin().sum(), [x, *net.parameters()], 1e-11)
    assert TAYLOR in terms.explain(x)


def test_a_block_is_rewritten_for_any_rows_and_a_dropped_term_can_be_read_late():
    net = Waves()
    batches = [points(rows) for rows in (7, 7, 5, 3, 9, 1, 6)]
    seen = []
    with gg.compiling() as run:
        for batch in batches:
            x = batch.clone().requires_grad_()
            slope = d(net(x)[:, 0], x)
            terms = [d(slope[:, i], x)[:, i] for i in range(3)]
            net.zero_grad()
            (sum(terms) - 1).square().mean().backward()
            seen.append([net.inner.weight.grad, terms[1].detach() if len(x) == 6 else None])
    assert TAYLOR in run.explain()
    for x, (gradient, _) in zip(batches, seen, strict=True):
        want = (laplacian(net.exact(x), x) - 1).square().mean()
        torch.testing.assert_close(gradient, torch.autograd.grad(want, net.inner.weight)[0])
    torch.testing.assert_close(seen[-1][1], net.exact(batches[-1])("u_yy"))


def test_a_weight_that_reverse_mode_gives_no_gradient_gets_none():
    net = Waves()
    gg.compile(loss_of(laplacian_in_a_loop, net), strict=True)(points()).backward()
    assert net.outer.bias.grad is None


@pytest.mark.parametrize("drop", [lambda v: 0 * v, lambda v: v[:, 1:1]], ids=["zero", "empty"])
def test_the_weights_behind_a_dropped_derivative_get_zeros(drop):
    """An optimizer passes over a weight whose gradient is None, momentum and decay included."""
    net, x = Waves(), torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    gg.compile(lambda x: drop(d(d(net(x)[:, 0], x)[:, 2], x)).sin().sum())(x).backward()
    for weight in (net.inner.weight, net.inner.bias, net.outer.weight):
        torch.testing.assert_close(weight.grad, torch.zeros_like(weight))


BRANCHES = {
    "relu": lambda z: z.relu(),
    "abs": lambda z: z.abs(),
    "clamp": lambda z: z.clamp(-0.5, 0.5),
    "floor": lambda z: z.floor() * z,
    "prelu": lambda z: nn.functional.prelu(z, z.new_full((1,), 0.25)),
    "first power": lambda z: z**1,
    "square": lambda z: z**2,
    "product": lambda z: z * z,
    "where": lambda z: torch.where(z > 0, z, 0.1 * z),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_with_no_curvature_gets_zeros_where_reverse_mode_gives_them(branch):
    waves, other, x = Waves(), Waves(), points()
    weights = [*waves.parameters(), *other.parameters()]

    def net(x):
        return waves(x) + other.outer(BRANCHES[branch](other.inner(x)))

    loss = loss_of(laplacian_in_a_loop, net)
    got, right = (
        torch.autograd.grad(each(x), weights, allow_unused=True)
        for each in (gg.compile(loss, strict=True), loss)
    )
    torch.testing.assert_close(got, right)


def bump(z):
    return torch.exp(-0.5 * z**2)


# Each has a scale at which products of the inner derivatives overflow float32, and says whether
# it is rewritten all the same.
SATURATING = {
    "gompertz": (lambda z: (-(50 * z).exp()).exp(), 1.65, False),
    "sigmoid by hand": (lambda z: 1 / (1 + (50 * z).exp()), 1.65, False),
    "clamped": (lambda z: (50 * z).cosh().clamp(max=2), 1.65, False),
    "power": (lambda z: (z**8).tanh(), 900, True),
    "products": (lambda z: (lambda y: y * y * y * y)(z * z).sigmoid(), 900, True),
    "softmax": (lambda z: (z**8).softmax(1), 900, True),
    "pole": (lambda z: (-1 / z**2).exp(), 1e-7, True),
    "bumps": (lambda z: bump(bump(z)), 900, True),
}


@pytest.mark.parametrize("name", SATURATING)
def test_data_that_saturate_later_stay_finite(name):
    (feature, scale, is_rewritten), waves = SATURATING[name], Waves().float()
    plain = loss_of(laplacian_in_a_loop, lambda x: waves(feature(x)))
    compiled, x = gg.compile(plain, strict=True), torch.linspace(0.5, 1, 21).view(7, 3)
    weights = [*waves.inner.parameters(), waves.outer.weight]
    assert (TAYLOR in compiled.explain(x / 50)) == is_rewritten
    for batch in (x / 50, x / 50, x * scale * 0.6, x * scale):
        got, right = ((y := f(batch), *torch.autograd.grad(y, weights)) for f in (compiled, plain))
        assert right[0].isfinite()
        for a, b in zip(got, right, strict=True):
            torch.testing.assert_close(a[b.isfinite()], b[b.isfinite()], rtol=1e-3, atol=1e-4)
