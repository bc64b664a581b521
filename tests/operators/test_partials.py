import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradgrad as gg
from benchmarks.losses.rewritten import REWRITTEN
from benchmarks.losses.workloads import WORKLOADS
from tests.oracles import assert_trains_as, eager_and_compiled, tanh_network
from tests.taylor.oracle import assert_near, by_differences

WAVES = torch.tensor([[0.7, -1.1, 0.4], [0.3, 0.9, -1.2]], dtype=torch.float64)


def waves(x):
    """exp(k·x) for two vectors k, by a route on which nothing is linear."""
    phase = x @ WAVES.to(x.device).T
    half = (phase / 2).tanh()
    return (1 + half) / (1 - half)


summands = st.tuples(st.integers(-3, 3), st.sampled_from("uv"), st.text("xyt", max_size=4))


@settings(max_examples=60)
@given(st.lists(st.lists(summands, min_size=1, max_size=4), min_size=1, max_size=4), st.booleans())
def test_any_terms_against_a_closed_form(terms, attached):
    x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
    text = [" + ".join(f"{w} {u}{'_' * bool(by)}{by}" for w, u, by in term) for term in terms]
    with torch.set_grad_enabled(attached):
        results = gg.partials(waves, "x y t -> u v", text)(x)
    for term, got in zip(terms, results, strict=True):
        expected = 0
        for weight, name, letters in term:
            k = WAVES["uv".index(name)]
            expected += weight * math.prod(k["xyt".index(c)] for c in letters) * (x @ k).exp()
        assert_near(got, expected[:, None], 1e-11)


@pytest.mark.parametrize("attached", [True, False])
@pytest.mark.parametrize(
    "terms", ["x y t", "xx xy xt yy yt tt", "xxxxxxxx", "xxxxyyyy xxyyttxy", "x tx"]
)
def test_one_output_by_either_route(terms, attached, device):
    x = torch.randn(4, 3, dtype=torch.float64, device=device)
    names = [f"u_{letters}" for letters in terms.split()]
    with torch.set_grad_enabled(attached):
        results = gg.partials(lambda x: waves(x)[:, 0], "x y t -> u", names)(x)
    for letters, got in zip(terms.split(), results, strict=True):
        assert_near(
            got, math.prod(WAVES[0, "xyt".index(c)] for c in letters) * waves(x)[:, 0], 1e-9
        )


def test_a_gradient_in_many_dimensions_takes_one_reverse_pass():
    model, x = tanh_network(6, 4, 1), torch.randn(3, 6, dtype=torch.float64)
    with torch.profiler.profile() as profile:
        gg.partials(model, "a b c d e f -> u", [f"u_{c}" for c in "abcdef"])(x)
    assert sum(event.name == "aten::mm" for event in profile.events()) == 2


@pytest.mark.parametrize("shape", [(5,), (5, 1), (2, 5, 1)])
@pytest.mark.parametrize("terms", ["u_x, u_t", "u_x, u_t, u_xxt"])
def test_separate_inputs_and_extra_arguments(shape, terms):
    x, t, scale = torch.randn(3, *shape, dtype=torch.float64)

    def f(x, t, scale, *, power):
        return scale * x**power * t.exp()

    u = f(x, t, scale, power=3)
    got = gg.partials(f, "x, t -> u", terms)(x, t, scale, power=3)
    for a, b in zip(got, (3 * u / x, u, 6 * u / x**2), strict=False):
        assert_near(a, b, 1e-12)


def test_the_same_tensor_as_two_inputs():
    x = torch.randn(4, 1, requires_grad=True)
    u_x, u_t = gg.partials(lambda x, t: 2 * x + t**2, "x, t -> u", "u_x, u_t")(x, x)
    assert_near(u_x, torch.full((4, 1), 2.0))
    assert_near(u_t, 2 * x)


def test_columns_beside_a_separate_input_and_a_tuple_of_outputs():
    xy, t = torch.randn(4, 2), torch.randn(4, 1)
    terms = gg.partials(lambda p, t: (p[:, :1] * t, p[:, 1:] ** 2), "x y, t -> u, v", "u_xt + v_y")
    assert_near(terms(xy, t)[0], 1 + 2 * xy[:, 1:])


@pytest.mark.parametrize("functions_first", [True, False])
@pytest.mark.parametrize("functions", [1, 3, 5])
def test_a_deeponet(functions_first, functions):
    trunk, branch = tanh_network(2, 6, 4), tanh_network(7, 4)
    x, sensors = (torch.randn(shape, dtype=torch.float64) for shape in ((5, 2), (functions, 7)))

    def f(x, sensors):
        return branch(sensors) @ trunk(x).T if functions_first else trunk(x) @ branch(sensors).T

    expected = by_differences(lambda x: trunk(x) @ branch(sensors).T, x).unbind(-1)
    for got, wanted in zip(
        gg.partials(f, "x t -> u", "u_x, u_t")(x, sensors), expected, strict=True
    ):
        assert_near(got, wanted.T if functions_first else wanted)


def test_separable_inputs_of_different_lengths():
    x, t = torch.randn(3, 1), torch.randn(4, 1)
    u_x, u_xt = gg.partials(lambda x, t: x.sin() @ t.exp().T, "x, t -> u", "u_x, u_xt")(x, t)
    assert_near(u_x, x.cos() @ t.exp().T)
    assert_near(u_xt, u_x)


def test_each_result_is_an_ordinary_tensor_of_its_own():
    results = gg.partials(nn.Linear(2, 1), "x t -> u", "u_x, u_x, u_xx, u - u")(torch.randn(3, 2))
    expected = [result.detach() + 1 for result in results]
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.add_(1), wanted)


@pytest.mark.parametrize("name", REWRITTEN)
@eager_and_compiled
def test_the_rewritten_workloads_train_as_the_originals(name, prepare):
    workload = WORKLOADS[name]()
    workload.model.double()
    x = workload.args[0][:9].double()
    loss = prepare(REWRITTEN[name](workload))
    assert_trains_as(loss(x), workload.loss(x), workload.model.parameters(), 1e-11)


@pytest.mark.parametrize(
    ("signature", "inputs", "error", "message"),
    [
        ("x t -> u", [(4, 3)], ValueError, r"'x t' names 2 columns.*\(4, 3\)"),
        ("x t -> u", [(2,)], ValueError, r"batch of shape \(N, 2\)"),
        ("x -> u", [(4, 2)], ValueError, "names 1 column,"),
        ("x, t -> u", [(4, 2)], TypeError, "names 2 input tensors"),
        ("x t -> u v w", [(4, 2)], ValueError, r"names 3 outputs.*\(4, 2\)"),
        (None, [], TypeError, "strings"),
    ],
)
def test_shapes_that_do_not_match_the_signature(signature, inputs, error, message):
    with pytest.raises(error, match=rf"test_partials.py:\d+: .*{message}"):
        gg.partials(torch.sin, signature, "u_x")(*map(torch.randn, inputs))


def test_too_many_channels_are_refused_before_any_call():
    with pytest.raises(ValueError, match="limit of 512 channels"):
        gg.partials(torch.sin, " ".join("abcdefghijkl") + " -> u", "u_abcdefghijkl")
