import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradgrad as gg
from gradgrad.errors import DerivativeError
from tests.oracles import assert_trains_as, eager_and_compiled, input_gradient, tanh_network


def batch(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


@eager_and_compiled
@pytest.mark.parametrize(("target", "one_sided"), [(0.0, False), (1.0, False), ("median", True)])
def test_gradient_penalty_is_its_formula(device, prepare, target, one_sided):
    model = nn.Sequential(nn.Flatten(), tanh_network(4, 5, 2, device=device))
    x = batch(6, 2, 2, device=device)
    norms = input_gradient(model, x).flatten(1).norm(dim=1)
    target = norms.quantile(0.5).item() if target == "median" else target
    excess = (norms - target).clamp(min=0) if one_sided else norms - target
    penalty = prepare(
        lambda x: gg.losses.gradient_penalty(model, x, target=target, one_sided=one_sided)
    )
    assert_trains_as(penalty(x), excess.square().mean(), model.parameters())


def test_reductions_and_the_output():
    model, x = tanh_network(3, 4, 1), batch(5, 3).requires_grad_()
    rows = input_gradient(model, x.detach()).square().sum(1)
    assert_close(gg.losses.gradient_penalty(model, x, reduction="none"), rows)
    penalty, output = gg.losses.gradient_penalty(model, x, reduction="sum", return_output=True)
    assert_trains_as(penalty + output.sum(), rows.sum() + model(x).sum(), model.parameters())
    (penalty + output.sum()).backward()
    assert x.grad is None


def test_rows_of_one_number_and_a_target_for_each():
    x, target = batch(5), batch(5).abs()
    rows = gg.losses.gradient_penalty(torch.sin, x, target=target, reduction="none")
    assert_close(rows, (x.cos().abs() - target).square())


@eager_and_compiled
def test_rows_may_mix_and_statistics_are_updated_once(prepare):
    model, x = tanh_network(3, 4, 1).insert(1, nn.BatchNorm1d(4).double()), batch(6, 3)
    penalty = prepare(lambda x: gg.losses.gradient_penalty(model, x))(x)
    assert model[1].num_batches_tracked == 1
    assert_close(model[1].running_mean, 0.1 * model[0](x).mean(0))
    assert_trains_as(penalty, input_gradient(model, x).square().sum(1).mean(), model.parameters())


@eager_and_compiled
@pytest.mark.parametrize("widths", [(2, 5, 4), (4, 5, 2)])
def test_jacobian_penalty_is_its_formula(device, prepare, widths):
    model, x = tanh_network(*widths, device=device), batch(6, widths[0], device=device)
    columns = [input_gradient(lambda x, i=i: model(x)[:, i], x) for i in range(widths[-1])]
    expected = torch.stack(columns).square().sum((0, 2))
    penalty = prepare(lambda x: gg.losses.jacobian_penalty(model, x))
    assert_trains_as(penalty(x), expected.mean(), model.parameters())
    assert_close(gg.losses.jacobian_penalty(model, x, reduction="none"), expected)


@eager_and_compiled
def test_the_estimate_is_unbiased_and_trains(prepare):
    layer = nn.Linear(3, 4).double()
    estimate = prepare(lambda x: gg.losses.jacobian_penalty(layer, x, samples=2))
    x = batch(20_000, 3)
    assert_trains_as(10 * estimate(x), 10 * layer.weight.square().sum(), [layer.weight], 0.08)
    assert estimate(x) != estimate(x)


def test_a_generator_fixes_the_estimate_and_leaves_the_default_one_alone():
    model, x = tanh_network(3, 4, 2), batch(5, 3)
    state = torch.get_rng_state()
    first, second = (
        gg.losses.jacobian_penalty(model, x, samples=1, generator=torch.Generator().manual_seed(3))
        for _ in range(2)
    )
    assert first == second
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("samples", [None, 1])
def test_jacobian_penalty_refuses_a_model_that_mixes_rows(samples):
    model = tanh_network(3, 4, 2).insert(1, nn.BatchNorm1d(4).double())
    with pytest.raises(DerivativeError, match="mixes"):
        gg.losses.jacobian_penalty(model, batch(6, 3), samples=samples)


PENALTIES = {
    "r1": gg.losses.gradient_penalty,
    "wgan": lambda f, x: gg.losses.gradient_penalty(f, x, target=1.0),
    "jacobian": gg.losses.jacobian_penalty,
    "estimate": lambda f, x: gg.losses.jacobian_penalty(f, x, samples=1),
}


@eager_and_compiled
@pytest.mark.parametrize("name", PENALTIES)
def test_a_row_whose_gradient_is_zero(prepare, name):
    k = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=torch.float64)
    penalty = prepare(lambda x: PENALTIES[name](lambda x: k * x.square().sum(1), x))
    expected = (1 + (10 * k - 1) ** 2) / 2 if name == "wgan" else (10 * k) ** 2 / 2
    assert_trains_as(penalty(x), expected, [k])


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norms_are_taken_in_float32(name, dtype):
    # The squared norm is beyond the range of float16.
    layer = nn.Linear(4, 1)
    nn.init.constant_(layer.weight, 256.0)
    with torch.autocast("cpu", dtype=dtype):
        penalty = PENALTIES[name](layer, torch.ones(2, 4, dtype=dtype))
    assert penalty.dtype == torch.float32
    assert penalty == (511**2 if name == "wgan" else 512**2)


@pytest.mark.parametrize("penalty", [gg.losses.gradient_penalty, gg.losses.jacobian_penalty])
def test_bad_arguments(penalty):
    x = batch(2, 3)
    with pytest.raises(TypeError, match=r"test_penalties.py.*embeddings"):
        penalty(torch.sin, x.long())
    with pytest.raises(ValueError, match="batch"):
        penalty(torch.sin, x.sum())
    with pytest.raises(ValueError, match="'avg'"):
        penalty(torch.sin, x, reduction="avg")
    with pytest.raises(TypeError, match="takes a function"):
        penalty(x.sin(), x)
    with pytest.raises(DerivativeError, match="re-roots"):
        penalty(lambda x: x.detach().requires_grad_().sin(), x)


def test_bad_options():
    x = batch(2, 3)
    with pytest.raises(ValueError, match="at least 0"):
        gg.losses.gradient_penalty(torch.sin, x, target=-1)
    with pytest.raises(ValueError, match="one for each row"):
        gg.losses.gradient_penalty(torch.sin, x, target=batch(2, 1))
    with pytest.raises(TypeError, match="logits"):
        gg.losses.gradient_penalty(lambda x: {"logits": x}, x)
    with pytest.raises(ValueError, match="at least 1"):
        gg.losses.jacobian_penalty(torch.sin, x, samples=0)
