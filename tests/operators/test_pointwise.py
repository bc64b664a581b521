import math

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import gradgrad as gg
from tests.oracles import assert_gradient_is_slope, eager_and_compiled, tanh_network
from tests.taylor.oracle import assert_near, assert_taylor_is_right, by_differences


def points(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def flat(result):
    return torch.cat([t.flatten(1) for t in result], 1) if isinstance(result, tuple) else result


# Each applies to a field from three coordinates to three components.
OPERATORS = {
    "jacobian": gg.jacobian,
    "hessian": gg.hessian,
    "laplacian": gg.laplacian,
    "divergence": gg.divergence,
    "curl": gg.curl,
    "partials": lambda f: lambda x: flat(gg.partials(f, "x y t -> u", "u_t - u_xxy, u_x")(x)),
    "taylor": lambda f: lambda x: flat(gg.taylor(f, x, torch.ones_like(x), 3)[1:]),
}
every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = self.largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += 1
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_taylor_against_a_closed_form(device):
    x, v = points(2, 5, device=device)
    for k, got in enumerate(gg.taylor(lambda x: (2 * x).sin(), x, v, 16)):
        assert_near(got, (2 * v) ** k * (2 * x + k * math.pi / 2).sin(), 1e-12)


def test_taylor_of_a_network_to_order_eight(device):
    x, v = points(2, 4, 2, device=device)
    assert_taylor_is_right(tanh_network(2, 6, 6, 2, device=device), x, v, 8)


def test_taylor_takes_pytrees_numbers_and_mixed_rows():
    x, v = {"a": points(), "b": points(3)}, {"a": points(), "b": points(3)}
    value, first, second, third = gg.taylor(lambda p: [p["a"] * p["b"].sum(), "tag"], x, v, 3)
    assert value[1] == "tag"
    assert_near(first[0], v["a"] * x["b"].sum() + x["a"] * v["b"].sum())
    assert_near(second[0], 2 * v["a"] * v["b"].sum())
    assert third[0] == 0
    assert len(gg.taylor(torch.sin, x["b"], v["b"], 0)) == 1


def test_taylor_is_differentiable_in_the_point_and_the_direction():
    gg.check_derivatives(lambda x, v: gg.taylor(torch.tanh, x, v, 3)[3], points(2, 3).unbind(), 2)


def test_the_cost_of_an_order_is_polynomial():
    model, (x, v) = tanh_network(2, 4, 4, 1), points(2, 3, 2)
    calls = {}
    for order in (4, 8, 16):
        with Counting() as counting:
            gg.taylor(model, x, v, order)
        calls[order] = counting.calls
    assert calls[16] < 8 * calls[8] < 64 * calls[4]


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ((), ()),
        ((1,), (1,)),
        ((2,), (3,)),
        ((4,), ()),
        ((4,), (2,)),
        ((2, 4), (3, 3)),
        ((2, 2), (1, 2)),
    ],
)
def test_shapes_and_values_in_either_mode(inner, outer, device):
    model = tanh_network(math.prod(inner), 5, math.prod(outer), device=device)
    x = points(3, *inner, device=device)

    def f(x):
        return model(x.reshape(3, -1)).reshape(3, *outer)

    assert_near(gg.jacobian(f)(x), by_differences(f, x))
    second = by_differences(gg.jacobian(f), x)
    assert_near(gg.hessian(f)(x), second)
    trace = second.reshape(3, *outer, math.prod(inner), -1).diagonal(0, -2, -1).sum(-1)
    assert_near(gg.laplacian(f)(x), trace)
    with torch.no_grad():
        assert_near(gg.hessian(f)(x), second)


@pytest.mark.parametrize("dims", [(0, 2), [-1], 1, range(3), torch.tensor([2, 1])])
def test_laplacian_over_some_coordinates(dims):
    model, x = tanh_network(3, 5, 2), points(4, 3)
    value, slopes, got = gg.laplacian(model, dims=dims, full=True)(x)
    diagonal = by_differences(gg.jacobian(model), x).diagonal(0, -2, -1)
    assert_near(got, diagonal[..., torch.as_tensor(dims).view(-1)].sum(-1))
    assert_near(slopes, by_differences(model, x))
    assert torch.equal(value, model(x))


def test_divergence_and_curl(device):
    x = points(4, 3, device=device)
    field, plane = tanh_network(3, 5, 3, device=device), tanh_network(3, 5, 2, device=device)
    j, k = by_differences(field, x), by_differences(plane, x)
    assert_near(gg.divergence(field)(x), j.diagonal(0, 1, 2).sum(1))
    assert_near(gg.divergence(field, dims=(0, 2))(x), j[:, 0, 0] + j[:, 2, 2])
    assert_near(gg.divergence(plane, dims=(2, 1))(x), k[:, 0, 2] + k[:, 1, 1])
    spin = torch.stack(
        [j[:, 2, 1] - j[:, 1, 2], j[:, 0, 2] - j[:, 2, 0], j[:, 1, 0] - j[:, 0, 1]], 1
    )
    assert_near(gg.curl(field)(x), spin)
    with torch.no_grad():
        square = points(4, 2, 2, device=device)
        assert_near(gg.divergence(torch.sin)(square), square.cos().sum((1, 2)))
    swirl = gg.curl(lambda p: torch.stack([-(p[:, 1] ** 3), p[:, 0]], 1))(x[:, :2])
    assert_near(swirl, 1 + 3 * x[:, 1] ** 2)


