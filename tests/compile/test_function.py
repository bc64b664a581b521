"""The Python of a compiled function runs at most once a call, and is never undone."""

import inspect
import itertools
import logging
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.compile.helpers import assert_as_eager, network, penalty, points, slope, strictly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CALLS = 0


def counter():
    count = 0

    def effect(x):
        nonlocal count
        count += 1

    return effect, lambda: count


def global_counter():
    start = CALLS

    def effect(x):
        global CALLS
        CALLS += 1

    return effect, lambda: CALLS - start


def attribute():
    state = SimpleNamespace(calls=0)

    def effect(x):
        state.calls += 1

    return effect, lambda: state.calls


def entry():
    state = {}

    def effect(x):
        state["calls"] = state.get("calls", 0) + 1

    return effect, lambda: state.get("calls", 0)


def history():
    seen = []
    return lambda x: seen.append(x.detach()), lambda: int(sum(seen))


def bound_method():
    seen = []
    return lambda x, log=seen.append: log(1), lambda: len(seen)


def array():
    counts = np.zeros(1)
    return lambda x: np.add(counts, 1, out=counts), lambda: counts[0]


def iterator():
    numbers = itertools.count()
    return lambda x: next(numbers), lambda: int(repr(numbers)[6:-1])


def tensor():
    total = torch.zeros(())
    return lambda x: total.add_(x), lambda: total.item()


@pytest.mark.parametrize(
    "make",
    [counter, global_counter, attribute, entry, history, bound_method, array, iterator, tensor],
)
def test_a_side_effect_happens_once_a_call(make):
    effect, count = make()
    compiled = strictly(lambda x: (effect(x), x * 2)[1])
    assert [compiled(torch.ones(())) for _ in range(5)] == [2] * 5
    assert count() == 5


def test_a_stored_tensor_is_real_and_keeps_its_history():
    state, w = SimpleNamespace(last=None), torch.tensor(3.0, requires_grad=True)

    @strictly
    def fn(x):
        state.last = x * w
        return x

    for value in (1.0, 4.0):
        fn(torch.tensor(value))
        assert type(state.last) is torch.Tensor
        assert torch.autograd.grad(state.last, w)[0] == value


def test_a_change_to_an_argument():
    compiled = strictly(lambda batch: batch.pop("y") * batch["x"])
    for _ in range(3):
        compiled(batch := {"x": torch.ones(2), "y": torch.ones(2)})
        assert list(batch) == ["x"]


def test_printing_and_logging(capsys, caplog):
    log = logging.getLogger("a test")
    compiled = strictly(lambda x: print("step") or log.warning("step") or x * 2)
    for _ in range(3):
        compiled(torch.ones(()))
    assert (capsys.readouterr().out, caplog.messages.count("step")) == ("step\n" * 3, 3)


def test_what_another_thread_writes_meanwhile_stays():
    items = []

    def fn(x):
        thread = threading.Thread(target=items.append, args=(1,))
        thread.start(), thread.join()
        return x * len(items)

    assert [strictly(fn)(torch.ones(())) for _ in range(2)] == [1, 2]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, GENERATOR.normal])
def test_python_randomness_follows_its_seed(draw, built):
    def seed():
        random.seed(0)
        np.random.seed(0)
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state

    seed()
    expected, compiled = [draw() for _ in range(6)], strictly(lambda x: x * draw(), max_traces=1)
    seed()
    assert [compiled(torch.ones((), dtype=torch.float64)) for _ in expected] == expected
    assert len(built) == 2


WEIGHT = torch.ones(())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -2 * x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * float(x.detach().numpy().sum()),
        lambda x: x * WEIGHT.item() * float(np.asarray(WEIGHT)),
        lambda x: x * len(x[x > 0]),
        lambda x: x * torch.equal(x, x.abs()),
        lambda x: x.masked_select(x > 0).repeat_interleave((x[x > 0] > 1) + 1),
        lambda x: torch.distributions.Normal(x, 2.0).log_prob(2 * x),
    ],
)
def test_reading_data(fn):
    compiled = strictly(fn)
    for x in (points().abs(), -points().abs(), points()):
        assert_as_eager(compiled, fn, x.requires_grad_())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum() * (2 if x.is_contiguous() else 3),
        lambda x: x.as_strided((3,), (1,)).sum(),
        lambda x: x.reshape(-1).mul_(2).sum() + x.sum(),
        lambda x: x.sum() * (type(x) is torch.Tensor and type(x.shape[0]) is int),
        lambda x: x.sum() * (1 + torch.compiler.is_compiling()),
    ],
)
def test_python_sees_what_eager_mode_shows(fn):
    compiled = strictly(fn)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, :2], lambda x: x[1:]):
        ours, theirs = (torch.arange(12.0).view(3, 4) for _ in range(2))
        torch.testing.assert_close((compiled(view(ours)), ours), (fn(view(theirs)), theirs))


