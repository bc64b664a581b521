import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.compile.helpers import network, points


class Counting(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x.tanh()


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(5), Counting])
def test_a_function_with_effects_runs_as_often_as_in_eager_mode(layer):
    def run(block):
        torch.manual_seed(0)
        model = network(layer())
        with block:
            for _ in range(3):
                checkpoint(model, points(), use_reentrant=False).square().mean().backward()
        return model.state_dict(), getattr(model[1], "calls", 0)

    torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))
