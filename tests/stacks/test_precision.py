"""Under autocast, a gradient is float32's within the format's precision, or it is not finite."""

import pytest
import torch
from torch import nn

import gradgrad as gg

TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 8e-3}


def mean_square(*tensors):
    return sum(tensor.float().square().mean() for tensor in tensors)


@gg.higher_order()
def unchanged(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return mean_square(*torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True))


def first(model):
    return lambda x: model(x)[:, 0]


def total(model):
    return lambda x: model(x).sum()


def weight_gradients(model, x):
    return gg.grad(lambda: mean_square(model(x)), wrt=model)().values()


def scanned(model, x, recompute):
    def end(x):
        return gg.scan(lambda h, _: (h + model(h), None), x, length=3, recompute=recompute)[0].sum()

    return gg.grad(end)(x)


LOSSES = {
    "unchanged": unchanged,
    "grad": lambda m, x: mean_square(gg.grad(first(m))(x)),
    "grad_wrt": lambda m, x: mean_square(*weight_gradients(m, x)),
    "jvp": lambda m, x: mean_square(*gg.jvp(m, (x,), (x.flip(0),))),
    "hvp": lambda m, x: mean_square(*gg.hvp(total(m), (x,), (x.flip(0),))),
    "taylor": lambda m, x: mean_square(*gg.taylor(m, x, torch.ones_like(x), 3)),
    "jacobian": lambda m, x: mean_square(gg.jacobian(m)(x)),
    "hessian": lambda m, x: mean_square(gg.hessian(m)(x)),
    "laplacian": lambda m, x: mean_square(gg.laplacian(m)(x)),
    "divergence": lambda m, x: mean_square(gg.divergence(m)(x)),
    "curl": lambda m, x: mean_square(gg.curl(m)(x)),
    "partials": lambda m, x: mean_square(*gg.partials(m, "x t -> u", "u_t - u_xx, u_xxx")(x)),
    "scan": lambda m, x: mean_square(scanned(m, x, False)),
    "scan_recompute": lambda m, x: mean_square(scanned(m, x, True)),
    "gradient_penalty": lambda m, x: gg.losses.gradient_penalty(m, x, target=1.0),
    "jacobian_penalty": gg.losses.jacobian_penalty,
    "adversarial": lambda m, x: sum(gg.losses.adversarial(lambda: mean_square(m(x)), x, 0.1)),
}


def network(device):
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.SiLU())
    return model.append(nn.Linear(16, 2)).to(device)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def scaled_gradient(loss, model, x, dtype, scale=2.0**12):
    """The gradient after a scaler's step, and whether the scaler took that step."""
    model.zero_grad()
    scaler = torch.amp.GradScaler(x.device.type, init_scale=scale, enabled=dtype is torch.float16)
    with torch.autocast(x.device.type, dtype):
        value = loss(model, x)
    scaler.scale(value).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.0))
    scaler.update()
    return gradient(model), not scaler.is_enabled() or scaler.get_scale() == scale


def assert_as_in_float32(loss, model, x, dtype, **options):
    model.zero_grad()
    loss(model, x).backward()
    right = gradient(model)
    found, stepped = scaled_gradient(loss, model, x, dtype, **options)
    assert stepped
    assert (found - right).norm() < TOLERANCES[dtype] * right.norm()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_autocast_gives_the_float32_gradient(name, dtype, device):
    assert_as_in_float32(LOSSES[name], network(device), torch.randn(64, 2, device=device), dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", ["unchanged", "partials", "gradient_penalty", "adversarial"])
def test_autocast_around_a_compiled_loss(name, dtype, device):
    loss = gg.compile(LOSSES[name], strict=True)
    assert_as_in_float32(loss, network(device), torch.randn(64, 2, device=device), dtype)


@pytest.mark.parametrize("name", LOSSES)
def test_a_cast_cached_without_gradients_does_not_hide_the_weights(name, device):
    """Autocast keeps each weight's cast for the whole block, from wherever it was first made."""
    model, x = network(device), torch.randn(64, 2, device=device)

    def after_an_evaluation(model, x):
        with torch.no_grad():
            gg.laplacian(model)(x)
        return LOSSES[name](model, x)

    assert_as_in_float32(after_an_evaluation, model, x, torch.bfloat16)


@pytest.mark.parametrize("name", LOSSES)
def test_the_scaler_sees_an_overflow(name, device):
    model, x = network(device), torch.randn(64, 2, device=device)
    found, stepped = scaled_gradient(LOSSES[name], model, x, torch.float16, scale=2.0**60)
    assert not stepped
    assert not found.isfinite().all()


@pytest.mark.parametrize("transform", [lambda f: f, gg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["laplacian", "gradient_penalty", "jacobian_penalty"])
def test_the_scaler_lifts_a_gradient_too_small_for_float16(name, transform, device):
    loss = transform(lambda model, x: 1e-8 * LOSSES[name](model, x))
    model, x = network(device), torch.randn(64, 2, device=device)
    assert_as_in_float32(loss, model, x, torch.float16, scale=2.0**38)


@pytest.mark.parametrize("transform", [lambda f: f, gg.compile], ids=["eager", "compiled"])
def test_a_small_inner_gradient_still_moves_the_adversary(transform, device):
    """No scaler sees the inner gradient, and only its direction counts."""
    model, x = network(device), torch.randn(64, 2, device=device)

    @transform
    def gain(x):
        clean, moved = gg.losses.adversarial(lambda: 1e-7 * mean_square(model(x)), x, 0.5)
        return (moved / clean).detach()

    right = gain(x)
    with torch.autocast(device.type, torch.float16):
        found = gain(x)
    assert right > 1.1
    assert not found.isfinite() or (found - right).abs() < 0.02 * right
