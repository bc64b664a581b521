import pytest
import torch

from tests.backend.harness import Compiled


def spilled(between):
    """How many tiles pass on between two layers, where `between` takes a sum over the rows."""
    x, weight = torch.randn(500, 24, dtype=torch.float64), torch.randn(24, 24).double() / 5
    compiled = Compiled(lambda x: between(x @ weight) @ weight, x, dynamic=False).check()
    return sum(len(region.spilled) for region in compiled.regions)


@pytest.mark.parametrize(("change", "count"), [(lambda y: y * (1 - y), 1), (torch.sin, 2)])
def test_only_cheap_work_is_done_again_after_a_sum_over_the_rows(change, count):
    def between(y):
        z = change(y)
        return (y + z.square().mean()).cos() * z

    assert spilled(between) == count


def test_a_sum_of_many_tiles_is_kept_in_place_of_them():
    def between(y):
        z = y.tanh() + y.sin() + y.cos() + y.exp()
        return (z - z.mean()).sin()

    assert spilled(between) == 1
