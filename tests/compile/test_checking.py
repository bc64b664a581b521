"""Each new program is compared with eager mode once."""

import pytest
import torch

import gradgrad as gg
from gradgrad._backend import backends
from gradgrad._backend.lower.rules import RULES
from gradgrad._compile.checking import difference
from tests.compile.helpers import assert_trains_alike, network, penalty, points, slope

DROPPED = "has dropped the program"


def test_a_float32_step_in_a_float64_loss_is_no_alarm():
    x = points(50, 9).requires_grad_()
    weighted = lambda x: x * torch.arange(450.0).view_as(x).cos()  # noqa: E731
    torch.testing.assert_close(gg.compile(weighted, strict=True)(x), weighted(x), rtol=1e-6, atol=0)


def planted(monkeypatch, spoil):
    """Every program that is built gives `spoil(its results)`."""
    build = backends.build

    def spoilt(graph, **options):
        program = build(graph, **options)
        return lambda inputs, sizes: spoil([*program(inputs, sizes)])

    monkeypatch.setattr(backends, "build", spoilt)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda results: [results[0] * 1.01, *results[1:]],
        lambda results: [*results[:-1], results[-1] * 0],
        lambda results: [*results[:-1], results[-1] * torch.nan],
    ],
    ids=["value", "gradient", "finiteness"],
)
def test_a_wrong_program_is_dropped_with_one_warning(spoil, built, monkeypatch):
    planted(monkeypatch, spoil)
    with pytest.warns(RuntimeWarning, match=DROPPED) as caught:
        report = assert_trains_alike(lambda model, step: penalty(model, points()), steps=5)
    assert len(caught) == 1
    assert "0 of 5" in report and "differs from eager mode" in report


def test_so_is_a_wrong_backward_pass_of_a_compiled_function(built, monkeypatch):
    signs = iter([1, -1])
    planted(monkeypatch, lambda results: [results[0] * next(signs)])
    y = gg.compile(lambda x: x.sin() * 2)(x := points().requires_grad_())
    with pytest.warns(RuntimeWarning, match=DROPPED):
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())


def test_a_wrong_lowering(built, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(RULES, "aten.mean.default", RULES["aten.sum.default"])
    with pytest.warns(RuntimeWarning, match=DROPPED):
        assert_trains_alike(lambda model, step: penalty(model, points()))


def test_a_wrong_taylor_rule(built, monkeypatch):
    def loss(model, step):
        x = points().requires_grad_()
        first = slope(slope(model(x), x)[:, 0], x)
        return slope(first[:, 0], x)[:, 0].square().mean()

    monkeypatch.setattr("gradgrad._taylor.elementwise._tanh_polynomial", lambda k: (1,) * k)
    with pytest.warns(RuntimeWarning, match=DROPPED):
        assert_trains_alike(loss)


@pytest.mark.parametrize(
    ("ours", "eagers"),
    [
        (lambda x: x.sum() * 0, lambda x: (x + 1e4).sum() - 1e4 * len(x) - x.sum()),
        (lambda x: (x > 1).float(), lambda x: (x >= 1).float()),
    ],
    ids=["cancellation", "kink"],
)
def test_rounding_that_a_function_magnifies_is_no_difference(ours, eagers):
    x = torch.linspace(1, 2, 999)
    assert not torch.equal(ours(x), eagers(x))
    assert difference([ours(x)], lambda given: [eagers(*given)], [x]) is None


def test_a_gradient_that_should_be_none_is_a_difference():
    x = torch.ones(3)
    assert difference([x * 0], lambda given: [None], [x]) is not None


def test_the_check_draws_nothing_and_writes_nothing(built):
    def run(prepare):
        torch.manual_seed(0)
        model = network(torch.nn.BatchNorm1d(5), torch.nn.Dropout())
        prepare(lambda x: penalty(model, x))(points()).backward()
        return model.state_dict(), torch.rand(1)

    torch.testing.assert_close(run(gg.compile), run(gg.higher_order()))


def test_explain_says_when_it_was_left_out_for_memory(built, monkeypatch):
    monkeypatch.setattr("gradgrad._compile.stages._MOST_CHECKED_BYTES", 100)
    model = network()
    assert "was not checked" in gg.compile(lambda x: penalty(model, x)).explain(points())
