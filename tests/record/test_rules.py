"""Lines that look as if they needed a real tensor, and do not."""

import pytest
import torch

import gradgrad as gg
from tests.compile.helpers import assert_trains_alike, compiled_steps, network, points, slope

UPPER = torch.ones(5, 5).triu(1).bool()
WEIGHT = torch.ones(2, requires_grad=True)
HARMLESS = {
    "stride": lambda h: h * h.stride(0) + h.T.stride()[1],
    "tensor of results": lambda h: h * torch.tensor([h.square().mean(), h.sum()]).sum(),
    "new leaf like a weight": lambda h: h + WEIGHT.new_zeros(5, requires_grad=True),
    "size in a tensor": lambda h: h.reshape(torch.tensor(3), -1, 5).mean(0),
    "mask for each row": lambda h: (h[:, None] * h[..., None]).masked_select(UPPER).cumsum(0),
    "mask of rows": lambda h: h.masked_select(torch.arange(6)[:, None] > 2).cumsum(0),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("name", HARMLESS)
def test_the_step_still_compiles_whole(name):
    def loss(model, step):
        x = points().requires_grad_()
        return slope(HARMLESS[name](model[:2](x)).sin(), x).square().mean()

    assert "3 of 4 steps compiled (75%)." in assert_trains_alike(loss)


@pytest.mark.parametrize(
    "derivative",
    [gg.laplacian, lambda model: torch.func.grad(lambda x: model(x).sum())],
    ids=["operator", "transform"],
)
def test_points_may_be_carried_from_step_to_step(derivative):
    state = {}

    def loss(model, step):
        x = state["x"] if step else points(100)
        with torch.no_grad():
            x = state["x"] = x + 0.1 * model(x)
        return derivative(model)(x).square().mean()

    assert compiled_steps(assert_trains_alike(loss, steps=7)) >= 4


@pytest.mark.parametrize(
    "show", [lambda y: y, lambda y: y.mean(), lambda y: y.detach(), lambda y: y.expand(6, 9).exp()]
)
def test_a_result_prints_as_in_eager_mode(show):
    model, x = network(), points()
    with gg.compiling() as run:
        text = repr(y := show(model(x))), f"{y}"
    y = show(model(x))
    assert text == (repr(y), f"{y}") and "obstacle" not in run.explain()


def test_a_slice_tells_its_true_strides():
    with gg.compiling():
        assert network()[0](points())[::3, 1:].stride() == (15, 1)
