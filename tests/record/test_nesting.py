"""A function that turns out not to be recordable has its effects once."""

import random

import numpy as np
import pytest
import torch

import gradgrad as gg

pytestmark = pytest.mark.usefixtures("nothing_is_unfit")
calls = 0


class Tally:
    def __init__(self):
        self.calls, self.seen, self.generator = 0, [], np.random.default_rng(0)


@pytest.mark.parametrize("first_unfit", [0, 2])
def test_effects_before_and_after_the_obstacle(first_unfit):
    def run(block):
        global calls
        calls, count, tally, after = 0, 0, Tally(), []
        random.seed(0)
        np.random.seed(0)

        def f(x):
            global calls
            nonlocal count
            calls, count, tally.calls = calls + 1, count + 1, tally.calls + 1
            tally.seen.append(random.random() + np.random.rand() + tally.generator.random())
            y = x.sin() * tally.seen[-1]
            if step >= first_unfit:
                y.register_hook(lambda g: 2 * g)
                after.append(step)
            return y.sum()

        with block:
            slopes = []
            for step in range(4):  # noqa: B007
                slopes.append(gg.grad(f)(torch.ones(2)).tolist())
        return calls, count, tally.calls, tally.seen, after, slopes

    torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))


def test_a_rare_branch_of_a_function_that_was_pure_until_then():
    log = []

    def f(x):
        y = x.sin()
        if step == 3:
            log.append(y.grad_fn.name())
        return y.sum()

    with gg.compiling():
        for step in range(5):  # noqa: B007
            gg.grad(f)(torch.ones(2))
    assert log == ["SinBackward0"]
