"""Calls on real tensors alone skip the recorder, but never the twins or the snapshots."""

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._autodiff.scope import eagerly
from gradgrad._record.snapshots import SMALL_BYTES
from tests.compile.helpers import slope

WRITES = {
    "method": lambda x: x.mul_(-1),
    "out": lambda x: torch.neg(x, out=x),
    "foreach": lambda x: torch._foreach_mul_([x], -1),
    "inplace": lambda x: F.hardtanh(x, -3.0, -1.0, inplace=True),
    "item": lambda x: x.__setitem__(slice(None), -1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_leaves_the_version_alone_is_noticed(name):
    w, x = torch.ones((), requires_grad=True), torch.ones(SMALL_BYTES)
    with gg.compiling():
        before = (w * x).mean()
        WRITES[name](x.data)
        assert ((w * x).mean().item(), before.item()) == (-1.0, 1.0)


def test_a_write_to_a_sparse_tensor():
    with gg.compiling():
        assert torch.eye(2).to_sparse().mul_(3).to_dense().sum() == 6


def test_the_square_of_a_root_that_does_not_seem_to_require_grad():
    def square(x):
        root = x.abs()
        return root * root

    x = torch.zeros(3, requires_grad=True)
    with gg.compiling(), eagerly():
        assert slope(slope(torch.vmap(square)(x), x), x).tolist() == [2.0] * 3
