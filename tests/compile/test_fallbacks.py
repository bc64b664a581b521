"""What cannot be compiled runs eagerly, exactly once a call, with one warning."""

import datetime
import itertools
import logging
import random
import time
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.compile.helpers import assert_as_eager, network, penalty, points, strictly

pytestmark = pytest.mark.usefixtures("replayed")

CALLS = 0


def calls_with_one_warning(fn, *inputs, match, **options):
    compiled = gg.compile(fn, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [compiled(x) for x in inputs]
    (message,) = [str(warning.message) for warning in caught]
    assert match in message
    assert "test_fallbacks.py:" in message
    return results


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


def then_reads_data():
    seen = []
    return lambda x: (seen.append(1), x.item()), lambda: len(seen)


def array():
    counts = np.zeros(1)
    return lambda x: np.add(counts, 1, out=counts), lambda: counts[0]


def iterator():
    numbers = itertools.count()
    return lambda x: next(numbers), lambda: int(repr(numbers)[6:-1])


@pytest.mark.parametrize(
    "make",
    [
        counter,
        global_counter,
        attribute,
        entry,
        history,
        bound_method,
        then_reads_data,
        array,
        iterator,
    ],
)
def test_a_side_effect_happens_once_a_call(make):
    effect, count = make()
    total = torch.zeros(())

    def fn(x):
        total.add_(x)
        effect(x)
        return x * 2

    assert calls_with_one_warning(fn, *torch.ones(3), match="eagerly") == [2, 2, 2]
    assert count() == total == 3
    with pytest.raises(gg.errors.DerivativeError, match="cannot compile"):
        strictly(fn)(torch.ones(()))


def test_a_stored_tensor_is_real():
    state = SimpleNamespace(last=None)

    def fn(x):
        state.last = x * 2
        return x

    calls_with_one_warning(fn, torch.ones(()), torch.tensor(4.0), match="`state.last`")
    assert state.last == 8


def test_a_change_to_an_argument():
    batch = {"x": torch.ones(2), "y": torch.ones(2)}
    calls_with_one_warning(lambda batch: batch.pop("y") * batch["x"], batch, match="`batch")
    assert list(batch) == ["x"]


def test_printing(capsys):
    calls_with_one_warning(lambda x: print("step") or x, *torch.ones(2), match="prints")
    assert capsys.readouterr().out == "step\nstep\n"


def test_logging(caplog):
    log = logging.getLogger("a test")
    calls_with_one_warning(lambda x: log.warning("step") or x, *torch.ones(2), match="log")
    assert caplog.messages.count("step") == 2


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.randint(0, 10**6),
        lambda: np.random.rand(),
        lambda: GENERATOR.normal(),
    ],
)
def test_python_randomness_follows_its_seed(draw):
    def seed():
        random.seed(0)
        np.random.seed(0)
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state

    seed()
    expected = [draw() for _ in range(3)]
    seed()
    ones = torch.ones(3, dtype=torch.float64)
    assert calls_with_one_warning(lambda x: x * draw(), *ones, match="random") == expected


@pytest.mark.parametrize(
    ("fn", "match"),
    [
        (lambda x: x * time.time(), "clock"),
        (lambda x: x * datetime.datetime.now().microsecond, "clock"),
        (lambda x: x * np.random.default_rng().normal(), "random"),
        (lambda x: torch.manual_seed(0) and x, "random generator"),
        (lambda x: x.requires_grad_().sum().backward(), "backward()"),
        (lambda x: torch.distributions.Normal(x, 1, validate_args=False), "returns a Normal"),
    ],
)
def test_other_things_that_a_replay_would_miss(fn, match):
    calls_with_one_warning(fn, points(), points(), match=match)


WEIGHT = torch.ones(())


def guarded_read(x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -2 * x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0][0],
        lambda x: x * float(x.numpy().sum()),
        lambda x: x * WEIGHT.item(),
        lambda x: x * WEIGHT.tolist(),
        lambda x: x * float(np.asarray(WEIGHT)),
        lambda x: x * len(x[x > 0]),
        lambda x: x * torch.equal(x, x.abs()),
        guarded_read,
    ],
)
def test_reading_data(fn):
    inputs = points().abs(), -points().abs()
    results = calls_with_one_warning(fn, *inputs, match="data")
    torch.testing.assert_close(results, [fn(x) for x in inputs])


def test_a_distribution_that_checks_its_arguments():
    def density(x, **options):
        return torch.distributions.Normal(x, 2.0, **options).log_prob(2 * x)

    calls_with_one_warning(density, points(), match="validate_args=False")
    unchecked = partial(density, validate_args=False)
    assert_as_eager(strictly(unchecked), density, points())


def test_constants_can_be_read():
    def fn(x):
        table = torch.arange(4.0).flip(0)
        table[0] = torch.tensor(7.0)
        return x * table.tolist()[0] * table.numpy()[1] * table[2].item() * len(table[table > 1])

    assert_as_eager(strictly(fn), fn, points())


def test_a_number_that_keeps_changing():
    state = {"weight": 1.0}

    def changing():
        for weight in range(5):
            state["weight"] = float(weight)
            yield torch.ones(())

    compiled = gg.compile(lambda x: x * state["weight"], max_traces=2)
    with pytest.warns(
        UserWarning, match=r"`state\['weight'\]` keeps changing.*0-d tensor"
    ) as caught:
        assert [compiled(x).item() for x in changing()] == [0, 1, 2, 3, 4]
    assert len(caught) == 1


def test_a_refusal_holds_only_while_its_cause_does(replayed):
    state = {"verbose": True}
    compiled = gg.compile(lambda x: (state["verbose"] and x.item(), x * 2)[1])
    with pytest.warns(UserWarning, match="data"):
        compiled(torch.ones(()))
    state["verbose"] = False
    assert (compiled(torch.ones(())), len(replayed)) == (2, 1)


def test_set_up_on_the_first_call_is_no_obstacle(replayed):
    class Cached(nn.Module):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = x.detach().std()
            return x / self.scale

    model, x = nn.Sequential(Cached(), nn.LazyLinear(1, dtype=torch.float64)), points()
    compiled = strictly(model)
    torch.testing.assert_close(compiled(x), model[1](x / x.std()))
    assert_as_eager(compiled, model, points(), parameters=model.parameters())
    assert replayed


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_mistake_raises_what_eager_mode_raises(strict):
    model = network()
    compiled = gg.compile(model, strict=strict, max_traces=1)
    for bad in (points(columns=3), points().float()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            compiled(bad)
    with pytest.raises(TypeError):
        compiled()
    assert_as_eager(compiled, model, points())


def test_an_eager_fallback_under_no_grad_still_differentiates():
    model, x = network(), points()
    with torch.no_grad():
        (value,) = calls_with_one_warning(
            lambda x: time.time() and penalty(model, x), x, match="clock"
        )
    assert not value.requires_grad
    torch.testing.assert_close(value, penalty(model, x))


def test_a_sparse_tensor():
    matrix = torch.eye(6, dtype=torch.float64).to_sparse()
    x = points()
    torch.testing.assert_close(calls_with_one_warning(lambda x: matrix @ x, x, match="dense"), [x])
