"""Sound losses: a false alarm is as bad as a miss."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Beta, Gamma
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from benchmarks.losses.workloads import WORKLOADS
from tests.diagnose.cases import (
    Apply,
    Sine,
    SineInNumpy,
    SineOnce,
    SwishSavingSigmoid,
    assert_sound,
    curvature_loss,
    d,
    mlp,
    points,
    slope_loss,
)

pytestmark = pytest.mark.usefixtures("check_both_ways")

QUICK_WORKLOADS = ("lyapunov", "burgers", "maml", "forces")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_WORKLOADS else pytest.mark.sweep) for n in WORKLOADS],
)
def test_workload(name):
    _, loss, args = WORKLOADS[name]()
    with sdpa_kernel(SDPBackend.MATH):
        assert_sound(gg.check(loss, *args))


LAYERS = {
    "relu": lambda: [nn.ReLU()],
    "leaky relu": lambda: [nn.LeakyReLU(0.2)],
    "in-place relu": lambda: [nn.ReLU(inplace=True)],
    "elu": lambda: [nn.ELU()],
    "prelu": lambda: [nn.PReLU()],
    "dropout": lambda: [nn.Tanh(), nn.Dropout(0.4)],
    "layer norm": lambda: [nn.LayerNorm(6), nn.Tanh()],
    "batch norm in eval mode": lambda: [nn.BatchNorm1d(6).eval(), nn.Tanh()],
    "spectral norm": lambda: [nn.Tanh(), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))],
    "old spectral norm": lambda: [nn.Tanh(), nn.utils.spectral_norm(nn.Linear(6, 6))],
    "softmax": lambda: [nn.Softmax(1)],
    "custom function": lambda: [Apply(Sine)],
    "script": lambda: [torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))],
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("layer", LAYERS)
def test_penalty_on_a_critic(layer, device):
    critic = mlp(*LAYERS[layer]()).to(device)

    def loss(real, fake):
        mix = torch.rand(len(real), 1, device=device)
        x = (mix * real + (1 - mix) * fake).requires_grad_()
        penalty = (d(critic(x), x).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    assert_sound(gg.check(loss, *torch.randn(2, 9, 2, device=device)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_pure_penalty_does_not_reach_the_last_bias(dtype):
    model = mlp().to(dtype)
    assert_sound(gg.check(curvature_loss(model), points().detach().to(dtype).requires_grad_()))


@pytest.mark.parametrize("function", [SineOnce, SwishSavingSigmoid])
def test_function_that_is_differentiated_only_once(function):
    model = mlp(Apply(function))
    assert_sound(gg.check(lambda x: model(x).square().mean(), points()))


def test_function_that_computes_in_float32_out_of_sight():
    model = mlp(Apply(SineInNumpy))
    assert_sound(gg.check(lambda x: model(x).square().mean(), points()))


def sound_losses():
    """Each takes a network 2 -> 1 and points that require grad."""

    def detached_target(f, x):
        return (d(f(x), x) - f(2 * x).detach()).square().mean()

    def target_under_no_grad(f, x):
        with torch.no_grad():
            target = f(2 * x) + f[0].weight[0].sum()
        return (d(f(x), x) - target).square().mean()

    def view_under_no_grad(f, x):
        with torch.no_grad():
            row = f[0].weight[0]
        return (d(f(x), x) * row).square().mean()

    def data_attribute(f, x):
        u = f(x)
        return (d(u, x) * u.data).mean()

    def stop_gradient(f, x):
        return (d(f(x), x) * gg.stop_gradient(f(x))).mean()

    def straight_through(f, x):
        u = 4 * f(x)
        return (u + (u.round() - u).detach()).square().mean() + slope_loss(f)(x)

    def weight_from_item(f, x):
        fit, penalty = f(x).square().mean(), slope_loss(f)(x)
        return fit + (fit / penalty).item() * penalty

    def weight_from_gradient_norms(f, x):
        fit, penalty = f(x).square().mean(), slope_loss(f)(x)
        norms = [
            torch.autograd.grad(t, f[0].weight, retain_graph=True)[0].norm() for t in (fit, penalty)
        ]
        return fit + norms[0] / norms[1] * penalty

    def fgsm(f, x):
        (slope,) = torch.autograd.grad(f(x).square().mean(), x)
        return f(x + 0.1 * slope.sign()).square().mean()

    def normalised_step(f, x):
        clean = f(x).square().mean()
        (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
        return clean + f(x + 0.1 * F.normalize(slope)).square().mean()

    def projected_steps_with_backward(f, x):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            f(x + delta).square().mean().backward()
            delta.data = (delta + delta.grad).clamp(-0.1, 0.1).detach()
            delta.grad.zero_()
        return f(x + delta.detach()).square().mean()

    def first_order_maml(f, x):
        weights = dict(f.named_parameters())
        slopes = torch.autograd.grad(f(x).square().mean(), list(weights.values()))
        moved = {k: w - 0.1 * g for (k, w), g in zip(weights.items(), slopes, strict=True)}
        return torch.func.functional_call(f, moved, 2 * x).square().mean()

    def logged_slope(f, x):
        (slope,) = torch.autograd.grad(f(x).sum(), x)
        return f(x).square().mean(), {"slope": slope.norm()}

    def source_term_without_graph(f, x):
        (source,) = torch.autograd.grad(x.sin().sum(), x)
        return (d(f(x), x) - source).square().mean()

    def slopes_of_a_teacher(f, x, teacher=mlp()):  # noqa: B008
        (target,) = torch.autograd.grad(teacher(x).sum(), x)
        return (d(f(x), x) - target).square().mean()

    def jacobian_under_no_grad(f, x):
        with torch.no_grad():
            target = torch.autograd.functional.jacobian(lambda x: f(x).sum(), 2 * x)
        return (d(f(x), x) - target).square().mean()

    def source_term_from_numpy(f, x):
        source = torch.from_numpy(np.sin(x.detach().numpy()))
        return (d(f(x), x) - source).square().mean()

    def logging_through_numpy_beside_noise(f, x):
        u = f(x)
        u.detach().numpy().mean()
        return (u - torch.from_numpy(np.random.randn(9, 1)).float()).square().mean()

    def indices_from_numpy(f, x):
        u = f(x)[:, 0]
        return u[torch.from_numpy(np.argsort(u.detach().numpy())[:3])].square().mean()

    def declared_constant_from_numpy(f, x):
        u = f(x)
        with torch.no_grad():
            weight = torch.from_numpy(np.exp(u.detach().numpy()))
        return (weight * u).mean()

    def every_kind_of_randomness(f, x, mine=torch.Generator(), numpys=np.random.default_rng(0)):  # noqa: B008
        noise = torch.randn(9, 2, generator=mine) * random.random() * numpys.random()
        return d(f(x + noise), x).square().mean()

    def pairwise_differences(f, x):
        u = f(x)[:, 0]
        return (u[:, None] - u).abs().mean()

    def kernel_between_two_samples(f, x):
        a, b = f(x)[:, 0], x[:, 0]
        return torch.exp(-(a.unsqueeze(1) - b).square()).mean()

    def pairwise_distances(f, x):
        h = f[0](x)
        column, row = h.square().sum(1, keepdim=True), h.square().sum(1)
        return (column + row - 2 * h @ h.T).mean()

    def as_many_centres_as_points(f, x):
        basis = torch.exp(-(f(x) - torch.linspace(0, 1, 9)).square())
        return (basis @ torch.ones(9, 2)).square().mean()

    def causal_mask(f, x):
        h = f[0](x)
        scores = (h @ h.T).masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
        return d(scores.softmax(-1) @ f(x), x).square().mean()

    def column_plus_vector_under_a_mean(f, x):
        return (f(x) + 10 * d(f(x), x).square().sum(1)).mean()

    def column_of_zeros_that_keeps_a_graph(f, x):
        return (0 * f(x) + d(f(x), x).square().sum(1)).square().mean()

    def column_against_a_vector_of_zeros(f, x):
        return F.mse_loss(d(f(x), x)[:, :1], torch.zeros(9))

    def field_packed_from_the_input(f, x):
        return (d(f(x), x) @ torch.tensor([x[0, 0] * x[0, 1], -x[0, 0]])).mean()

    def nan_in_the_gradient_of_the_points(f, x):
        lengths = (x[:, None] - x[None]).norm(dim=2, keepdim=True).expand(9, 9, 2)
        return d(f(lengths)[..., 0] * (1 - torch.eye(9)), x).square().mean()

    def probe_through_a_convolution(f, x):
        u = F.conv1d(f(x).T, torch.ones(1, 1, 3), padding=1).T
        return torch.autograd.grad(u, x, torch.randn(9, 1), create_graph=True)[0].square().mean()

    def guarded_where(f, x):
        u = f(x)
        return d(torch.where(u > 0, u.clamp_min(1e-3).sqrt(), u), x).square().mean()

    def casts(f, x):
        return d(f(x.double().float()).double(), x).to(torch.float16).float().square().mean()

    def autocast(f, x):
        with torch.autocast("cpu"):
            u = f(x)
        return d(u, x).square().mean()

    def fourier(f, x):
        return d(torch.fft.irfft(torch.fft.rfft(f[0](x)).square()).tanh(), x).square().mean()

    def filled_in_place(f, x):
        both = torch.zeros(9, 3)
        both[:, :2], both[:, 2:] = d(f(x), x), f(x)
        return both.mul_(2).square().mean()

    def checkpointed(f, x):
        return d(checkpoint(f, x, use_reentrant=False), x).square().mean()

    def func_hessian(f, x):
        return torch.vmap(torch.func.hessian(f))(x).square().mean()

    def func_grad_under_no_grad(f, x):
        with torch.no_grad():
            slope = torch.func.grad(lambda x: f(x).sum())(x)
        return (f(x) * slope).mean()

    def forward_mode(f, x):
        return torch.func.jvp(f, (x,), (torch.ones_like(x),))[1].square().mean()

    def operators(f, x):
        u_t, u_xx = gg.partials(f, "x t -> u", "u_t, u_xx")(x)
        return (u_t - u_xx + gg.laplacian(f)(x)).square().mean() + gg.grad(f)(x).square().mean()

    def operator_beside_a_source_from_numpy(f, x):
        return (gg.laplacian(f)(x) - torch.from_numpy(np.sin(x.detach().numpy()))).square().mean()

    def nested_forward_mode_with_kinks_and_a_constant(f, x):
        def slope(g):
            return lambda x: torch.func.jvp(g, (x,), (torch.ones_like(x),))[1]

        return slope(slope(lambda x: f(x.relu() + x.detach()) * x.abs()))(x).square().mean()

    def forward_mode_under_no_grad(f, x):
        with torch.no_grad():
            target = torch.func.jvp(f, (x,), (x,))[1]
        return (f(x) - target).square().mean()

    def weight_gradients_of_a_pure_penalty(f, x):
        gradients = gg.grad(lambda: slope_loss(f)(x), wrt=f)()
        return sum(gradient.square().sum() for gradient in gradients.values())

    def curvature_in_the_weights(f, x):
        def total(weights):
            return torch.func.functional_call(f, weights, x).sum()

        weights = dict(f.named_parameters())
        (products,) = gg.hvp(total, (weights,), (gg.stop_gradient(weights),))
        return sum(product.square().sum() for product in products.values())

    def detached_operator(f, x):
        return (f(x) * gg.grad(f, detach=True)(x)).mean()

    def ready_made_losses(f, x):
        moved = gg.losses.adversarial(lambda: f(x).square().mean(), f[0], 0.1).perturbed
        return moved + gg.losses.gradient_penalty(f, x, target=1.0)

    return locals()


@pytest.mark.parametrize("name", sound_losses())
def test_idiom(name):
    assert_sound(gg.check(sound_losses()[name], mlp(), points()))


def test_batch_norm_with_an_adversarial_step():
    model, labels = mlp(nn.BatchNorm1d(6), nn.ReLU(), outputs=3), torch.randint(3, (9,))

    def loss(x):
        errors = F.cross_entropy(model(x), labels, reduction="none")
        return errors.mean() + F.cross_entropy(model(x + 0.1 * d(errors, x)), labels)

    assert_sound(gg.check(loss, points()))


def test_batch_norm_with_a_penalty_on_the_total():
    model, labels = mlp(nn.BatchNorm1d(6), nn.Tanh()), torch.randn(9, 1)
    assert_sound(gg.check(lambda x: d(F.mse_loss(model(x), labels), x).square().sum(), points()))
    assert_sound(gg.check(gg.losses.gradient_penalty, model, points()))


def test_forces_of_a_centred_cluster():
    pair = mlp(inputs=1)

    def loss(x):
        centred = x - x.mean(0)
        energy = pair((centred[:, None] - centred).square().sum(-1, keepdim=True)).sum(1)
        return d(energy, x).square().mean()

    assert_sound(gg.check(loss, points()))


def test_last_layer_that_starts_at_zero():
    model = mlp()
    nn.init.zeros_(model[-1].weight)
    assert_sound(gg.check(curvature_loss(model), points()))


@pytest.mark.parametrize("kink", [torch.relu, torch.abs, lambda h: torch.where(h > 0, h, 0.1 * h)])
def test_exactly_at_a_kink(kink):
    model = mlp()
    nn.init.zeros_(model[0].bias)

    def loss(x):
        u = model[2](kink(model[0](x)))
        return u.square().mean() + d(u, x).square().mean()

    assert gg.check(loss, torch.zeros(4, 2, requires_grad=True)).ok


def test_conventions_of_the_first_order():
    table, model = nn.Embedding(4, 2, padding_idx=0, sparse=True), mlp(outputs=3)
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))

    def loss(tokens):
        scores = model(table(tokens))
        scores.register_hook(lambda gradient: 0.5 * gradient)
        return (F.gumbel_softmax(scores, hard=True) * scores).mean()

    assert gg.check(loss, torch.tensor([0, 1, 2, 0])).ok
    assert gg.check(gg.higher_order()(loss), torch.tensor([0, 1, 2, 0])).ok


def test_samples_with_implicit_gradients():
    model = mlp()

    def loss(x):
        shape = model(x).exp()
        return (Gamma(shape, 1.0).rsample() + Beta(shape, 1.0).rsample()).mean()

    assert gg.check(loss, points()).ok


def test_compiled_loss_and_scan():
    cell = nn.GRUCell(2, 3)

    def last(xs):
        return gg.scan(lambda h, x: (cell(x, h), None), torch.zeros(4, 3), xs, recompute=True)[0]

    loss = gg.compile(slope_loss(last), strict=True)
    assert_sound(gg.check(loss, torch.randn(3, 4, 2, requires_grad=True)))


# In a loop, that derivative would be stale from the second step on.
@pytest.mark.parametrize("check_both_ways", ["function"], indirect=True)
def test_fresh_derivative_from_outside():
    model, x = mlp(), points()
    slope = d(model(x), x)
    assert gg.check(lambda: slope.square().mean() + model(x).mean()).ok
    assert gg.check(lambda: slope.square().mean()).ok
    slope.sum().backward()  # Its graph is still there.


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_penalty(layer):
    model, x = layer(2, 3), torch.randn(3, 4, 2, requires_grad=True)
    assert_sound(gg.check(slope_loss(lambda x: model(x)[0]), x))


def test_pooled_convolutional_critic():
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.LeakyReLU(0.2, True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 1)
    )
    assert_sound(gg.check(slope_loss(model), torch.randn(4, 1, 6, 6, requires_grad=True)))


def test_weights_that_are_plain_tensors():
    k, x = torch.tensor(1.5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert_sound(gg.check(lambda: k * x**2 + d(k * x**2, x) ** 2))


def test_loss_that_changes_from_call_to_call():
    model, batches = mlp(), iter(torch.randn(99, 9, 2))
    report = gg.check(lambda: model(next(batches)).square().mean())
    assert report.ok
    assert "could not confirm" in str(report)
