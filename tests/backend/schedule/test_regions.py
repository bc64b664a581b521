from itertools import pairwise

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._ir.graph import Loop
from gradgrad._ir.primitives import Reduce
from tests.backend.harness import Compiled


def with_products(compiled):
    """The groups and rows of each region that holds a matrix product."""
    return [
        (region.groups, region.rows)
        for region in compiled.regions
        if region.rows != 1 and any(isinstance(op, Reduce) and op.is_product for op in region.ops)
    ]


def mlp(*widths):
    layers = [(nn.Linear(*pair), nn.Tanh()) for pair in pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def slope(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def test_interior_and_boundary_points_are_a_region_each():
    model = mlp(2, 20, 20, 1)

    def loss(inside, edge):
        return slope(model, inside).square().mean() + model(edge).square().mean()

    compiled = Compiled(loss, torch.randn(500, 2), torch.randn(90, 2), dynamic=False).check()
    assert sorted(with_products(compiled)) == [(1, 90), (1, 500)]


def test_a_statistic_of_the_batch_cuts_the_rows_in_two_passes():
    model = mlp(2, 20, 20, 1)
    compiled = Compiled(
        lambda x: slope(model, x).square().mean().log(), torch.randn(500, 2), dynamic=False
    )
    assert with_products(compiled.check()) == [(1, 500)] * 2
    assert any(region.spilled for region in compiled.regions)


def test_attention_is_tiled_over_queries_within_each_head():
    q, k, v = (torch.randn(2, 3, 70, 8, requires_grad=True) for _ in range(3))
    compiled = Compiled(
        lambda q, k, v: ((q @ k.mT).softmax(-1) @ v).sin().sum(), q, k, v, dynamic=False
    )
    assert set(with_products(compiled.check())) == {(6, 70)}


def test_a_chain_too_long_for_one_loop_is_cut():
    def chain(x):
        for _ in range(600):
            x = (x * 0.9 + 0.05).abs()
        return x

    Compiled(chain, torch.randn(200, 3, dtype=torch.float64)).check()


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("batch", [1, 5, 40])
def test_time_loops_run_inside_native_code(layer, batch):
    model = layer(3, 6, bidirectional=batch == 5, dtype=torch.float64)
    x = torch.randn(9, batch, 3, dtype=torch.float64)
    compiled = Compiled(lambda x: slope(lambda x: model(x)[0].sin(), x).square().sum(), x).check()
    assert not compiled.left_to_pytorch


@pytest.mark.parametrize(("rows", "is_native"), [(6, True), (300, False)])
def test_a_loop_whose_step_mixes_rows(rows, is_native):
    weight = torch.randn(24, 24, dtype=torch.float64).div(5).requires_grad_()

    def step(h, x):
        h = (h @ weight + x).tanh()
        return h - h.mean(0), h.sum()

    xs = torch.randn(5, rows, 24, dtype=torch.float64)
    compiled = Compiled(lambda xs: gg.scan(step, xs[0], xs)[1].sin().sum(), xs).check()
    assert is_native != any(isinstance(op, Loop) for op in compiled.left_to_pytorch)


def test_carries_that_swap_shift_and_count():
    def step(carry, x):
        a, b, total, steps = carry
        return (b, (a * x).sin(), total + a + 1, steps + 1), total

    def run(xs):
        carry, totals = gg.scan(step, (xs[0], xs[1], xs[2], torch.zeros((), dtype=torch.int64)), xs)
        return totals.sin().sum() + sum(part.sum() for part in carry), carry[-1]

    Compiled(run, torch.randn(7, 40, 3, dtype=torch.float64, requires_grad=True)).check()


def test_the_directions_of_a_large_forward_pass_are_the_rows_of_each_points_group():
    w, v = torch.randn(2, 64, 64).double() / 8

    def curvature(x, directions):
        gate = (x @ w).tanh()
        slopes = ((directions @ w) * gate @ v) * gate
        return (slopes[..., :8] @ gate[..., :8].mT @ slopes[..., :8]).square().sum((0, 2, 3))

    x, directions = torch.randn(35, 30, 64).double(), torch.randn(48, 35, 30, 64).double()
    compiled = Compiled(curvature, x, directions, dynamic=False).check()
    assert (35, 48) in [(region.groups, region.rows) for region in compiled.regions]


def test_a_short_axis_of_an_image_does_not_become_the_groups():
    w, v = torch.randn(2, 64, 64).double() / 8

    def tokens(x, place):
        h = ((x @ w) * place @ v) * place
        return (h[..., :8] @ place[..., :8].mT @ h[..., :8]).square().sum((0, 2, 3))

    x, place = torch.randn(48, 8, 30, 64).double(), torch.randn(8, 30, 64).double()
    compiled = Compiled(tokens, x, place, dynamic=False).check()
    assert (8, 48) not in [(region.groups, region.rows) for region in compiled.regions]
