import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradgrad._effects.generators import seeded
from gradgrad._effects.undo import Undo

GENERATORS = {
    "torch": (torch.Generator, lambda g: torch.rand(1, generator=g).item()),
    "python": (random.Random, lambda g: g.random()),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "numpy's legacy": (np.random.RandomState, lambda g: g.random()),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_goes_back_to_where_it_was_first_met(make, draw):
    generator = make()
    with Undo([generator]) as undo:
        first = draw(generator)
        undo.generator(generator)
        assert draw(generator) != first
    assert draw(generator) == first


def test_overlapping_views_get_their_earliest_values():
    x = torch.arange(4.0)
    with Undo() as undo:
        for view in (x[:3], x[1:], x):
            undo.values(view)
            view.mul_(2)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_training_step_that_raises_leaves_nothing_behind():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt), Undo() as undo:
        undo.module(model)
        undo.optimizer(optimizer)
        for tensor in model.state_dict(keep_vars=True).values():
            undo.tensor(tensor)
            undo.values(tensor)
        model(torch.randn(5, 2)).pow(3).sum().backward()
        optimizer.step()
        model.eval()
        raise KeyboardInterrupt
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not optimizer.state
    assert all(weight.grad is None for weight in model.parameters())


def test_a_seeded_block_does_not_disturb_the_draws_around_it():
    state = torch.get_rng_state()
    with seeded(3):
        inside = torch.rand(2)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(inside, torch.rand(2, generator=torch.Generator().manual_seed(3)))
