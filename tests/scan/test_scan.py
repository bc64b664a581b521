import queue
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.scan.oracle import assert_right_at_every_order

both_forms = pytest.mark.parametrize("recompute", [False, True])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@both_forms
def test_pytrees(recompute, device):
    def step(carry, x):
        total = carry["total"] + x[0] * x[1]
        return {"count": carry["count"] + 1, "total": total, "nothing": None}, (total, None)

    a, b = torch.randn(2, 5, 3, device=device, requires_grad=True)
    start = {"total": a.new_zeros(3), "nothing": None, "count": torch.tensor(0, device=device)}
    carry, (ys, nothing) = gg.scan(step, start, (a, b), recompute=recompute)
    torch.testing.assert_close(ys, (a * b).cumsum(0))
    torch.testing.assert_close(carry["total"], ys[-1])
    assert (carry["count"], carry["nothing"], nothing) == (5, None, None)


@both_forms
@pytest.mark.parametrize("length", [0, 1, 4])
def test_powers_have_their_closed_forms(length, recompute):
    w = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    value, ys = gg.scan(lambda c, _: (c * w, c.expand(2)), w**3, length=length, recompute=recompute)
    assert ys.shape == (length, 2)
    factor = 1
    for power in range(length + 3, length, -1):
        assert value.item() == pytest.approx(factor * 1.5**power)
        (value,) = torch.autograd.grad(value, w, create_graph=True)
        factor *= power


@both_forms
def test_is_right_in_every_mode(recompute):
    def f(h, xs, w):
        def step(h, x):
            h = torch.tanh(h @ w + x)
            return h, h * x

        last, ys = gg.scan(step, h, xs, recompute=recompute)
        return last + ys

    assert_right_at_every_order(f, randn(2, 3), randn(4, 2, 3), randn(3, 3))


@both_forms
def test_vmap(recompute):
    def totals(xs):
        return gg.scan(lambda c, x: (c + x, c + x), torch.zeros(()), xs, recompute=recompute)[1]

    xs = torch.randn(3, 5, requires_grad=True)
    torch.testing.assert_close(torch.vmap(totals)(xs), xs.cumsum(1))


@both_forms
def test_a_derivative_in_the_step_is_partial(recompute):
    def step(carry, _):
        q, p = carry
        (slope,) = torch.autograd.grad(q * p, q, create_graph=True)
        q = q + 1
        return (q, 2 * q), slope

    start = tuple(torch.tensor(1.0, requires_grad=True) for _ in range(2))
    assert gg.scan(step, start, length=3, recompute=recompute)[1].tolist() == [1, 4, 6]


@both_forms
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda c, x: (c.repeat(2), None), ValueError, r"shape of carry from \(2,\) to \(4,\)"),
        (lambda c, x: (c.double(), None), ValueError, "dtype of carry"),
        (lambda c, x: ((c, c), None), TypeError, r"from Tensor to \(Tensor, Tensor\)"),
        (lambda c, x: c, TypeError, r"returns \(carry, y\)"),
        (lambda c, x: (c, 1.0), TypeError, "y is a float"),
    ],
)
def test_a_bad_result_is_named(step, error, message, recompute):
    with pytest.raises(error, match=rf"test_scan.py:\d+.*{message}"):
        gg.scan(step, torch.ones(2, requires_grad=True), length=3, recompute=recompute)


@pytest.mark.parametrize(
    ("xs", "length", "error", "message"),
    [
        ({"a": torch.ones(3), "b": torch.ones(4)}, None, ValueError, r"xs\['b'\] has length 4"),
        (torch.ones(3), 2, ValueError, "length=2, xs has length 3"),
        (None, None, ValueError, "Pass length="),
        (None, -1, ValueError, "negative"),
        (None, 2.0, TypeError, "whole length"),
        (torch.ones(()), None, ValueError, "no axes"),
        ([1.0, 2.0], None, TypeError, r"xs\[0\] is a float"),
    ],
)
def test_bad_inputs_are_named(xs, length, error, message):
    with pytest.raises(error, match=message):
        gg.scan(lambda c, x: (c, None), torch.ones(2), xs, length=length)


