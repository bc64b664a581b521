import pytest
import torch

from gradgrad._ir.primitives import Reduce
from tests.backend.harness import Compiled


@pytest.mark.parametrize("dynamic", [False, True])
def test_features_that_many_rows_share_are_multiplied_once(dynamic):
    w = torch.randn(72, 5, dtype=torch.float64)

    def pooled(x, other):
        mean = x.mean(1, keepdim=True).expand_as(x)
        return (torch.cat([x, mean, other.flatten(2)], 2) @ w).sin().sum()

    x, other = torch.randn(20, 9, 32).double().requires_grad_(), torch.randn(20, 9, 4, 2).double()
    Compiled(pooled, x, other.mT, dynamic=dynamic).check()
    regions = Compiled(pooled, x.detach(), other, dynamic=False).regions
    spaces = [op.space for r in regions for op in r.ops if isinstance(op, Reduce) and op.is_product]
    assert sum(torch.Size(space).numel() for space in spaces) == 20 * 5 * (9 * 40 + 32)
