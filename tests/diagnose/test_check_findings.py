"""Each kind of finding: it is made, it points at the right line, and its cure works."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional

import gradgrad as gg
from tests.diagnose.cases import (
    Apply,
    SineInNumpy,
    SineOnce,
    SineWithWrongSlope,
    SwishSavingSigmoid,
    assert_sound,
    curvature_loss,
    d,
    mlp,
    only_finding,
    points,
    slope_loss,
)

pytestmark = pytest.mark.usefixtures("check_both_ways")


class TestWrongDerivative:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_layer_norm_at_order_3(self, dtype, device):
        model = mlp(nn.LayerNorm(6), nn.Tanh()).to(device, dtype)

        def loss(x):
            x = x.detach().requires_grad_()
            u = model(x)
            return d(d(u, x), x).square().mean()

        x = torch.randn(9, 2, dtype=dtype, device=device)
        finding = only_finding(gg.check(loss, x), "wrong_derivative", "u = model(x)")
        assert finding.where.endswith(", in model.1 (LayerNorm)")
        assert "order 3 of `layer_norm`" in finding.message
        assert "with gg.higher_order():" in finding.message
        assert_sound(gg.check(gg.higher_order()(loss), x))
        with gg.higher_order():
            assert_sound(gg.check(loss, x))

    def test_among_dropout_kinks_and_stop_gradients(self):
        model = mlp(nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())

        def loss(x):
            return curvature_loss(model)(x) * model(x).detach().exp().mean()

        assert "model.4" in only_finding(gg.check(loss, points()), "wrong_derivative").where

    def test_in_a_small_term(self):
        model = mlp(nn.LayerNorm(6), nn.Tanh())
        report = gg.check(
            lambda x: model(x).square().mean() + 1e-3 * curvature_loss(model)(x), points()
        )
        only_finding(report, "wrong_derivative")

    def test_first_operator_comes_first(self):
        model = mlp(nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())
        report = gg.check(curvature_loss(model), points())
        assert [f.where.partition(", in ")[2] for f in report.findings] == [
            "f.1 (LayerNorm)",
            "f.4 (LayerNorm)",
        ]

    def test_under_torch_func(self):
        model = mlp(nn.LayerNorm(6), nn.Tanh())
        report = gg.check(
            lambda x: torch.vmap(torch.func.hessian(model))(x).square().mean(), points()
        )
        assert "LayerNorm" in only_finding(report, "wrong_derivative").where

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_inside_torchscript(self):
        model = torch.jit.script(mlp(nn.LayerNorm(6), nn.Tanh()))
        report = gg.check(curvature_loss(model), points())
        assert "layer_norm" in only_finding(report, "wrong_derivative").message

    def test_function_that_saves_an_intermediate(self):
        model = mlp(Apply(SwishSavingSigmoid))
        finding = only_finding(
            gg.check(slope_loss(model), points()), "wrong_derivative", ".apply(x)"
        )
        assert "order 2 of the custom Function `SwishSavingSigmoid`" in finding.message
        assert "gg.register(SwishSavingSigmoid" in finding.message

    def test_function_whose_backward_has_no_graph_at_all(self):
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.slope = x.exp()
                return x.exp()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.slope

        w = torch.randn(3, requires_grad=True)
        for loss in (lambda: d(Exp.apply(w), w).sum(), lambda: (d(Exp.apply(w), w) * w).sum()):
            assert "`Exp`" in only_finding(gg.check(loss), "wrong_derivative").message

    def test_function_with_a_wrong_backward(self):
        model = mlp(Apply(SineWithWrongSlope))
        report = gg.check(lambda x: model(x).square().mean(), points())
        assert "order 1" in only_finding(report, "wrong_derivative", ".apply(x)").message

    def test_function_before_any_weight_makes_the_loss_itself_wrong(self):
        model = nn.Sequential(Apply(SwishSavingSigmoid), mlp())

        def loss(order, x):
            return order(model)(x.detach().requires_grad_())

        only_finding(gg.check(loss, curvature_loss, points()), "wrong_derivative", ".apply(x)")
        only_finding(gg.check(curvature_loss(model), points()), "wrong_derivative", ".apply(x)")
        assert_sound(gg.check(loss, slope_loss, points()))


class TestNotDifferentiable:
    def test_fused_attention(self):
        block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        x = torch.randn(2, 3, 4, requires_grad=True)

        def loss(x):
            return d(block(x)[..., 0], x).square().mean()

        finding = only_finding(gg.check(loss, x), "not_differentiable", "block(x)")
        assert "block.self_attn" in finding.where
        assert "with gg.higher_order():" in finding.message
        assert_sound(gg.check(gg.higher_order()(loss), x))

    def test_in_an_inner_derivative(self):
        model = mlp(nn.Hardsigmoid())
        report = gg.check(curvature_loss(model), points())
        assert "Hardsigmoid" in only_finding(report, "not_differentiable").where

    @pytest.mark.parametrize("function", [SineOnce, SineInNumpy])
    @pytest.mark.parametrize("place", ["middle", "end"])
    @pytest.mark.parametrize("block", [torch.enable_grad, gg.higher_order])
    def test_opaque_backward(self, function, place, block):
        model = mlp(Apply(function)) if place == "middle" else nn.Sequential(mlp(), Apply(function))
        report = gg.check(block()(slope_loss(model)), points())
        assert function.__name__ in only_finding(report, "not_differentiable", ".apply(x)").message

    @pytest.mark.parametrize("back", [torch.from_numpy, torch.tensor, torch.Tensor])
    def test_trip_through_numpy(self, back):
        model = mlp()

        def loss(x):
            u = model(x)
            array = u.detach().cpu().numpy()
            return (u + back(np.sin(array))).square().mean()

        only_finding(gg.check(loss, points()), "not_differentiable", ".numpy()")

    def test_trip_of_the_points_on_the_way_to_a_derivative(self):
        model = mlp()

        def loss(x):
            envelope = torch.from_numpy(np.sin(x.detach().numpy()))
            return d(envelope * model(x), x).square().mean()

        only_finding(gg.check(loss, points()), "not_differentiable", "envelope =")

    def test_trip_that_raises(self):
        model = mlp()
        report = gg.check(lambda x: torch.tensor(np.sin(model(x).numpy())).sum(), points())
        only_finding(report, "not_differentiable", ".numpy()")

    def test_refusal_of_an_operator(self):
        model = mlp()

        def energy(x):
            return model(x.detach().requires_grad_()).sum()

        report = gg.check(lambda x: gg.grad(energy)(x).sum(), points())
        assert "re-roots" in only_finding(report, "not_differentiable", "x.detach()").message


class TestInertTerm:
    @pytest.mark.parametrize(
        "use",
        [
            lambda u, slope: u.square().mean() + 10 * (slope.norm(dim=1) - 1).square().mean(),
            lambda u, slope: (u * slope).square().mean(),
            lambda u, slope: slope.square().mean(),
        ],
        ids=["penalty", "residual", "alone"],
    )
    def test_derivative_without_a_graph(self, use):
        model = mlp()

        def loss(x):
            u = model(x)
            (slope,) = torch.autograd.grad(u.sum(), x, retain_graph=True)
            return use(u, slope)

        finding = only_finding(gg.check(loss, points()), "inert_term", "retain_graph=True")
        assert "create_graph=True" in finding.message

    def test_with_a_learnt_coefficient(self):
        model, nu = mlp(), nn.Parameter(torch.tensor(0.1))

        def loss(x):
            u_x = d(model(x), x)
            (u_xx,) = torch.autograd.grad(u_x.sum(), x, retain_graph=True)
            return (u_x - nu * u_xx).square().mean()

        only_finding(gg.check(loss, points()), "inert_term", "(u_xx,)")

    def test_that_also_frees_the_graph(self):
        model = mlp()

        def loss(x):
            u = model(x)
            (slope,) = torch.autograd.grad(u.sum(), x)
            return u.mean() + slope.square().mean()

        only_finding(gg.check(loss, points()), "inert_term", "(slope,)")

    @pytest.mark.parametrize("take", [functional.jacobian, functional.hessian])
    def test_default_of_the_functional_interface(self, take):
        model = mlp()

        def loss(x):
            return model(x).mean() + take(lambda x: model(x).sum(), x).square().sum()

        finding = only_finding(gg.check(loss, points(2)), "inert_term", "take(")
        assert f"functional.{take.__name__}(..., create_graph=True)" in finding.message

    def test_read_from_the_grad_attribute(self):
        model = mlp()

        def loss(x):
            model(x).sum().backward()
            return model(x).mean() + x.grad.square().mean()

        only_finding(gg.check(loss, points()), "inert_term", ".backward()")

    def test_that_is_differentiated_again(self):
        model = mlp()

        def loss(x):
            (u_x,) = torch.autograd.grad(model(x).sum(), x)
            return d(u_x, x).square().mean()

        only_finding(gg.check(loss, points()), "inert_term", "(u_x,)")

    def test_terms_gathered_in_a_new_tensor(self):
        model = mlp()

        def loss(x):
            return model(x).mean() + torch.tensor([slope_loss(model)(x), model(x).std()]).sum()

        only_finding(gg.check(loss, points()), "inert_term", "torch.tensor([")

    def test_loss_that_trains_nothing(self):
        model = mlp()
        only_finding(gg.check(lambda x: model(x).detach().mean(), points()), "inert_term", "detach")
        frozen = mlp().requires_grad_(False)
        only_finding(gg.check(lambda x: frozen(x).mean(), torch.ones(3, 2)), "inert_term")


class TestVanishingDerivative:
    @pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
    @pytest.mark.parametrize(
        "second",
        [
            lambda f, x: d(d(f(x), x)[:, 0], x)[:, :1],
            lambda f, x: gg.laplacian(f)(x),
            lambda f, x: gg.partials(f, "x t -> u", "u, u_xx")(x)[1],
            lambda f, x: gg.grad(lambda x: gg.grad(f)(x)[:, 0])(x),
            lambda f, x: torch.vmap(torch.func.hessian(f))(x)[:, 0, 0],
        ],
        ids=["autograd", "laplacian", "partials", "grad of grad", "torch.func"],
    )
    def test_piecewise_linear_network(self, activation, second):
        def loss(model, x):
            return (model(x) - second(model, x)).square().mean()

        finding = only_finding(gg.check(loss, mlp(activation()), points()), "vanishing_derivative")
        assert f"model.1 ({activation.__name__})" in finding.message

    @pytest.mark.parametrize("materialize", [False, True])
    def test_by_a_late_slice(self, materialize):
        model = mlp()

        def loss(x):
            u, t = model(x), x[:, 1:]
            (u_t,) = torch.autograd.grad(
                u.sum(), t, create_graph=True, materialize_grads=materialize
            )
            return (u_t - u).square().mean()

        assert (
            "slice"
            in only_finding(gg.check(loss, points()), "vanishing_derivative", "u_t,").message
        )


class TestRowsCoupled:
    @pytest.mark.parametrize(
        "slope",
        [
            lambda f, x: d(f(x), x),
            lambda f, x: torch.autograd.grad(f(x), x, torch.ones(9, 1), create_graph=True)[0],
            gg.higher_order()(lambda f, x: d(f(x), x)),
        ],
        ids=["sum", "ones", "higher_order"],
    )
    def test_batch_norm(self, slope):
        model = mlp(nn.BatchNorm1d(6), nn.Tanh())
        report = gg.check(lambda x: (slope(model, x) - 1).square().mean(), points())
        assert only_finding(report, "rows_coupled").where.endswith("model.1 (BatchNorm1d)")

    def test_standardised_points(self):
        model = mlp()

        def loss(x):
            centred = x - x.mean(0)
            return (d(model(centred), x) - 1).square().mean()

        only_finding(gg.check(loss, points()), "rows_coupled", "x.mean(0)")

    def test_refusal_of_an_operator(self):
        model = mlp(nn.BatchNorm1d(6), nn.Tanh())
        only_finding(gg.check(lambda x: gg.laplacian(model)(x).mean(), points()), "rows_coupled")

        def centred(x):
            return x[:, 0] * x.mean()

        report = gg.check(lambda x: gg.grad(centred)(x).sum(), points())
        only_finding(report, "rows_coupled", "x.mean()")


class TestNonFinite:
    def test_length_of_a_zero_gradient(self):
        model = mlp()
        nn.init.zeros_(model[-1].weight)

        def loss(x):
            length = d(model(x), x).square().sum(1).sqrt()
            return (length - 1).square().mean()

        finding = only_finding(gg.check(loss, points()), "non_finite", "length =")
        assert "`sqrt`, in its derivative of order 1" in finding.message

    def test_norm_at_zero(self):
        w = torch.zeros(3, requires_grad=True)

        def loss():
            length = w.norm()
            return d(length.cos(), w).sum()

        finding = only_finding(gg.check(loss), "non_finite", "length =")
        assert "`norm`, in its derivative of order 2" in finding.message

    @pytest.mark.parametrize("at", [-2.0, 0.0])
    def test_unused_branch_of_where(self, at):
        s = torch.tensor(at, requires_grad=True)

        def loss():
            root = s.sqrt()
            return torch.where(s > 1, root, s**3)

        finding = only_finding(gg.check(loss), "non_finite", "root =")
        assert "safe = torch.where" in finding.message

    def test_in_the_loss_itself(self):
        model = mlp()
        report = gg.check(lambda x: (model(x) - 9).log().mean(), points())
        assert "order 0" in only_finding(report, "non_finite", ".log()").message

    def test_in_the_data(self):
        model = mlp()
        report = gg.check(lambda x: model(x).mean(), torch.full((3, 2), torch.nan))
        assert "already" in only_finding(report, "non_finite").message

    def test_under_anomaly_detection(self):
        model = mlp()
        with torch.autograd.detect_anomaly():
            report = gg.check(lambda x: d((0 * model(x)).sqrt(), x).sum(), points())
        assert "`sqrt`" in only_finding(report, "non_finite").message

    def test_a_nan_that_goes_nowhere_is_not_blamed(self):
        w = torch.zeros(2, requires_grad=True)

        def loss():
            (w - 1).log()
            return w.sqrt().sum()

        only_finding(gg.check(loss), "non_finite", "w.sqrt()")


class TestBroadcast:
    @pytest.mark.parametrize(
        "error",
        [
            lambda slope, target: (slope[:, :1] - target).square().mean(),
            lambda slope, target: (target - slope[:, :1]).abs().sum(1).mean(),
            lambda slope, target: (slope[:, 0].unsqueeze(1) - target).square().mean(),
            lambda slope, target: (slope.sum(1, keepdim=True) - target).square().mean(),
            lambda slope, target: (slope[:, 0] - target[:, None]).square().mean(),
            lambda slope, target: (slope[:, 0] + slope[:, 1:]).square().mean(),
            lambda slope, target: (slope[:, :1] + target).sum(),
            lambda slope, target: (slope[:, :1] * target).mean(),
            lambda slope, target: F.mse_loss(slope[:, :1], target),
        ],
    )
    def test_column_minus_vector(self, error):
        model = mlp()
        report = gg.check(lambda x, y: error(d(model(x), x), y), points(), torch.randn(9))
        assert "(9, 9)" in only_finding(report, "broadcast", "lambda slope").message


class TestStaleGraph:
    @pytest.mark.parametrize("retain", [False, True])
    @pytest.mark.parametrize("take", [lambda f, x: d(f(x), x), lambda f, x: gg.grad(f)(x)])
    def test_derivative_built_before_the_last_step(self, retain, take):
        model = mlp()
        slope = take(model, points())

        def loss():
            return slope.square().mean()

        loss().backward(retain_graph=retain)
        torch.optim.SGD(model.parameters(), 0.1).step()
        finding = only_finding(gg.check(loss), "stale_graph", "slope.square()")
        assert ("optimizer.step()" if retain else "freed") in finding.message

    def test_saved_tensor_changed_in_place(self):
        model = mlp()

        def loss(x):
            u = model(x).exp()
            u += 1
            return u.mean()

        only_finding(gg.check(loss, points()), "stale_graph", ".exp()")
