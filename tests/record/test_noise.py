"""A function that is recorded once still draws anew for each step and each sample."""

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._record import nested

pytestmark = pytest.mark.usefixtures("nothing_is_unfit")

HALVES = torch.full((40,), 0.5)
RAMP = torch.arange(40.0)


def inner_scan(x):
    return gg.scan(lambda c, x: (c, F.dropout(x) + torch.rand(10)), x[0], x.view(4, 10))[
        1
    ].flatten()


REPEATABLE = {
    "randn": lambda x: torch.randn(40),
    "normal": lambda x: torch.normal(0.0, 1.0, (40,)),
    "normal by tensors": lambda x: torch.normal(HALVES, HALVES),
    "bernoulli": lambda x: HALVES.bernoulli(),
    "multinomial": lambda x: torch.multinomial(HALVES, 40),
    "poisson": lambda x: torch.poisson(HALVES),
    "like a constant": lambda x: torch.randn_like(HALVES),
    "like a draw": lambda x: torch.randn_like(torch.randn(40)),
    "scaled in place": lambda x: torch.randn(40).mul_(2),
    "inner scan": lambda x: torch.rand(40) * inner_scan(x) + torch.rand(40),
}
OTHERS = {
    "by a draw": lambda x: torch.bernoulli(torch.rand(40)),
    "gamma": lambda x: torch._standard_gamma(HALVES),
    "operator": lambda x: torch.ops.aten.randn([40]),
    "filled": lambda x: torch.empty(40).normal_(),
}
READ = {
    "item": lambda x: torch.rand(()).item(),
    "index": lambda x: RAMP[torch.randint(40, ())],
    "mask": lambda x: RAMP[torch.rand(40) < 0.5].sum(),
}


def as_in_eager_mode(run):
    """Values, gradients, and where the generator ends."""
    outcomes = []
    for block in (gg.higher_order, gg.compiling):
        torch.manual_seed(0)
        xs = torch.ones(6, 40, requires_grad=True)
        with block():
            ys = run(xs)
            ys.square().sum().backward()
        outcomes.append((ys.detach(), xs.grad, torch.rand(1)))
    torch.testing.assert_close(*outcomes)
    assert len(ys.unique(dim=0)) > 3


@pytest.mark.parametrize("name", [*REPEATABLE, *OTHERS, *READ])
def test_each_step_of_a_scan_draws(name):
    draw = (REPEATABLE | OTHERS | READ)[name]
    as_in_eager_mode(lambda xs: gg.scan(lambda c, x: (c, x * draw(x)), xs[0, 0], xs)[1])
    assert name not in REPEATABLE or not nested._unfit


@pytest.mark.parametrize("name", [*REPEATABLE, "by a draw", "operator"])
def test_each_sample_of_a_vmap_draws(name):
    draw = (REPEATABLE | OTHERS)[name]
    as_in_eager_mode(torch.vmap(lambda x: x * draw(x), randomness="different"))


@pytest.mark.parametrize("name", ["normal", "like a constant", "gamma", "operator"])
def test_vmap_refuses_a_draw_that_it_was_not_told_of(name):
    draw = (REPEATABLE | OTHERS)[name]
    with gg.compiling(), pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda x: x * draw(x))(torch.ones(6, 40, requires_grad=True))


def test_vmap_refuses_a_draw_from_a_generator_of_its_own():
    own = torch.Generator()
    with gg.compiling(), pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda x: x * torch._standard_gamma(HALVES, generator=own))(
            torch.ones(6, 40, requires_grad=True)
        )
