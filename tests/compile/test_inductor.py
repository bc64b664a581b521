import shutil
from functools import partial

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._backend.backends import build
from tests.compile.helpers import assert_as_eager, network, penalty, points, strictly
from tests.graphs import whole_graph

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def test_a_penalty_on_any_number_of_rows(device):
    model = network(device=device)
    fn = partial(penalty, model)
    compiled = strictly(fn, backend="inductor", max_traces=1, cuda_graphs=True)
    for rows in (6, 11):
        assert_as_eager(compiled, fn, points(rows, device=device), parameters=model.parameters())
    assert "Inductor" in compiled.explain(points(device=device))


def test_no_keyword_is_lost_beside_a_product(device):
    def fn(a, b, c, bad):
        # Each product has one reader, as Inductor's patterns ask.
        m = [a @ (b + k) for k in range(7)]
        return (
            *(torch.add(m[0], c, alpha=3), torch.add(c, m[1], alpha=-2)),
            *(torch.sub(m[2], c, alpha=3), torch.rsub(m[3], c, alpha=3)),
            torch.add(m[4], m[5], alpha=0.5),
            torch.div(m[6], 0.3, rounding_mode="floor").softmax(1),
            torch.addmm(c, a, b, beta=-2, alpha=0.5),
            torch.addmm(bad, a, b, beta=0, alpha=2),
            torch.addmm(bad[:1, :1], a[:1], b[:, :1], beta=0),
            torch.addmm(bad[:1], a[:1], b, beta=0),
            torch.baddbmm(c[None], a[None], b[None], beta=3, alpha=-1),
            torch.addmv(c[:, 0], a, b[:, 0], beta=3, alpha=-1),
            torch.baddbmm(bad[None], a[None], b[None], beta=0),
            torch.addmv(bad[:, 0], a, b[:, 0], beta=0),
            bad * 0,
        )

    a, b, c = (torch.randn(shape, device=device) for shape in [(6, 4), (4, 5), (6, 5)])
    args = a, b, c, torch.full_like(c, torch.nan)
    graph, inputs, sizes = whole_graph(fn, *args, dynamic=False)
    got = build(graph, "inductor")(inputs, sizes)
    torch.testing.assert_close(tuple(got), fn(*args), equal_nan=True)


@pytest.mark.sweep
def test_a_laplacian(device):
    model, x, h = network(device=device), points(20, device=device), 1e-4
    with torch.no_grad():
        steps = h * torch.eye(2).to(x)
        right = sum(model(x + e) - 2 * model(x) + model(x - e) for e in steps) / h**2
        got = strictly(gg.laplacian(model), backend="inductor")(x)
    torch.testing.assert_close(got, right, atol=1e-6, rtol=0)


@pytest.mark.sweep
def test_a_loop(device):
    w = points(2, device=device).requires_grad_()

    def fn(xs):
        return gg.scan(lambda h, x: ((h @ w + x).tanh(), h.sum()), xs[0], xs)[1].sum()

    compiled = strictly(fn, backend="inductor", max_traces=1)
    for length in (4, 7):
        assert_as_eager(compiled, fn, points(length, device=device), parameters=[w])


@pytest.mark.sweep
def test_draws_buffers_and_lengths_that_depend_on_data(device):
    model = network(nn.BatchNorm1d(5), nn.Dropout(), device=device)
    compiled = strictly(lambda x: (lambda y: y[y > 0].sum())(model(x)), backend="inductor")
    x, values = points(30, device=device), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        values.append(compiled(x).item())
    assert values[0] == values[2] != values[1]
    assert model[1].num_batches_tracked == 3
