"""Compiled or not, an operator refuses the same new leaves."""

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad.errors import DerivativeError

pytestmark = pytest.mark.usefixtures("nothing_is_unfit")

CUTS = {
    "detach": lambda x: x.detach(),
    "keyword": lambda x: torch.detach(input=x),
    "in place": lambda x: x.clone().detach_(),
    "data": lambda x: x.data,
    "copy of data": lambda x: x.data.clone(),
    "tensor": lambda x: torch.tensor(x),
    "new_tensor": lambda x: x.new_tensor(x),
    "no_grad": torch.no_grad()(lambda x: x * 1),
    "of a result": lambda x: (x * 1).detach(),
    "joined": lambda x: torch.cat([x.detach()[:1], x.detach()[1:]]),
    "split": lambda x: x.detach()[None].unbind()[0],
    "copied in": lambda x: torch.empty_like(x).copy_(x.detach()),
}
CONSTANTS = {
    "stop_gradient": lambda x: gg.stop_gradient(x),
    "after stop_gradient": lambda x: gg.stop_gradient(x * 2) / 2,
    "like": lambda x: torch.zeros_like(x.detach()) + 0.5,
    "mask": lambda x: (x.detach() > 0).to(x.dtype) / 2,
}
identity = nn.Identity()
OPERATORS = {
    "grad": lambda f, x: gg.grad(lambda x: f(x).sum())(x),
    "wrt": lambda f, x: gg.grad(lambda: f(x).sum(), wrt=x)(),
    "vjp": lambda f, x: gg.vjp(f, x)[0],
    "jvp": lambda f, x: gg.jvp(f, (x,), (x,))[1],
    "laplacian": lambda f, x: gg.laplacian(f)(x),
    "penalty": lambda f, x: gg.losses.gradient_penalty(lambda x: f(x).sum(1), x),
    "adversarial": lambda f, x: gg.losses.adversarial(lambda: f(x).sum(), x, 0.1)[1],
    "module": lambda f, x: gg.losses.adversarial(lambda: f(identity(x)).sum(), identity, 0.1)[1],
}


def cosine_through(cut):
    def f(x):
        leaf = cut(x).requires_grad_()
        return x * torch.autograd.grad(leaf.sin().sum(), leaf, create_graph=True)[0]

    return f


def halves():
    return torch.full((2, 3), 0.5, dtype=torch.float64, requires_grad=True)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    ("operator", "cut"),
    [(name, cut) for name in OPERATORS for cut in CUTS if name in ("grad", "wrt") or "data" in cut]
    + [(name, "detach") for name in OPERATORS if name not in ("grad", "wrt")],
)
def test_a_new_leaf_is_refused_in_a_block(operator, cut):
    refusal = pytest.raises(DerivativeError, match=r"test_rerooting.py:\d+ re-roots")
    with refusal, gg.compiling():
        OPERATORS[operator](cosine_through(CUTS[cut]), halves()).sum().item()


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_leaf_that_hides_nothing_compiles(name):
    slope = gg.compile(lambda x: OPERATORS["grad"](cosine_through(CONSTANTS[name]), x))
    torch.testing.assert_close(slope(halves()), halves().cos())
    assert "is compiled" in slope.explain(halves())


def test_a_leaf_of_a_gradient_with_no_graph_is_allowed():
    f = cosine_through(lambda x: torch.autograd.grad(x.square().sum() / 2, x)[0])
    with gg.compiling():
        slope = OPERATORS["grad"](f, halves())
    torch.testing.assert_close(slope, halves().cos())


def test_a_leaf_of_data_compiles_beside_the_weights_gradient():
    w, x = halves(), halves()
    f = cosine_through(torch.detach)
    slope = gg.compile(lambda x: gg.grad(lambda: (w * f(x)).sum(), wrt=w)())
    torch.testing.assert_close(slope(x), x * x.cos())
    assert "is compiled" in slope.explain(x)
