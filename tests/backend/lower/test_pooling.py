import pytest
import torch
import torch.nn.functional as F

from tests.backend.harness import Compiled

pytestmark = pytest.mark.usefixtures("on_each_target")


@pytest.mark.parametrize("shape", [(5, 3, 9, 8), (40, 2, 3, 3), (4, 7, 6)])
@pytest.mark.parametrize("window", [(2,), (3, 2), ((2, 3),), ((3, 1), (1, 2)), (3, 1, 1)])
def test_a_penalty_through_max_pooling(shape, window):
    def loss(x):
        y = F.max_pool2d(x.sin(), *window).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slope.square().mean()

    Compiled(loss, torch.randn(shape).double().requires_grad_(), dynamic=False).check()


def test_ties_and_nan_pick_the_place_that_pytorch_picks():
    x = torch.tensor([0, 1, 1, -torch.inf, -torch.inf, torch.nan])[torch.randint(6, (20, 4, 6, 7))]
    compiled = Compiled(lambda x: F.max_pool2d(x, 2, return_indices=True), x, dynamic=False)
    assert not compiled.check().left_to_pytorch