def test_a_large_batch_takes_its_directions_in_groups():
    x = points(3000, 5)
    assert_near(gg.jacobian(torch.sin)(x), x.cos().diag_embed(), 1e-14)
    assert_near(gg.divergence(torch.sin)(x), x.cos().sum(1), 1e-14)


def test_operators_nest():
    field, x = tanh_network(3, 5, 5, 3), points(4, 3)

    def potential(x):
        return field(x)[:, 0]

    assert gg.divergence(gg.curl(field))(x).abs().max() < 1e-14
    assert gg.curl(gg.grad(potential))(x).abs().max() < 1e-14
    laplacian = gg.laplacian(potential)
    assert_near(gg.divergence(gg.grad(potential))(x), laplacian(x), 1e-12)
    assert_near(gg.grad(laplacian)(x), by_differences(laplacian, x))
    twice = by_differences(gg.grad(laplacian), x).diagonal(0, 1, 2).sum(1)
    assert_near(gg.laplacian(laplacian)(x), twice)
    curl_curl = gg.grad(gg.divergence(field))(x) - gg.laplacian(field)(x)
    assert_near(gg.curl(gg.curl(field))(x), curl_curl, 1e-12)


def test_a_function_that_calls_autograd_itself():
    model, x = tanh_network(2, 5, 1), points(4, 2)

    def force(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    assert_near(gg.laplacian(force)(x), by_differences(gg.laplacian(model), x)[:, 0])


@every_operator
@eager_and_compiled
def test_a_loss_on_the_result_trains(operator, prepare, device):
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))
    model, x = model.to(device, torch.float64), points(6, 3, device=device)
    loss = prepare(lambda x: operator(model)(x).square().mean())
    assert_near(loss(x), operator(model)(x).square().mean(), 1e-12)
    assert_gradient_is_slope(lambda: loss(x), model.parameters())


@every_operator
def test_a_new_number_of_rows_needs_no_new_trace(operator):
    model = tanh_network(3, 5, 3)
    loss = gg.compile(lambda x: operator(model)(x).square().mean(), strict=True, max_traces=1)
    for x in (points(rows, 3) for rows in (5, 3, 41)):
        assert_near(loss(x), operator(model)(x).square().mean(), 1e-12)


@every_operator
def test_grad_modes_and_side_effects(operator):
    model, x = tanh_network(3, 5, 3), points(4, 3)
    before, expected = x.clone(), operator(model)(x)
    assert expected.requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got = operator(model)(x.clone())
        assert not got.requires_grad
        assert_near(got, expected, 1e-14)
    assert_near(operator(lambda x: model(x.mul_(2) / 2))(x), expected, 1e-14)
    assert torch.equal(x, before)
    assert not x.requires_grad
    assert all(p.grad is None for p in model.parameters())
    assert not operator(model.requires_grad_(False))(x).requires_grad
    assert operator(model)(x.requires_grad_()).requires_grad


@every_operator
def test_under_function_transforms(operator):
    model, xs = tanh_network(3, 5, 3), points(2, 4, 3)

    def f(weights, x):
        return operator(lambda x: functional_call(model, weights, x).cumprod(1))(x)

    weights = dict(model.named_parameters())
    assert_near(
        torch.vmap(f, (None, 0))(weights, xs), torch.stack([f(weights, x) for x in xs]), 1e-13
    )
    got = torch.func.grad(lambda w: f(w, xs[0]).square().sum())(weights)
    f(weights, xs[0]).square().sum().backward()
    assert_near(got["0.weight"], weights["0.weight"].grad, 1e-12)


@every_operator
def test_a_zero_derivative_is_zeros(operator):
    model, x = tanh_network(3, 5, 3), points(4, 3)
    for f in (lambda x: model(gg.stop_gradient(x)), torch.ones_like):
        assert torch.equal(operator(f)(x), torch.zeros_like(operator(model)(x)))


def test_a_loss_that_is_zero_everywhere_still_has_a_backward():
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    gg.laplacian(model)(torch.randn(3, 2)).sum().backward()
    assert not model[0].weight.grad.any()


@every_operator
@pytest.mark.parametrize("rows", [0, 1])
def test_tiny_batches(operator, rows):
    model, x = tanh_network(3, 5, 3), points(3, 3)
    assert_near(operator(model)(x[:rows]), operator(model)(x)[:rows], 1e-14)


