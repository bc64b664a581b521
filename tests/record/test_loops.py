"""Random training loops, recorded, against the same loops in eager mode."""

import pytest
import torch

import gradgrad as gg
from tests.record.loops import Loop

STEPS = 6
QUICK = {*range(10), 35}  # In 35, only `zeros_like` leads from the loss to a custom Function.


def eagerly(seed):
    loop = Loop(seed)
    with gg.higher_order():
        return loop.outcome(loop.train(STEPS))


def in_a_block(seed):
    loop = Loop(seed)
    with gg.compiling():
        seen = loop.train(STEPS)
    return loop.outcome(seen)


def with_a_compiled_loss(seed):
    loop = Loop(seed)
    return loop.outcome(loop.train(STEPS, gg.compile))


def with_a_block_around_the_loss(seed):
    loop = Loop(seed)
    return loop.outcome(loop.train(STEPS, gg.compiling()))


@pytest.mark.parametrize("run", [in_a_block, with_a_compiled_loss, with_a_block_around_the_loss])
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in range(200)]
)
def test_a_loop_has_the_values_gradients_draws_and_effects_of_eager_mode(seed, run):
    torch.testing.assert_close(run(seed), eagerly(seed), rtol=1e-8, atol=1e-10)
