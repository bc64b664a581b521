import pytest
import torch

from tests.backend.harness import Compiled


def spilled(fn):
    compiled = Compiled(fn, torch.randn(500, 24, dtype=torch.float64), dynamic=False).check()
    return sum(len(region.spilled) for region in compiled.regions)


@pytest.mark.parametrize(("change", "count"), [(lambda y: y * (1 - y), 1), (torch.sin, 2)])
def test_only_cheap_work_is_done_again_after_a_sum_over_the_rows(change, count):
    def two_passes(x):
        y = x.tanh()
        z = change(y)
        return ((y + z.square().sum(0)).cos() * z).sum(1)

    assert spilled(two_passes) == count


def test_a_sum_of_many_tiles_is_kept_in_place_of_them():
    def two_passes(x):
        z = x.tanh() + x.sin() + x.cos() + x.exp()
        return (z - z.mean(0)).sin().sum(1)

    assert spilled(two_passes) == 1