@every_operator
def test_rerooting_is_refused(operator):
    with pytest.raises(gg.errors.DerivativeError, match=r"test_pointwise.py:\d+ re-roots"):
        operator(lambda x: x.detach().requires_grad_().sin())(points(2, 3))


def test_one_evaluation_and_one_draw():
    calls = []

    def f(x, scale, *, shift):
        calls.append(x)
        return nn.functional.dropout((scale * x + shift).exp(), 0.5)

    value, slopes, laplacian = gg.laplacian(f, full=True)(points(20, 3), 3, shift=1)
    assert len(calls) == 1
    assert_near(slopes.sum(2), 3 * value, 1e-14)
    assert_near(laplacian, 9 * value, 1e-14)


def test_a_tensor_that_f_closes_over_is_held_still():
    x = points(4, 2).requires_grad_()
    assert_near(gg.laplacian(lambda p: p**2 * x)(x), 2 * x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype):
    model, x = tanh_network(3, 8, 1).float(), torch.randn(5, 3)
    expected = gg.laplacian(model)(x)
    with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
        got = gg.laplacian(model)(x)
    assert got.dtype == dtype
    assert_near(got.float(), expected, 1e-2)


@pytest.mark.parametrize("operator", [gg.laplacian, gg.divergence])
@pytest.mark.parametrize("dims", [None, (0, 2)])
@eager_and_compiled
def test_samples_give_an_unbiased_estimate(operator, dims, prepare):
    model, x = tanh_network(3, 5, 3), points(1, 3)
    estimates = prepare(operator(model, dims=dims, samples=2))(x.repeat(4000, 1)).detach()
    error = (estimates.mean(0) - operator(model, dims=dims)(x)[0]).abs()
    assert (error < 4 * estimates.std(0) / 4000**0.5).all()


def test_samples_follow_the_generator_and_cost_no_square_of_the_dimension():
    model, x = tanh_network(300, 2, 1), points(3, 300)
    state = torch.get_rng_state()

    def estimate(seed):
        return gg.laplacian(model, samples=2, generator=torch.Generator().manual_seed(seed))(x)

    with Counting() as counting:
        assert torch.equal(estimate(1), estimate(1))
    assert not torch.equal(estimate(1), estimate(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert counting.largest <= 2 * x.numel()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gg.jacobian(x), TypeError, "function"),
        (lambda x: gg.jacobian(torch.sin)(x.long()), TypeError, "floating-point"),
        (lambda x: gg.jacobian(torch.sin)(x.tolist()), TypeError, "must be a tensor"),
        (lambda x: gg.jacobian(torch.sin)(x[0, 0]), ValueError, r"x\[None\]"),
        (lambda x: gg.hessian(torch.sum)(x), ValueError, "a row for each row"),
        (lambda x: gg.hessian(lambda x: (x, x))(x), TypeError, "output of f must be a tensor"),
        (lambda x: gg.laplacian(torch.sin, dims=[3])(x), ValueError, "out of range"),
        (lambda x: gg.laplacian(torch.sin, dims=[2, -1])(x), ValueError, "twice"),
        (lambda x: gg.laplacian(torch.sin, dims=[]), ValueError, "empty"),
        (lambda x: gg.laplacian(torch.sin, dims=[0.5]), TypeError, "integer"),
        (lambda x: gg.laplacian(torch.sin, samples=0), ValueError, "at least 1"),
        (lambda x: gg.laplacian(torch.sin, samples=1, generator=0), TypeError, "Generator"),
        (lambda x: gg.divergence(lambda x: x[:, :2])(x), ValueError, "2 components for 3"),
        (lambda x: gg.curl(lambda x: x[:, :2])(x), ValueError, r"\(3,\) gives \(2,\)"),
        (lambda x: gg.taylor(torch.sin, x, x[0], 2), ValueError, "shape"),
        (lambda x: gg.taylor(torch.sin, x, x, -1), ValueError, "at least 0"),
        (lambda x: gg.taylor(torch.sin, x, x, 2.0), TypeError, "integer"),
        (lambda x: gg.taylor(torch.sin, x, x, 10**9), ValueError, "limit of 16"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=rf"test_pointwise.py:\d+: .*{message}"):
        call(points(4, 3))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("rows", [3_000, 5_000])
def test_many_rows_take_their_directions_a_few_at_a_time(rows):
    weight = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)
    x = torch.randn(rows, 5, dtype=torch.float64)
    exact = (x @ weight.T).cos()[:, :, None] * weight
    found = gg.jacobian(lambda x: (x @ weight.T).sin())(x)
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(j.sum(), weight) for j in (found, exact)))
    torch.testing.assert_close(gg.jacobian(lambda x: x @ weight.T)(x), weight.expand(rows, 5, 5))
    torch.testing.assert_close(gg.divergence(lambda x: 2 * x)(x), torch.full_like(x[:, 0], 10))
    assert not gg.jacobian(torch.floor)(x).any()
