import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._backend import inductor
from gradgrad._backend.hoist import hoist
from gradgrad._ir.graph import Loop
from tests.devices.helpers import assert_steps_as_eager, penalty

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.fixture
def products(monkeypatch):
    """For each loop that is built, how many matrix products stay in its body."""
    counts = []

    def counted(graph):
        graph = hoist(graph)
        bodies = [node.op.body for node in graph.nodes if isinstance(node.op, Loop)]
        counts.extend(sum("mm" in str(node.op) for node in body.nodes) for body in bodies)
        return graph

    monkeypatch.setattr(inductor, "hoist", counted)
    return counts


def check(loss, parameters, device):
    batches = [(torch.randn(n, 2, 3, dtype=torch.float64, device=device),) for n in (5, 5, 70)]
    compiled = gg.compile(loss, backend="inductor", strict=True)
    assert_steps_as_eager(compiled, loss, batches, parameters)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_only_products_of_a_carry_stay_in_a_recurrent_layer(kind, products, device):
    layer = kind(3, 4).to(device, torch.float64)
    check(lambda x: penalty(layer, x), layer.parameters(), device)
    assert set(products) == {1}


STEPS = {
    "a readout": lambda w, h, x: ((h @ w + x @ w).tanh(), (h.sin() @ w).cos()),
    "an invariant": lambda w, h, x: ((h @ (w @ w).sin() + x).tanh(), w @ w),
    "outputs that are inputs": lambda w, h, x: (x @ w, (h, x, x, w)),
    "a sum of products": lambda w, h, x: (h + x @ w + (w @ x.T).T, None),
    "a sum that is also read": lambda w, h, x: (h + x @ w, h * 2),
    "a sum that is also given": lambda w, h, x: (total := h + x @ w, total),
    "a sum that doubles": lambda w, h, x: (h + h + x @ w, None),
    "a weighted sum": lambda w, h, x: (torch.add(x @ w, h, alpha=0.5), None),
    "a sum that broadcasts": lambda w, h, x: (h + (x @ w).sum(0), None),
    "a sum of constants": lambda w, h, x: (h + w[:2] @ w, None),
    "no batching rule": lambda w, h, x: (h.tanh() + (x @ w).cumsum(1) @ w, h.flip(0) @ w),
}


@pytest.mark.parametrize("name", STEPS)
def test_results_stay(name, device):
    w = (torch.randn(3, 3, dtype=torch.float64, device=device) / 3).requires_grad_()

    def loss(xs):
        last, ys = gg.scan(lambda h, x: STEPS[name](w, h, x), xs[0] * w[0], xs)
        ys = () if ys is None else ys if isinstance(ys, tuple) else (ys,)
        return sum(y.atan().mean() for y in (last, *ys))

    check(loss, [w], device)


def test_a_recomputing_loop_stacks_nothing_more(products, device):
    w = (torch.randn(3, 3, dtype=torch.float64, device=device) / 3).requires_grad_()

    def loss(xs):
        return gg.scan(lambda h, x: ((h @ w + x @ w.T).tanh(), None), xs[0], xs, recompute=True)[0]

    check(lambda xs: loss(xs).sum(), [w], device)
    assert min(products) >= 2
