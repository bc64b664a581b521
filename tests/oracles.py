"""Finite differences in float64, for tests of losses that hold a derivative."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import gradgrad as gg


def tanh_network(*widths, device="cpu", bias=True):
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out, bias=bias), nn.Tanh()]
    return nn.Sequential(*layers[:-1]).to(device, torch.float64)


def slope(f, step=1e-3):
    """The derivative of `f(s)` at 0, with an error of the order of `step ** 4`."""
    return (8 * (f(step) - f(-step)) - (f(2 * step) - f(-2 * step))) / (12 * step)


def input_gradient(f, x):
    """The gradient of `f(x).sum()`. First-order autograd can go on to differentiate it."""
    basis = torch.eye(x.numel(), dtype=x.dtype, device=x.device).view(-1, *x.shape)
    return torch.stack([slope(lambda s, e=e: f(x + s * e).sum()) for e in basis]).view_as(x)


def weight_gradients(loss, parameters):
    return torch.autograd.grad(loss, list(parameters), materialize_grads=True, retain_graph=True)


def assert_trains_as(loss, expected, parameters, tolerance=1e-7):
    """`loss` has the value of `expected`, and its gradients, which are not all zero."""
    parameters = list(parameters)
    wanted = weight_gradients(expected, parameters)
    assert any(gradient.abs().max() > 100 * tolerance for gradient in wanted)
    got = (loss, *weight_gradients(loss, parameters))
    torch.testing.assert_close(got, (expected, *wanted), rtol=tolerance, atol=tolerance)


def assert_gradient_is_slope(loss, parameters, tolerance=1e-6, step=1e-4):
    """The gradient of `loss()` matches finite differences along a random direction."""
    parameters = list(parameters)
    starts = [p.detach().clone() for p in parameters]
    directions = [torch.randn_like(p) / p.numel() ** 0.5 for p in parameters]

    @torch.no_grad()
    def move(s):
        for p, start, direction in zip(parameters, starts, directions, strict=True):
            p.copy_(start + s * direction)

    def along(s):
        move(s)
        return loss().item()

    gradients = weight_gradients(loss(), parameters)
    got = sum((g * v).sum().item() for g, v in zip(gradients, directions, strict=True))
    expected = slope(along, step)
    move(0)
    assert abs(expected) > 1e-9
    assert got == pytest.approx(expected, rel=tolerance)


def strictly_compiled(fn):
    return gg.compile(fn, strict=True)


eager_and_compiled = pytest.mark.parametrize(
    "prepare", [lambda fn: fn, strictly_compiled], ids=["eager", "compiled"]
)
