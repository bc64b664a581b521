"""Slices of the rows stay in the region of the network."""

import pytest
import torch

import gradgrad as gg
from tests.compile.helpers import assert_as_eager, network, points, slope, strictly


def conditions(u, u_x, split):
    target = torch.linspace(0, 1, split, dtype=u.dtype)[:, None]
    return (u[:split] - target).square().mean() + (u * u_x)[split:, 1].abs().sum()


def not_finite_outside(u, u_x, split):
    positive = torch.cat([u[:split].exp(), -u[split:].exp()])
    return positive[:split].log().sum() + (1 / u[2:split]).mean()


def shifted(u, u_x, split):
    return (u[1:] - u[:-1]).square().sum() + u_x[::2].sum() + u_x[-split:].mean(0).square().sum()


def centred(u, u_x, split):
    return (u_x[split:] - u_x[split:].mean()).unsqueeze(1).sum(-1).square().mean()


@pytest.mark.parametrize("terms", [conditions, not_finite_outside, shifted, centred])
def test_slices_give_what_eager_mode_gives(terms):
    model = network()

    def loss(x, split):
        u = model(x := x.detach().requires_grad_())
        return terms(u, slope(u, x), split)

    compiled = strictly(loss)
    for rows, split in ((200, 30), (150, 41), (300, 299), (90, 7)):
        assert_as_eager(compiled, loss, points(rows), split, parameters=model.parameters())


def test_there_is_one_row_region(built):
    model = network()

    def loss(x):
        u = model(x := x.detach().requires_grad_())
        return conditions(u, slope(u, x), 100)

    assert gg.compile(loss).explain(points(3000)).count("row region") == 1
