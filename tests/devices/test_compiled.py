"""Compiled steps where CUDA differs: fused cells, cuDNN's layout, and more than one device."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.devices.helpers import assert_steps_as_eager, penalty
from tests.oracles import weight_gradients

pytestmark = pytest.mark.usefixtures("without_inductor")


def check(loss, x, parameters):
    assert_steps_as_eager(gg.compile(loss, strict=True), loss, [(x,)] * 3, parameters)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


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
    compiled = gg.compile(
        partial(penalty, torch.autocast("cuda", torch.bfloat16)(layer)), strict=True
    )
    wide = copy.deepcopy(layer).double()
    with gg.higher_order():
        right = flat(weight_gradients(penalty(wide, x.double()), wide.parameters()))
    for _ in range(3):
        found = flat(weight_gradients(compiled(x), layer.parameters()))
        assert (found - right).norm() < 4 * torch.finfo(torch.bfloat16).eps * right.norm()


def test_a_coefficient_left_on_the_cpu(cuda):
    viscosity, w = torch.tensor(0.3, requires_grad=True), torch.randn(3, device=cuda)
    x = torch.randn(3, device=cuda)
    check(lambda x: (viscosity * x * w).sin().sum(), x, [viscosity, w.requires_grad_()])


def test_gradients_on_two_gpus(two_gpus):
    a, b = (torch.randn(3, device=gpu, requires_grad=True) for gpu in two_gpus)
    check(lambda x: ((x * a).tanh().to(b.device) * b).sum(), torch.rand_like(a), [a, b])


def test_cuda_means_the_current_device(two_gpus):
    w = torch.ones(3, requires_grad=True)
    compiled = gg.compile(lambda x: (w * x).to("cuda").sin(), strict=True)
    for gpu in [*two_gpus[:1] * 4, *two_gpus[1:] * 4]:
        with torch.cuda.device(gpu):
            y = compiled(torch.ones(3))
            assert y.device == gpu
            torch.testing.assert_close(y.cpu(), w.sin())


@pytest.mark.parametrize("index", [0, 1])
def test_a_checkpoint_repeats_its_draws_on_the_current_device(index, two_gpus):
    w = torch.ones(6, device=two_gpus[index], requires_grad=True)

    def noisy(x):
        return (w * x * torch.rand(6, device="cuda")).sum()

    compiled = gg.compile(lambda x: checkpoint(noisy, x, use_reentrant=False), strict=True)
    with torch.cuda.device(index):
        for _ in range(3):
            value = compiled(torch.ones_like(w))
            # The loss is linear in `w`, which is all ones.
            torch.testing.assert_close(torch.autograd.grad(value, w)[0].sum(), value)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_whole_training_loop(graphs, cuda, built):
    def trained(block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1))
        optimizer, losses = torch.optim.Adam(model.to(cuda, torch.float64).parameters()), []
        with block:
            for step in range(12):
                optimizer.zero_grad()
                x = torch.randn(9, 2, dtype=torch.float64, device=cuda)
                (loss := 0.9**step * penalty(model, x)).backward()
                optimizer.step()
                losses.append(loss.item())
        return losses, model.state_dict()

    torch.testing.assert_close(
        trained(gg.compiling(cuda_graphs=graphs)), trained(gg.higher_order())
    )
    assert 1 <= len(built) <= 3
