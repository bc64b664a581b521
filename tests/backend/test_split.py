import pytest
import torch
from torch import nn

import gradgrad as gg


@pytest.mark.parametrize("chosen", [0, 1, 2, 77])
def test_rows_picked_by_a_mask_are_still_native(chosen):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def loss(x, mask):
        inside = model(x[mask])
        return inside.square().sum() + inside[inside > -9].sum() + model(x).mean()

    x, mask = torch.randn(100, 2, dtype=torch.float64), torch.randperm(100) < chosen
    compiled = gg.compile(loss, backend="native", strict=True)
    got, want = (torch.autograd.grad(f(x, mask), model.parameters()) for f in (compiled, loss))
    torch.testing.assert_close(got, want)
    assert "row region, native" in str(compiled.explain(x, mask))