def test_an_input_that_is_refilled_before_backward():
    compiled, w = strictly(lambda x, w: (x + w).tanh()), torch.ones(4, requires_grad=True)
    for _ in range(3):
        buffer, w.grad = np.linspace(-1, 1, 4, dtype="float32"), None
        expected = (torch.tensor(buffer) + w).cosh() ** -2
        y = compiled(torch.from_numpy(buffer), w)
        buffer.fill(5), w.data.mul_(2)
        y.sum().backward()
        torch.testing.assert_close(w.grad, expected)


def test_backward_and_grad_inside():
    model, x = network(), points()

    def fn(x):
        model.zero_grad()
        penalty(model, x).backward()
        return model[0].weight.grad.norm()

    torch.testing.assert_close(strictly(fn)(x), fn(x))


def test_set_up_on_the_first_call_is_no_obstacle():
    model, x = nn.Sequential(nn.LazyLinear(1, dtype=torch.float64)), points()
    compiled = strictly(model)
    torch.testing.assert_close(compiled(x), model(x))
    assert_as_eager(compiled, model, points(), parameters=model.parameters())


@pytest.mark.parametrize("strict", [False, True])
def test_a_mistake_raises_what_eager_mode_raises(strict):
    model = network()
    compiled = gg.compile(model, strict=strict, max_traces=1)
    for bad in (points(columns=3), points().float()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            compiled(bad)
    with pytest.raises(TypeError):
        compiled()
    assert_as_eager(compiled, model, points())


def test_under_no_grad_it_differentiates_whatever_else_it_does():
    model, x = network(), points()
    with torch.no_grad():
        value = strictly(lambda x: time.time() and penalty(model, x))(x)
    assert not value.requires_grad
    torch.testing.assert_close(value, penalty(model, x))


def test_strict_raises_only_where_tensor_work_runs_uncompiled():
    matrix, x = torch.eye(6, dtype=torch.float64).to_sparse(), points().requires_grad_()

    def fn(x):
        return torch.mm(matrix, x.sin())

    assert_as_eager(gg.compile(fn), fn, x)
    with pytest.raises(gg.errors.DerivativeError, match=r"not dense at .*test_function.py"):
        strictly(fn)(x)


def test_max_traces_counts_sequences_of_calls(built):
    compiled = strictly(lambda x, how: how(x), max_traces=2)
    for how, rows in itertools.product((torch.sin, torch.cos), (3, 4, 1, 5)):
        compiled(points(rows), how)
    with pytest.raises(gg.errors.DerivativeError, match="max_traces=2"):
        compiled(points(), torch.tan)


def test_a_derivative_of_a_given_output_says_what_to_move():
    x = points().requires_grad_()
    compiled = gg.compile(lambda x, y: slope(y, x).square().sum())
    torch.testing.assert_close(compiled(x, x.sin()), x.cos().square().sum())
    assert "Compute all that depends on that tensor inside" in compiled.explain(x, x.sin())


def test_points_made_from_other_points_compile():
    model, on = network(), points().requires_grad_()

    def fn(on, off):
        return slope(model(on), on).square().sum() + slope(model(off), off).square().sum()

    assert_as_eager(strictly(fn), fn, on, on + 0.1, parameters=model.parameters())


def test_the_names_of_its_arguments_can_be_read():
    assert inspect.getfullargspec(gg.compile(penalty)).args == ["model", "x"]


def test_a_complex_literal():
    a = torch.tensor(3.0, requires_grad=True)
    strictly(lambda x: (a + 1j * (a * x)).abs().square().sum())(torch.tensor([1.0, 2.0])).backward()
    assert a.grad.item() == pytest.approx(42)


def test_a_write_into_an_expanded_tensor_raises_as_in_eager_mode():
    with pytest.raises(RuntimeError, match="more than one element"):
        gg.compile(lambda a: a.clone()[:1].expand(3).add_(1))(torch.zeros(3))
