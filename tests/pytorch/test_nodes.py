import pytest
import torch

from gradgrad._torch.history import clock, recorded_at
from gradgrad._torch.nodes import NotSaved, Saved, differentiable_places, kind_of, results_of


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.argmax(), x.sum(), x * 2


def test_saved_arguments_keep_their_sign():
    x = torch.ones(2, 3, requires_grad=True)
    assert Saved(x.sum((-1,)).grad_fn).dim == (-1,)
    assert Saved(x.softmax(-2).grad_fn).dim == -2
    with pytest.raises(NotSaved):
        _ = Saved(x.exp().grad_fn).other


def test_a_users_function_is_of_no_kind():
    x = torch.ones(2, requires_grad=True)
    assert kind_of(x.tanh().grad_fn) == "TanhBackward0"
    assert kind_of(Tanh.apply(x)[1].grad_fn) == ""


def test_a_result_without_a_gradient_is_told_from_a_scalar():
    *_, y = Tanh.apply(torch.ones(2, requires_grad=True))
    assert differentiable_places(y.grad_fn) == [1, 2]
    assert [*results_of(y.grad_fn)[2].shape] == [2]


def test_nodes_are_numbered_by_the_clock():
    x, start = torch.ones(2, requires_grad=True), clock()
    y = x.exp()
    assert start == recorded_at(y.grad_fn) < clock()
