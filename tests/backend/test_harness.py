import pytest
import torch

from tests.backend.harness import Compiled


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_an_error_of_one_part_in_a_thousand_fails_at_any_scale(scale):
    compiled = Compiled(lambda x: x * 2, scale * torch.randn(20, 3)).check()
    compiled.fn = lambda x: x * 2.002
    with pytest.raises(AssertionError, match="not close"):
        compiled.check()


def test_a_small_result_is_not_judged_by_a_large_one_beside_it():
    compiled = Compiled(lambda x: (x * 2, x * 1e-8), torch.randn(20, 3)).check()
    compiled.fn = lambda x: (x * 2, x * 1.001e-8)
    with pytest.raises(AssertionError, match="not close"):
        compiled.check()
