import pytest
import torch

from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.tiling import accumulates, follows_rows
from tests.backend.harness import Compiled


def weights_read(compiled):
    """The shape of each array that a product takes its weights from."""
    tilings = compiled.schedule.tilings
    return {
        read.base.shape
        for region in compiled.regions
        for op in region.ops
        if is_matrix_product(op, tilings[op]) and not accumulates(op, tilings[op])
        for read in op.reads
        if not follows_rows(read, tilings[op])
    }


# The rows fill whole vectors of any width, or the columns would be chosen as lanes.
@pytest.mark.parametrize(("rows", "shape"), [(1024, (256, 40)), (32, (40, 256))])
def test_the_columns_of_a_wide_weight_are_copied_for_enough_rows(rows, shape):
    x, weight = torch.randn(rows, 40), torch.randn(40, 256)
    compiled = Compiled(lambda x, w: (x.sin() @ w).tanh().sum(1), x, weight, dynamic=False)
    assert weights_read(compiled.check()) == {shape}


def test_each_head_gets_its_keys_and_values_in_one_piece():
    def attention(projected):
        q, k, v = projected.view(300, 3, 4, 32).permute(1, 2, 0, 3)
        return ((q @ k.mT / 6).softmax(-1) @ v).sin().sum()

    compiled = Compiled(attention, torch.randn(300, 384, requires_grad=True), dynamic=False)
    assert weights_read(compiled.check()) == {(4, 300, 32)}
