import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad.errors import DerivativeError
from tests.oracles import assert_trains_as, input_gradient, tanh_network


class Cube(torch.autograd.Function):
    """An old-style Function, which `torch.func` rejects."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def points(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("shape", [(5, 1), (5,)])
def test_each_row_gets_its_own_gradient_and_trains(device, shape):
    model, x = tanh_network(3, 4, 1, device=device), points(5, 3, device=device)
    value, gradient = gg.value_and_grad(lambda x: model(x).view(shape))(x)
    assert_close(value, model(x).view(shape))
    assert_close(gradient, input_gradient(model, x))
    expected = input_gradient(model, x).square().sum() + model(x).sum()
    assert_trains_as(gradient.square().sum() + value.sum(), expected, model.parameters())


def test_pytrees_several_positions_keywords_and_aux():
    a, b, c = points(3), points(3), points(3)

    def f(tree, scale, c, *, power):
        return (scale * tree["a"] * tree["b"][0] * c**power).sum(), {"note": "hello", "c": 2 * c}

    tree = {"a": a, "b": [b, None]}
    (by_c, by_tree), aux = gg.grad(f, (-1, 0), has_aux=True)(tree, 3, c, power=2)
    assert_close(by_c, 6 * a * b * c)
    assert_close(by_tree, {"a": 3 * b * c**2, "b": [3 * a * c**2, None]})
    assert aux["note"] == "hello"
    assert_close(aux["c"], 2 * c)
    assert not aux["c"].requires_grad


def test_the_derivative_is_by_the_argument_not_by_the_same_tensor_elsewhere():
    x = points(3).requires_grad_()
    assert_close(gg.grad(lambda y: (x * y).sum())(x), x)
    assert_close(gg.grad(lambda a, b: (a * b**2).sum(), (0, 1))(x, x), (x**2, 2 * x**2))


def test_results_are_attached_only_to_what_requires_grad():
    x, k = points(3), points().requires_grad_()
    value, gradient = gg.value_and_grad(lambda x: x.sin().sum())(x)
    assert not value.requires_grad and not gradient.requires_grad
    value, gradient = gg.value_and_grad(lambda x: x.sin().sum() + k)(x)
    assert value.requires_grad and not gradient.requires_grad
    assert not x.requires_grad and k.grad is None
    gg.grad(lambda x: x.sin().sum())(k * x).sum().backward()
    assert_close(k.grad, -(x * (k * x).sin()).sum())


def test_detach_gives_a_constant_and_keeps_the_value_attached():
    k, x = torch.tensor(1.5, requires_grad=True), torch.tensor(2.0)
    value, gradient = gg.value_and_grad(lambda x: k * x**2, detach=True)(x)
    assert not gradient.requires_grad
    (value + gradient**2).backward()
    assert k.grad == 4


def test_a_function_that_writes_to_its_argument_leaves_the_callers_alone():
    x = torch.tensor([-1.0, 2.0])
    assert gg.grad(lambda x: x.mul_(3).relu_().sum())(x).tolist() == [0, 3]
    assert x.tolist() == [-1, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batched", [lambda f: f, torch.vmap], ids=["plain", "vmap"])
def test_without_gradients_it_is_the_same_value_detached(mode, batched):
    model, x = tanh_network(3, 4, 1), points(5, 3)
    with mode():
        x_here, scale = x.clone(), torch.full((1,), 2.0, dtype=torch.float64)
        value, gradient = batched(gg.value_and_grad(lambda x: scale * model(x)))(x_here)
        by_scale = gg.grad(lambda: (scale**2 * model(x_here)).sum(), wrt=scale)()
        by_model = gg.grad(lambda: model(x_here).sum(), wrt=model)()
        assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
        assert not torch.is_grad_enabled()
    assert not any(t.requires_grad for t in (value, gradient, by_scale, *by_model.values()))
    assert_close(gradient, 2 * input_gradient(model, x))
    assert_close(by_scale, 4 * model(x).sum(0))
    assert by_model["2.bias"] == 5


def test_a_derivative_that_is_truly_zero_is_zeros():
    x = points(3)
    assert_close(gg.grad(lambda x: torch.tensor(1.0))(x), torch.zeros_like(x))
    assert gg.grad(gg.grad(gg.grad(lambda s: 3 * s)))(points()) == 0
    assert_close(torch.vmap(gg.grad(lambda s: torch.tensor(1.0)))(x), torch.zeros_like(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: Cube.apply(x).sum(),
        lambda x: checkpoint(lambda x: x * x * x, x, use_reentrant=False).sum(),
    ],
    ids=["old-style Function", "checkpoint"],
)
def test_what_torch_func_rejects(f):
    x, k = points(3), points().requires_grad_()
    loss = gg.grad(lambda x: k * f(x))(x).square().sum()
    assert_trains_as(loss, (3 * k * x**2).square().sum(), [k])


def test_a_tangent_of_forward_ad_passes_through():
    x, v = points(3), points(3)
    with forward_ad.dual_level():
        gradient = gg.grad(lambda x: x.sin().sum())(forward_ad.make_dual(x, v))
        assert_close(forward_ad.unpack_dual(gradient).tangent, -x.sin() * v)


def test_per_sample_gradients_through_functional_call():
    model, x = tanh_network(3, 4, 1), points(5, 3)
    of_weights = gg.grad(lambda weights, x: functional_call(model, weights, x))
    got = torch.vmap(of_weights, (None, 0))(dict(model.named_parameters()), x)
    by_closure = torch.vmap(gg.grad(model, wrt=model))(x)
    for row in range(5):
        expected = torch.autograd.grad(model(x[row]), list(model.parameters()))
        assert_close([g[row] for g in got.values()], expected)
    assert_close(by_closure, got)
    assert_trains_as(*(g["0.weight"].square().sum() for g in (by_closure, got)), model.parameters())


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(3, 1)
        self.slope = gg.grad(self.energy)

    by_method = gg.grad(lambda self, x: self.energy(x), 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_module_differentiates_the_copy(duplicate):
    model, x = duplicate(Potential()), torch.randn(3)
    nn.init.constant_(model.energy.weight, 7.0)
    assert model.slope(x).tolist() == model.by_method(x).tolist() == [7, 7, 7]


class TestWrt:
    def test_each_form(self):
        layer, x = nn.Linear(3, 1).double(), points(3)
        weight, bias = x[None], torch.ones(1, dtype=torch.float64)
        f = lambda: layer(x).sum()  # noqa: E731
        assert_close(gg.grad(f, wrt=layer.weight)(), weight)
        assert_close(gg.grad(f, wrt=layer)(), {"weight": weight, "bias": bias})
        assert_close(gg.grad(f, wrt={"b": [layer.bias]})(), {"b": [bias]})
        from_generator = gg.grad(f, wrt=layer.parameters())
        for _ in range(2):
            assert isinstance(from_generator(), tuple)
            assert_close(from_generator(), (weight, bias))
        assert layer.weight.grad is None

    def test_follows_earlier_history_and_custom_functions(self):
        k = points().requires_grad_()
        earlier = k.sin()
        gradient = gg.grad(lambda: earlier * Cube.apply(k), wrt=k)()
        assert_trains_as(gradient, k.cos() * k**3 + 3 * k.sin() * k**2, [k])

    def test_a_frozen_tensor_gets_its_gradient_and_stays_frozen(self):
        x, k = points(3), points().requires_grad_()
        gradient = gg.grad(lambda: (k * x**2).sum(), wrt=x)()
        assert_trains_as(gradient.sum(), (2 * k * x).sum(), [k])
        gradient.sum().backward()
        assert not x.requires_grad and x.grad is None

    def test_zero_is_told_from_unreached(self):
        model, x = tanh_network(3, 4, 1), points(5, 3)
        penalty = lambda: gg.grad(model)(x).square().sum()  # noqa: E731
        assert gg.grad(penalty, wrt=model[2].bias)() == 0
        used, unused = gg.grad(penalty, wrt=[model[0].bias, points(2)])()
        assert used.any() and not unused.any()
        with pytest.raises(DerivativeError, match="reaches none"):
            gg.grad(penalty, wrt=model[0].weight[0])()

    def test_inside_func_grad(self):
        x, k = points(3), points().requires_grad_()
        by_x = torch.func.grad(lambda x: gg.grad(lambda: x.sin().sum(), wrt=x)().sum())(x)
        by_k = torch.func.grad(lambda x: gg.grad(lambda: (k * x).sin().sum(), wrt=k)())(x)
        assert_close(by_x, -x.sin())
        assert_close(by_k, (k * x).cos() - k * x * (k * x).sin())

    def test_history_that_vmap_cannot_follow_is_refused(self):
        k = points().requires_grad_()
        earlier = k.sin()
        with pytest.raises(DerivativeError, match="before the call"):
            torch.vmap(gg.grad(lambda x: earlier * k * x, wrt=k))(points(3))


class TestRerooting:
    @pytest.mark.parametrize(
        "reroot",
        [
            lambda x: x.detach().requires_grad_(),
            lambda x: x.clone().detach().requires_grad_(True),
            lambda x: (2 * x).detach().clone().float().requires_grad_(),
            lambda x: x.data.requires_grad_(),
            lambda x: (torch.ones(3) + x.detach()).requires_grad_(),
            lambda x: torch.no_grad()(lambda: x + 1)().requires_grad_(),
            lambda x: setattr(x.detach(), "requires_grad", True),
            lambda x: torch.detach(input=x).requires_grad_(),
            lambda x: x.clone().detach_().requires_grad_(),
            lambda x: torch.ones(1).new_tensor(x).requires_grad_(),
            lambda x: torch.cat([torch.ones_like(x), x.detach()]).requires_grad_(),
            lambda x: x.detach().unbind()[0].requires_grad_(),
            lambda x: torch.mul(2, x.detach()).requires_grad_(),
            lambda x: torch.no_grad()(lambda: torch.ones(3) + x)().requires_grad_(),
        ],
    )
    @pytest.mark.parametrize("batched", [lambda f: f, torch.vmap], ids=["plain", "vmap"])
    def test_is_refused_by_line(self, reroot, batched):
        line = inspect.getsourcelines(reroot)[1]
        with pytest.raises(DerivativeError, match=f"test_gradients.py:{line} re-roots"):
            batched(gg.grad(lambda x: reroot(x).sum()))(points(2, 3))

    def test_a_leaf_made_by_a_constructor_is_refused_where_it_is_used(self):
        for wrap in (nn.Parameter, lambda x: torch.autograd.Variable(x, requires_grad=True)):
            with pytest.raises(DerivativeError, match="re-roots"):
                gg.grad(lambda x, wrap=wrap: wrap(x.data).sum())(points(3))

    def test_a_leaf_that_is_filled_with_the_argument_is_refused(self):
        def f(x):
            leaf = torch.empty(3)
            leaf[:] = x.detach()
            return leaf.requires_grad_().sum()

        with pytest.raises(DerivativeError, match="re-roots"):
            gg.grad(f)(points(3))

    def test_what_hides_nothing_is_allowed(self):
        x, other = points(3), points(3).requires_grad_()

        def f(x):
            x.requires_grad = True
            x.requires_grad_()
            other.detach().requires_grad_()
            torch.zeros_like(x.detach()).requires_grad_()
            gg.stop_gradient(x).requires_grad_().sum()
            torch.zeros(3).type_as(x.detach()).requires_grad_()
            x.detach().new_tensor([1.0]).requires_grad_()
            torch.zeros(3)[x.detach().argsort()].requires_grad_()
            return (x * gg.grad(lambda y: y.sin().sum())(x.detach())).sum()

        assert_close(gg.grad(f)(x), x.cos())


@pytest.mark.parametrize(
    "f", [lambda x: x, lambda x: x.sum(0), lambda x: (x.sum(), x.sum()), lambda x: x[:, :1, None]]
)
def test_several_outputs_are_refused(f):
    with pytest.raises(DerivativeError, match=r"test_gradients.py.*jacobian.*\.sum\(\)"):
        gg.grad(f)(points(5, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x - x.mean(0)).square().sum(1),
        lambda x: x.roll(1, 0)[:, :1],
        lambda x: x.sum(0),
        nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1)).double(),
    ],
    ids=["centred", "rolled", "columns", "batch norm"],
)
def test_a_model_that_mixes_rows_is_refused(f):
    x = points(3, 3)
    for call in (gg.grad(f), gg.grad(f, wrt=x), lambda x: torch.vmap(gg.grad(f))(x[None])):
        with pytest.raises(DerivativeError, match=r"mixes.*jacobian.*\.sum\(\)"):
            call(x)


def test_rows_of_several_arguments():
    x, t = points(3, 2), points(3)
    by_x, by_t = gg.grad(lambda x, t: x.square().sum(1) * t, (0, 1))(x, t)
    assert_close((by_x, by_t), (2 * x * t[:, None], x.square().sum(1)))
    with pytest.raises(DerivativeError, match="mixes"):
        gg.grad(torch.mv, (0, 1))(points(3, 3), t)


def test_a_vector_of_a_vector_is_not_taken_for_rows():
    with pytest.raises(DerivativeError, match="jacobian"):
        gg.grad(torch.sin)(points(5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gg.grad(x), TypeError, "takes a function"),
        (lambda x: gg.grad(torch.sum)(x.long()), TypeError, "floating-point"),
        (lambda x: gg.grad(torch.sum)(1.0), TypeError, "torch.tensor"),
        (lambda x: gg.grad(torch.sum)(nn.Tanh()), TypeError, "wrt=module"),
        (lambda x: gg.grad(torch.sum, x), TypeError, "wrt="),
        (lambda x: gg.grad(torch.sum, 1)(x), ValueError, "1 positional"),
        (lambda x: gg.grad(torch.sum, (0, -1))(x), ValueError, "repeats"),
        (lambda x: gg.grad(torch.sum, 1, wrt=x), ValueError, "not both"),
        (lambda x: gg.grad(torch.sum, wrt=[])(x), ValueError, "no tensor"),
        (lambda x: gg.grad(torch.sum, has_aux=True)(x), TypeError, "value, aux"),
        (lambda x: gg.grad(lambda x: x.sum().item())(x), TypeError, "of type float"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(points(3))


def test_an_error_in_f_leaves_everything_as_it_was():
    x = points(3)
    with torch.no_grad():
        with pytest.raises(ZeroDivisionError):
            gg.grad(lambda: 1 / 0, wrt=x)()
        assert not torch.is_grad_enabled()
    assert not x.requires_grad
    assert not torch.overrides.has_torch_function((x,))
