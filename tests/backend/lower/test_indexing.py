import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from tests.backend.harness import Compiled


def penalty(function):
    def loss(x):
        y = function(x.sin()).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slope.square().mean()

    return loss


def rows(count=70):
    return torch.randn(count, 3, 5, dtype=torch.float64, requires_grad=True)


PICKS = {
    "one column": lambda x: x[..., [1]],
    "columns, one of them twice": lambda x: x[:, :, [4, 0, 0, -2]],
    "a middle axis": lambda x: x[:, [2, 1]],
    "flip": lambda x: x.flip(1, 2)[..., :2],
    "roll": lambda x: x.roll((1, -7), (1, 2))[..., :2],
    "repeat": lambda x: x.repeat(2, 1, 1, 3)[1],
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_known_positions_stay_in_native_code(pick):
    assert not Compiled(penalty(pick), rows(), dynamic=False).check().left_to_pytorch


def test_messages_that_are_sent_by_an_expanded_index_stay_in_native_code():
    receivers, senders = torch.randint(70, (2, 300))

    def layer(x):
        messages = x.gather(0, senders[:, None, None].expand(-1, 3, 5)).exp()
        return x.scatter_add(0, receivers.view(-1, 1, 1).expand_as(messages), messages)

    assert not Compiled(penalty(layer), rows(), dynamic=False).check().left_to_pytorch


@pytest.mark.parametrize("shape", [(9, 3, 5), (9, 1, 5), (9, 3, 1), (9, 1, 1)])
def test_an_index_that_picks_parts_of_rows(shape):
    index = torch.randint(70, shape)
    Compiled(penalty(lambda x: x.gather(0, index)), rows()).check()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_cross_entropy(reduction, ignored):
    target = torch.randint(5, (70,)).index_fill(0, torch.tensor([3, 69]), ignored)

    def loss(x):
        return F.cross_entropy(x[:, 0], target, reduction=reduction, ignore_index=ignored)

    assert not Compiled(penalty(loss), rows(), dynamic=False).check().left_to_pytorch


def test_an_impossible_class_that_is_not_the_target_leaves_the_loss_finite():
    x = torch.tensor([[-1.0, -torch.inf], [-3.0, -2.0]], requires_grad=True)
    assert gg.compile(F.nll_loss, strict=True)(x, torch.tensor([0, 1])) == 1.5


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_target_that_is_no_class_raises(bad):
    with pytest.raises(IndexError, match="out of bounds"):
        gg.compile(F.cross_entropy)(rows(3)[:, 0], torch.tensor([0, bad, 1]))
