import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from tests.backend.harness import Compiled

pytestmark = pytest.mark.usefixtures("on_each_target")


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


FIRST, SECOND = torch.tensor([[2, 0, -1], [1, 1, 0]]), torch.tensor([4, -5, 4], dtype=torch.int32)
BY_TENSORS = {
    "an inner axis": lambda x: x[:, FIRST],
    "two inner axes": lambda x: x[:, FIRST, SECOND],
    "the first two axes": lambda x: x[SECOND, FIRST],
    "index_select": lambda x: x.index_select(2, FIRST[1].int()),
    "index_add": lambda x: x.index_add(1, FIRST[1], x.cos()),
    "a diagonal": lambda x: x[..., :3].diagonal(0, 2, 1).diag_embed(0, 0, 2),
    "a product": lambda x: x * x.detach().prod(1, keepdim=True) * torch.arange(3, 13, 2),
}


@pytest.mark.parametrize("pick", BY_TENSORS.values(), ids=BY_TENSORS)
def test_picks_by_tensors_stay_in_native_code(pick):
    assert not Compiled(penalty(pick), rows(), dynamic=False).check().left_to_pytorch


@pytest.mark.parametrize("bad", [(0, 5), (1, -6), (3, 0), (-4, 4)])
@pytest.mark.parametrize("inner", [False, True])
def test_each_of_two_indices_has_its_own_bounds(bad, inner):
    def pick(x, i, j):
        return x[:, i, j] if inner else x[0][i, j]

    with pytest.raises(IndexError, match="out of bounds"):
        Compiled(pick, rows(), *(torch.tensor([0, n]) for n in bad), dynamic=False)()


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
