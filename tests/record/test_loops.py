"""Random training loops, recorded, against the same loops in eager mode."""

import pytest
import torch

import gradgrad as gg
from tests.record.loops import Loop

STEPS = 6
QUICK = {*range(10), 11}  # In 11, a profiler starts inside the compiled loss.


def eagerly(seed, steps=STEPS, misses=False):
    loop = Loop(seed, misses)
    with gg.higher_order():
        return loop.outcome(loop.train(steps))


def in_a_block(seed, steps=STEPS, misses=False):
    loop = Loop(seed, misses)
    with gg.compiling():
        seen = loop.train(steps)
    return loop.outcome(seen)


def with_a_compiled_loss(seed):
    loop = Loop(seed)
    return loop.outcome(loop.train(STEPS, gg.compile))


def with_a_block_around_the_loss(seed):
    loop = Loop(seed)
    return loop.outcome(loop.train(STEPS, gg.compiling()))


def seeds(count, quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.sweep) for n in range(count)]


@pytest.mark.parametrize("run", [in_a_block, with_a_compiled_loss, with_a_block_around_the_loss])
@pytest.mark.parametrize("seed", seeds(200, QUICK))
def test_a_loop_has_the_values_gradients_draws_and_effects_of_eager_mode(seed, run):
    torch.testing.assert_close(run(seed), eagerly(seed), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("seed", seeds(60, range(10, 13)))
def test_a_known_step_may_differ_after_any_of_its_moves(seed):
    found, expected = in_a_block(seed, 11, misses=True), eagerly(seed, 11, misses=True)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)
