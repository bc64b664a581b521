"""`higher_order()` together with the tools that write calls down, or watch them."""

import io

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.oracles import slope

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

X = torch.linspace(-1, 2, 8, dtype=torch.float64).view(4, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Mish()).double()

    def forward(self, x):
        h = self.layers(x)
        return torch.cdist(h, h + 1).sum() + h.norm(dim=1).square().sum()


def saved_trace(model):
    torch.jit.save(torch.jit.trace(model, X), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return str(loaded.inlined_graph).count("aten::layer_norm"), loaded(X)


def exported(model):
    program = torch.export.export(model, (X,))
    return len(program.graph.nodes), program.module()(X)


def profiled(model):
    with torch.profiler.profile(record_shapes=True):
        (y := model(X)).backward()
    return y


@pytest.mark.parametrize(
    "tool", [saved_trace, exported, profiled, lambda model: torch.fx.symbolic_trace(model)(X)]
)
def test_a_tool_gives_what_it_does_outside_the_block(tool):
    expected = tool(model := Model())
    with gg.higher_order():
        torch.testing.assert_close(tool(model), expected)


@pytest.mark.parametrize("breaks", [False, True])
def test_torch_compile_keeps_its_graph_and_meets_the_twins(breaks):
    layers = Model().layers

    def f(x):
        h = layers(x)
        if breaks:
            torch._dynamo.graph_break()
        return (h.to(h.dtype) * h.dim()).sin().sum()

    def derivative(fn, s, order):
        y = fn(X * (s := torch.tensor(1.0 + s, dtype=X.dtype, requires_grad=True)))
        for _ in range(order):
            (y,) = torch.autograd.grad(y, s, create_graph=True)
        return y

    with gg.higher_order():
        found = derivative(torch.compile(f, backend="eager", fullgraph=not breaks), 0, 3)
    torch.testing.assert_close(found, slope(lambda s: derivative(f, s, 2)), rtol=1e-6, atol=0)
