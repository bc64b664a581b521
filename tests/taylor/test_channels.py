from fractions import Fraction

import pytest

from gradgrad._taylor import plan_channels


def operator(**weights):
    letters = "xyzt"
    return {tuple(map(term.count, letters)): Fraction(w) for term, w in weights.items()}


@pytest.mark.parametrize(
    ("operators", "count"),
    [
        ([operator(x=1), operator(t=1, xx=-0.01)], 2),
        ([operator(x=1), operator(t=1), operator(xx=1)], 3),
        ([operator(xx=1, yy=1, zz=1)], 4),
        ([operator(t=1, xx=1, xxxx=1), operator(x=1)], 4),
        # The third order collapses too, into the gradient of the Laplacian.
        ([operator(xxxx=1, xxyy=2, yyyy=1)], 8),
        # The square of one directional derivative.
        ([operator(xx=1, xy=2, yy=1)], 2),
        ([operator(xx=1), operator(xx=3), operator(yy=0)], 2),
        ([operator()], 0),
    ],
)
def test_a_pass_carries_the_fewest_channels(operators, count):
    assert len(plan_channels(operators).channels.orders) == count


def test_limits():
    with pytest.raises(ValueError, match="limit of order 16"):
        plan_channels([{(17,): Fraction(1)}])
    with pytest.raises(ValueError, match="limit of 512 channels"):
        plan_channels([{(1,) * 16: Fraction(1)}])