@both_forms
def test_writes_are_refused_before_they_happen(recompute):
    outer, start, xs = torch.zeros(2), torch.zeros(2), torch.ones(3, 2)
    w, norm = torch.ones(2, requires_grad=True), nn.BatchNorm1d(1)
    for write in (
        lambda c, x: c.add_(1),
        lambda c, x: x.mul_(2),
        lambda c, x: outer[:1].add_(1),
        lambda c, x: norm(x[:, None]),
    ):
        with pytest.raises(gg.errors.DerivativeError, match=r"pure step.*test_scan.py:\d+"):
            gg.scan(lambda c, x, f=write: (c * w, f(c, x)), start, xs, recompute=recompute)
    assert (outer.sum(), start.sum(), xs.sum(), norm.num_batches_tracked) == (0, 0, 6, 0)


@both_forms
def test_python_effects_are_refused(recompute):
    count, log, model = 0, [], nn.Identity()
    model.calls = 0

    def counts(c, _):
        nonlocal count
        count += 1
        return c * count, None

    def sets(c, _):
        model.calls += 1
        return c, None

    for step, name in (
        (counts, "`count`"),
        (sets, "`model.calls`"),
        (lambda c, _: (c, log.append(c)), "`log`"),
        (lambda c, _: (c * random.random(), None), "Python's random"),
    ):
        with pytest.raises(gg.errors.DerivativeError, match=f"pure step.*{name}"):
            gg.scan(step, torch.ones(2, requires_grad=True), length=2, recompute=recompute)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def called_by_a_function(f):
    return lambda x: f(x)


def held_by_a_namespace(f):
    box = SimpleNamespace(held={"f": [f]})
    return lambda x: box.held["f"][0](x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 12])
@pytest.mark.parametrize("bury", [nn.Sequential, called_by_a_function, held_by_a_namespace])
def test_an_effect_is_refused_however_deep_it_lies(bury, depth, compiled):
    f = Counting()
    for _ in range(depth):
        f = bury(f)

    def loss(x):
        return gg.scan(lambda c, _: (f(c), None), x, length=3)[0].sum()

    with pytest.raises(gg.errors.DerivativeError, match=r"pure step.*\.calls`"):
        (gg.compile(loss) if compiled else loss)(torch.ones(2, requires_grad=True))


def test_an_effect_of_a_method_on_its_class_is_refused():
    class Tally:
        total = 0

        def __call__(self, c, _):
            Tally.total += 1
            return c, None

    with pytest.raises(gg.errors.DerivativeError, match=r"changes `Tally\.total`"):
        gg.scan(Tally(), torch.ones(2), length=2)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_effect_that_is_not_judged_happens_at_every_step(compiled):
    numbers, own = queue.Queue(), Counting()
    own._calls = 0
    for number in (2, 3, 4):
        numbers.put(number)

    def private(c, _):
        own._calls += 1
        return c * own._calls, None

    for step, slope in ((lambda c, _: (c * numbers.get(), None), 24), (private, 6)):

        def loss(x, step=step):
            return gg.scan(step, x, length=3)[0].sum()

        x = torch.ones(1, requires_grad=True)
        assert torch.autograd.grad((gg.compile(loss) if compiled else loss)(x), x) == (slope,)


@both_forms
def test_a_step_may_write_to_what_it_made(recompute):
    def step(c, _):
        slope = torch.func.grad(lambda c: c.square().sum())(c).mul_(0.25)
        scale = torch.tensor([0.0, 0.0])
        scale[0] = 1
        return c - slope * scale, None

    last, _ = gg.scan(step, torch.ones(2, requires_grad=True), length=2, recompute=recompute)
    assert last.tolist() == [0.25, 1]
