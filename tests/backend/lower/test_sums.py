import pytest
import torch

from gradgrad._ir.primitives import Reduce
from tests.backend.harness import Compiled

pytestmark = pytest.mark.usefixtures("on_each_target")


def products(compiled):
    ops = [op for region in compiled.regions for op in region.ops]
    return sum(isinstance(op, Reduce) and op.is_product for op in ops)


def test_products_that_share_a_weight_become_one():
    x, y, weight = torch.randn(100, 8), torch.randn(100, 8), torch.randn(8, 12)
    assert (
        products(Compiled(lambda x, y: x @ weight + y @ weight + x.sin() @ weight, x, y).check())
        == 1
    )


def test_a_product_that_is_read_elsewhere_stays():
    x, y, weight = torch.randn(100, 8), torch.randn(100, 8), torch.randn(8, 12)
    assert products(Compiled(lambda x, y: (x @ weight + y @ weight, x @ weight), x, y).check()) == 2


def test_other_sums_keep_their_order():
    big, one = torch.full((100, 1), 1e20), torch.ones(100, 1)
    assert torch.equal(Compiled(lambda big, one: one + (big + big.neg()), big, one)()[0], one)


def test_zeros_ones_and_repeats_leave_no_work():
    def wasteful(x):
        return (x.exp() * torch.ones_like(x) + torch.zeros_like(x)) / 1 - x.t().exp().t()

    (region,) = Compiled(wasteful, torch.randn(100, 8)).check().regions
    assert sorted(op.function for op in region.ops if hasattr(op, "function")) == ["exp", "sub"]
