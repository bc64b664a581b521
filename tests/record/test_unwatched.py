"""What runs with the mode off gives what it gives outside a block."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, Subset, TensorDataset

import gradgrad as gg
from gradgrad._record.snapshots import SMALL_BYTES
from tests.compile.helpers import compiled_steps, network, penalty, points, slope

CLIPS = {
    "imported early": lambda weights: clip_grad_norm_(weights, 0.1),
    "by norm": lambda weights: nn.utils.clip_grad_norm_(weights, 0.1, norm_type=1),
    "by value": lambda weights: nn.utils.clip_grad_value_(weights, 0.01),
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_loop_with_a_loader_and_clipping(name):
    outcomes, run = [], gg.compiling()
    for block in (run, gg.higher_order()):
        torch.manual_seed(0)
        model, norms = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with block:
            for (x,) in DataLoader(Subset(TensorDataset(points(40)), range(30)), 6, shuffle=True):
                optimizer.zero_grad()
                penalty(model, x).backward()
                norms.append(CLIPS[name](model.parameters()))
                optimizer.step()
        outcomes.append((model.state_dict(), norms, torch.rand(1)))
    torch.testing.assert_close(*outcomes)
    assert compiled_steps(run.explain()) >= 3


def test_a_gradient_that_was_read_before_it_was_clipped_keeps_its_value():
    w = nn.Parameter(torch.ones(SMALL_BYTES))
    w.grad = torch.full_like(w, 2.0)
    with gg.compiling():
        before = (w * w.grad).mean()
        nn.utils.clip_grad_value_([w], 1.0)
        assert ((w * w.grad).mean().item(), before.item()) == (1.0, 2.0)


def test_a_dataset_of_the_users_own_still_meets_the_twins():
    class Curvatures(TensorDataset):
        def __getitem__(self, index):
            x = super().__getitem__(index)[0].requires_grad_()
            return slope(slope(x.abs() ** 2, x), x).detach()

    with gg.compiling():
        assert next(iter(DataLoader(Curvatures(torch.zeros(2)), 2))).tolist() == [2.0, 2.0]
