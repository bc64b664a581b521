"""Compiled steps where CUDA differs: fused cells, cuDNN's layout, and more than one device."""

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.devices.helpers import assert_steps_as_eager, penalty

pytestmark = pytest.mark.usefixtures("without_inductor")


def check(loss, x, parameters, **tolerance):
    assert_steps_as_eager(gg.compile(loss, strict=True), loss, [(x,)] * 3, parameters, **tolerance)


CALLS = {
    "flatten_parameters": lambda layer, x: layer.flatten_parameters() or layer(x),
    "functional_call": lambda layer, x: torch.func.functional_call(
        layer, {name: w / 2 for name, w in layer.named_parameters()}, x
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_recurrent_layer(call, cuda):
    layer, x = nn.GRU(3, 4).to(cuda), torch.randn(5, 2, 3, device=cuda)
    check(lambda x: penalty(lambda x: CALLS[call](layer, x), x), x, layer.parameters())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell])
def test_a_recurrent_layer_under_autocast(kind, cuda):
    layer, x = kind(3, 4).to(cuda), torch.randn(5, 3, device=cuda)
    lowered = torch.autocast("cuda", torch.bfloat16)(layer)
    check(lambda x: penalty(lowered, x), x, layer.parameters(), atol=0.03, rtol=0.03)


def test_a_coefficient_left_on_the_cpu(cuda):
    viscosity, w = torch.tensor(0.3, requires_grad=True), torch.randn(3, device=cuda)
    x = torch.randn(3, device=cuda)
    check(lambda x: (viscosity * x * w).sin().sum(), x, [viscosity, w.requires_grad_()])
