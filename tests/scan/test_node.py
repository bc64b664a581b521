"""A scan as one node: under `compile`, and with `recompute`."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad._ir.graph import Loop
from tests.graphs import whole_graph
from tests.oracles import assert_gradient_is_slope, assert_trains_as
from tests.scan.oracle import assert_right_at_every_order

pytestmark = pytest.mark.filterwarnings("error:this scan keeps")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def recomputing_scan(step, carry, xs):
    return gg.scan(step, carry, xs, recompute=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, seed):
        x, scale = ctx.saved_tensors
        return 3 * x**2 * scale * seed, (x**3 * seed).sum_to_size(scale.shape)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, seed):
        return seed


def frozen(h):
    with torch.no_grad():
        return h.cos()


def written(h):
    h = h * 2
    h[:, 0] = 3 * h[:, 1]
    return h.tanh_()


# Each makes a cell from the weight `w` and the way to scan.
CELLS = {
    "plain": lambda w, scan: lambda h: h @ w,
    "detach": lambda w, scan: lambda h: h @ w * h.detach(),
    "no_grad": lambda w, scan: lambda h: h @ w * frozen(h),
    "in place": lambda w, scan: lambda h: written(h @ w),
    "layer norm": lambda w, scan: lambda h: F.layer_norm(h, (3,), w[0]),
    "custom backward": lambda w, scan: lambda h: StraightThrough.apply(3 * h) @ w,
    "weight and its history": lambda w, scan: (lambda v: lambda h: h @ v + h @ w)(w.sin()),
    "into a Function": lambda w, scan: (
        lambda v: lambda h: Cube.apply(h, v) + Cube.apply(h[:1], w).sum(0)
    )(w[0].sin()),
    "gg.grad": lambda w, scan: gg.grad(lambda h: (h @ w).sin().sum()),
    "func.grad": lambda w, scan: lambda h: torch.func.grad(lambda h, w: (h @ w).sin().sum())(h, w),
    "checkpoint": lambda w, scan: (
        lambda h: checkpoint(lambda h: (h @ w).sin(), h, use_reentrant=False)
    ),
    "scan": lambda w, scan: lambda h: scan(lambda c, row: ((c * row + h).sin(), c), h, w)[0],
}


def penalised(cell, w, scan):
    def loss(xs):
        xs, advance = xs.detach().requires_grad_(), cell(w, scan)

        def step(h, x):
            h = torch.tanh(advance(h) + x)
            return h, h * x

        last, ys = scan(step, torch.ones_like(xs[0]) / 3, xs)
        value = last.sin().sum() + ys.cos().sum()
        return value + torch.autograd.grad(value, xs, create_graph=True)[0].square().sum()

    return gg.higher_order()(loss)


@pytest.mark.parametrize("form", ["recompute", "compile"])
@pytest.mark.parametrize("cell", CELLS)
def test_trains_as_a_python_loop(cell, form):
    w, xs = randn(3, 3).requires_grad_(), randn(4, 2, 3)
    if form == "compile":
        loss = gg.compile(penalised(CELLS[cell], w, gg.scan), strict=True)
    else:
        loss = penalised(CELLS[cell], w, recomputing_scan)
    assert_trains_as(loss(xs), penalised(CELLS[cell], w, python_scan)(xs), [w])


@pytest.mark.parametrize("scan", [gg.scan, recomputing_scan])
def test_compiled_is_right_at_any_length_from_one_trace(scan):
    w = randn(3, 3).requires_grad_()
    eager = penalised(CELLS["plain"], w, scan)
    loss = gg.compile(eager, strict=True, max_traces=1)
    for length in (5, 2, 11):
        xs = randn(length, 2, 3)
        assert_gradient_is_slope(lambda xs=xs: loss(xs), [w], step=1e-5)
        torch.testing.assert_close(loss(xs), eager(xs))


@pytest.mark.parametrize("length", [0, 1])
def test_compiled_at_the_shortest_lengths(length):
    w, xs = randn(3).requires_grad_(), randn(length, 3)
    run = gg.compile(lambda xs: gg.scan(lambda c, x: (c * x, c), w.sin(), xs), strict=True)
    last, ys = run(xs)
    assert ys.shape == (length, 3)
    assert_trains_as(last.sum(), (w.sin() * xs.prod(0)).sum(), [w])


@pytest.mark.parametrize("transform", [lambda f: f, torch.vmap, torch.func.grad])
def test_the_graph_does_not_grow_with_the_length(transform):
    w = randn(3).requires_grad_()

    def sizes(length):
        def final(x):
            return gg.scan(lambda c, _: ((c * w + x).sin(), None), x, length=length)[0].sum()

        loss = lambda x: transform(final)(x).square().sum()  # noqa: E731
        x = randn(4, 3)
        assert_trains_as(gg.compile(loss, strict=True)(x), loss(x), [w])
        nodes = whole_graph(loss, x)[0].nodes
        return len(nodes), [len(node.op.body.nodes) for node in nodes if isinstance(node.op, Loop)]

    assert sizes(3) == sizes(30)


def saved_bytes(f):
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        f()
    return sum(saved.values())


def test_recompute_keeps_only_the_carries_at_each_order():
    w, data = randn(8).requires_grad_(), randn(500, 8)

    def descend(w, _):
        return w - 0.1 * gg.grad(lambda w: (data @ w).tanh().square().mean())(w), None

    def second_order(recompute):
        last, _ = gg.scan(descend, w, length=100, recompute=recompute)
        return torch.autograd.grad(last.sum(), w, create_graph=True)

    carries = 100 * w.nbytes
    assert saved_bytes(lambda: second_order(True)) <= data.nbytes + 2 * carries
    assert saved_bytes(lambda: second_order(False)) > 100 * carries


@pytest.mark.parametrize("form", ["recompute", "compile", "compile, two outputs", "nested"])
def test_derivatives_see_the_draws_of_their_own_step(form):
    def dropped(c, x):
        if form == "nested":
            return c, recomputing_scan(lambda c, x: (c, F.dropout(x**3)), c, x)[1]
        return c, F.dropout(x**3)

    def run(xs):
        ys = gg.scan(dropped, xs.new_zeros(()), xs, recompute="compile" not in form)[1]
        return (ys.sum(), ys.detach()) if form == "compile" else (ys.sum(), ys)

    run = gg.compile(run, strict=True) if "compile" in form else run
    xs = torch.ones(6, 40, requires_grad=True)
    total, ys = run(xs)
    (first,) = torch.autograd.grad(total, xs, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), xs)
    torch.testing.assert_close((first, second), (3 * ys, 6 * ys))
    assert len(ys.unique(dim=0)) == 6
    assert not run(xs)[1].equal(ys)


def test_evaluations_within_one_operator_share_their_draws():
    def loss(x):
        def total():
            return gg.scan(lambda c, row: (c + F.dropout(row), None), x[0] * 0, x)[0].sum()

        return gg.losses.adversarial(total, x, 0.0)

    clean, perturbed = gg.compile(loss, strict=True)(randn(5, 20))
    torch.testing.assert_close(clean, perturbed)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, t: x[t],
        lambda x, t: x[:, t],
        lambda x, t: x[1, None, ..., -t],
        lambda x, t: x[t, :, t],
    ],
)
def test_a_step_may_index_by_the_time(look_up):
    table = randn(3, 4, 5).requires_grad_()
    _, ys = recomputing_scan(lambda c, t: (c, look_up(table, t)), None, torch.arange(3))
    expected = torch.stack([look_up(table, t) for t in range(3)])
    assert_trains_as(ys.sin().sum(), expected.sin().sum(), [table])
    assert ys.equal(expected)


def test_recompute_follows_a_constant_that_an_operator_moves():
    t = torch.ones(2)

    def total(recompute):
        step = lambda c, _: ((t * c).sin(), None)  # noqa: E731
        return lambda: gg.scan(step, torch.ones(2), length=2, recompute=recompute)[0].sum()

    moved = [gg.losses.adversarial(total(flag), t, 0.1, steps=2, step_size=0.03) for flag in (0, 1)]
    torch.testing.assert_close(*moved)
    with torch.inference_mode():
        t = torch.ones(2)
        slope = gg.grad(total(True), wrt=t)()
    torch.testing.assert_close(slope, t.sin().cos() * (t.sin() + t.cos()))


def test_recompute_uses_the_weights_of_the_call():
    class Unrolled(nn.Linear):
        def forward(self, x):
            step = lambda h, _: (F.linear(h, self.weight).sin(), None)  # noqa: E731
            return gg.scan(step, x, length=3, recompute=True)[0]

    model, x = Unrolled(3, 3).double(), randn(2, 3)
    assert_right_at_every_order(
        lambda w: torch.func.functional_call(model, {"weight": w}, x), randn(3, 3), modes=["aaa"]
    )


def test_recompute_runs_each_hook_once():
    w, seen = randn(3, 3).requires_grad_(), []
    w.register_hook(seen.append)
    penalised(CELLS["into a Function"], w, recomputing_scan)(randn(4, 2, 3)).backward()
    assert len(seen) == 1
    torch.testing.assert_close(seen[0], w.grad)


def test_recompute_notices_a_changed_weight():
    w = randn(3).requires_grad_()
    last, _ = gg.scan(lambda c, _: (c * w, None), randn(3), length=3, recompute=True)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        last.sum().backward()


def test_results_require_grad_only_if_they_depend_on_what_does():
    w, zero = torch.ones((), requires_grad=True), torch.zeros(())
    step = lambda c, _: ((c[0] + w, c[0], c[2] + 1), c[2])  # noqa: E731
    last, ys = gg.scan(step, (zero, zero, zero), length=3, recompute=True)
    assert [part.requires_grad for part in (*last, ys)] == [True, True, False, False]
    assert torch.autograd.grad(last[1], w)[0] == 2


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: gg.jacobian(f)(x[None])[0],
        lambda f, x: torch.vmap(torch.func.jacrev(f))(x[None])[0],
    ],
)
def test_recompute_under_batched_derivatives(jacobian):
    w, x = randn(3, 3), randn(3)
    actual = jacobian(
        lambda x: gg.scan(lambda c, _: (c @ w, None), x, length=3, recompute=True)[0], x
    )
    torch.testing.assert_close(actual, (w @ w @ w).T)


@pytest.mark.parametrize(
    "surroundings",
    [
        lambda f, x: checkpoint(f, x, use_reentrant=False),
        lambda f, x: torch.autocast("cpu", torch.bfloat16)(f)(x),
    ],
    ids=["checkpoint", "autocast"],
)
def test_recompute_under(surroundings):
    cell, xs = nn.RNNCell(3, 3), torch.randn(4, 2, 3)

    def gradients(recompute):
        def f(xs):
            return gg.scan(lambda h, x: (cell(x, h), h), xs[0], xs, recompute=recompute)[1].sum()

        return torch.autograd.grad(surroundings(f, xs), [*cell.parameters()])

    torch.testing.assert_close(gradients(True), gradients(False), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("form", ["recompute", "compile"])
def test_a_derivative_by_a_closed_over_tensor_follows_the_carry(form):
    w = torch.tensor(2.0, requires_grad=True)

    def run(start):
        def step(c, _):
            return c * w, gg.grad(lambda: c * w, wrt=w)()

        return gg.scan(step, start, length=3, recompute=form == "recompute")[1]

    run = gg.compile(run, strict=True) if form == "compile" else run
    with pytest.warns(match="closes over") if form == "recompute" else contextlib.nullcontext():
        assert run(torch.ones(())).tolist() == [1, 4, 12]


@pytest.mark.parametrize("read", [float, lambda x: x.tolist(), lambda x: len(x[x > 1].flatten())])
def test_a_step_that_reads_data_is_right_and_warns(read):
    w, xs = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, 2.0, 3.0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, ys = gg.scan(lambda c, x: (c, w * read(x)), w, xs, recompute=True)
    assert ys.tolist() == [2 * read(x) for x in xs]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("form", ["recompute", "compile"])
def test_hidden_state_is_never_traced_once(form):
    class Clock:
        _time = 0

        def tick(self):
            self._time += 1
            return self._time

    def run(w):
        clock = Clock()
        step = lambda c, _: (c * w * clock.tick(), None)  # noqa: E731
        return gg.scan(step, w, length=3, recompute=form == "recompute")[0]

    run = gg.compile(run, strict=True) if form == "compile" else run
    with pytest.warns(match="_time") if form == "recompute" else contextlib.nullcontext():
        assert run(torch.tensor(2.0, requires_grad=True)) == 2**4 * 6


def test_errors_come_through_compile():
    def growing(x):
        return gg.scan(lambda c, _: (torch.cat([c, c]), None), x, length=3)[0]

    def impure(x):
        seen = []
        gg.scan(lambda c, _: (c, seen.append(c)), x, length=3)
        return sum(seen)

    with pytest.raises(ValueError, match=r"shape of carry from \(2,\) to \(4,\)"):
        gg.compile(growing)(torch.ones(2))
    with pytest.raises(gg.errors.DerivativeError, match="pure step"):
        gg.compile(impure)(torch.ones(2))
