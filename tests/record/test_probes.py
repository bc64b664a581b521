"""A failed probe leaves nothing for the garbage collector, whose timing would shape recordings."""

import gc
import weakref

import pytest
import torch

import gradgrad as gg


def read_in_a_scan(x):
    return gg.scan(lambda h, row: (h + row * float(row.sum()), None), x[0], x)


def derivative_in_a_scan(x):
    w = torch.ones(5, requires_grad=True)

    def step(h, row):
        return h + torch.autograd.grad((h * row * w).sum(), w, create_graph=True)[0], None

    return gg.scan(step, x[0], x)


def lengths_in_a_layer(x):
    packed = torch.nn.utils.rnn.pack_padded_sequence(x[..., None], torch.tensor([3, 2, 2, 1, 1]))
    return torch.nn.RNN(1, 2)(packed)


@pytest.mark.parametrize("work", [lengths_in_a_layer, read_in_a_scan, derivative_in_a_scan])
def test_the_users_tensors_go_with_their_frame(work, request):
    def step():
        x = torch.randn(3, 5).sin()
        work(x)
        return weakref.ref(x)

    # PyTorch's own imports, on first use, leave cycles.
    gg.compile(lambda x: x.sin().sum())(torch.ones(2, requires_grad=True))
    request.addfinalizer(gc.enable)
    gc.disable()
    assert gg.compile(step)()() is None
