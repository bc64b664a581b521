import random

import pytest
import torch
from torch import nn

from tests.backend.harness import Compiled

pytestmark = pytest.mark.usefixtures("on_each_target")

LAYERS = {
    (1, False): nn.Conv1d, (2, False): nn.Conv2d, (3, False): nn.Conv3d,
    (1, True): nn.ConvTranspose1d, (2, True): nn.ConvTranspose2d, (3, True): nn.ConvTranspose3d,
}  # fmt: skip
# In PyTorch 2.11 the second derivative of a convolution reads the size of the batch.
FREE_BATCH = torch.__version__ >= "2.13"
needs_a_free_batch = pytest.mark.xfail(not FREE_BATCH, reason="the batch size is fixed")


def penalty(model):
    def loss(x):
        y = model(x).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slope.square().mean()

    return loss


def check_random_layer(seed):
    pick = random.Random(seed).choice
    rank, is_transposed = pick((1, 2, 2, 3)), pick((False, False, True))

    def each_axis(*choices):
        return tuple(pick(choices) for _ in range(rank))

    channels = pick((1, 2, 3, 8)), pick((1, 4, 12, 32 if rank < 3 else 2))
    layer = LAYERS[rank, is_transposed](
        *channels, each_axis(1, 2, 3, 4), each_axis(1, 2, 3), each_axis(0, 1, 2),
        dilation=each_axis(1, 1, 1, 1, 2), bias=pick((True, False)), dtype=torch.float64,
    )  # fmt: skip
    batch = pick((2, 5, 16, 35))
    x = torch.randn(
        batch, channels[0], *each_axis(7, 8, 9), dtype=torch.float64, requires_grad=True
    )
    Compiled(penalty(layer), x, dynamic=FREE_BATCH and seed % 4 > 0).check()


@pytest.mark.parametrize("seed", range(10))
def test_random_geometry(seed):
    check_random_layer(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(10, 150))
def test_many_random_geometries(seed):
    check_random_layer(seed)


@needs_a_free_batch
def test_a_batch_of_small_images_is_native_and_a_single_one_is_not():
    model = nn.Sequential(nn.Conv2d(2, 8, 3, 2, 1), nn.SiLU(), nn.Flatten(), nn.Linear(128, 1))
    many, few = (torch.randn(n, 2, 8, 8, requires_grad=True) for n in (40, 1))
    assert not Compiled(penalty(model), many).check().left_to_pytorch
    assert (
        torch.ops.aten.convolution.default in Compiled(penalty(model), few).check().left_to_pytorch
    )


@needs_a_free_batch
def test_groups_and_channels_last_go_through_pytorch():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.Tanh(), nn.Conv2d(8, 2, 1))
    model.to(memory_format=torch.channels_last)
    assert (
        Compiled(penalty(model), torch.randn(40, 4, 6, 6, requires_grad=True))
        .check()
        .left_to_pytorch
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_from_one_pixel_and_back_to_one(stride):
    up, down = nn.ConvTranspose2d(5, 8, (4, 3), stride), nn.Conv2d(8, 2, (4, 3))
    x = torch.randn(20, 5, 1, 1, dtype=torch.float64, requires_grad=True)
    model = nn.Sequential(up, nn.Tanh(), down).double()
    assert not Compiled(penalty(model), x, dynamic=False).check().left_to_pytorch
