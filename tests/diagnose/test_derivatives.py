"""`check_derivatives` catches an error planted at any order, in any mix of modes."""

import math

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._autodiff.rules import Rule, nestable
from gradgrad._diagnose.differences import every_mix
from gradgrad.errors import DerivativeError


class Sine(Rule):
    """Each derivative is this Function again, so it knows the modes that led to it."""

    @staticmethod
    def forward(x, modes, planted):
        return torch.sin(x + len(modes) * math.pi / 2) * (1.01 if modes == planted else 1)

    @staticmethod
    def backward(ctx, gradient):
        if gradient is not None:
            gradient = gradient * slope("R", *ctx.options, *ctx.saved_tensors)
        return gradient, None, None

    jvp = nestable(lambda options, inputs, tangent, *_: tangent * slope("F", *options, *inputs))


def slope(mode, modes, planted, x):
    return Sine.apply(x, mode + modes, planted)


def test_a_sound_operator_passes():
    assert gg.check_derivatives(lambda x: Sine.apply(x, "", None), torch.randn(3)) is None


@pytest.mark.parametrize("planted", every_mix(3))
def test_a_planted_error_is_named_by_order_and_mode(planted):
    def f(x):
        return Sine.apply(x, "", planted)

    with pytest.raises(DerivativeError, match=rf"order {len(planted)},.*\({planted}\), is wrong"):
        gg.check_derivatives(f, torch.randn(3))
    if planted[1:]:
        gg.check_derivatives(f, torch.randn(3), order=len(planted) - 1)


def test_an_error_in_the_parameters_of_a_module_is_caught():
    class Forgetful(nn.Linear):
        def forward(self, x):
            return x @ self.weight.detach().T + self.bias

    with pytest.raises(DerivativeError, match="Forgetful at order 1"):
        gg.check_derivatives(Forgetful(2, 2), torch.randn(3, 2))


def test_a_module_and_the_random_state_are_left_as_they_were():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(4, 2)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = torch.get_rng_state()
    gg.check_derivatives(model, x, order=2)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_kink_is_not_passed_in_silence():
    with pytest.raises(DerivativeError, match="cannot be checked here"):
        gg.check_derivatives(torch.relu, torch.zeros(1))


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ((3, torch.ones(1)), TypeError, "function or a module"),
        ((torch.sin, torch.ones(1), 0), ValueError, "at least 1"),
        ((torch.sin, torch.ones(1), 2.0), TypeError, "integer"),
        ((torch.sin, torch.ones(1, dtype=torch.long)), ValueError, "no floating-point tensor"),
        ((torch.Tensor.float, torch.ones(1)), ValueError, "need float64"),
    ],
)
def test_bad_arguments(arguments, error, match):
    with pytest.raises(error, match=match):
        gg.check_derivatives(*arguments)
