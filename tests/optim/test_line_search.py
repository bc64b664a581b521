import math

import pytest

from gradgrad._optim.line_search import Trial, search


@pytest.mark.parametrize("centre", [1e-6, 0.3, 1, 70, 1e5])
@pytest.mark.parametrize("fall", [math.inf, 1e-9])
def test_ends_on_the_strong_wolfe_conditions(centre, fall):
    def evaluate(length):
        x = length / centre - 1
        return Trial(length, math.log1p(x * x), 2 * x / (1 + x * x) / centre)

    start = evaluate(0.0)
    best, _ = search(evaluate, start, fall, lambda: 0.0)
    assert best.loss <= start.loss + 1e-4 * best.length * start.slope
    assert abs(best.slope) <= 0.9 * -start.slope


def test_takes_the_lowest_trial_at_a_kink():
    def evaluate(length):
        return Trial(length, abs(length - 0.3), math.copysign(1, length - 0.3))

    best, _ = search(evaluate, evaluate(0.0), math.inf, lambda: 1e-9)
    assert best.length == pytest.approx(0.3, abs=1e-6)
