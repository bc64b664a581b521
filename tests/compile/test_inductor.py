import shutil
from functools import partial

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.compile.helpers import assert_as_eager, network, penalty, points, strictly

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def test_a_penalty_on_any_number_of_rows(device):
    model = network(device=device)
    fn = partial(penalty, model)
    compiled = strictly(fn, backend="inductor", max_traces=1, cuda_graphs=True)
    for rows in (6, 11):
        assert_as_eager(compiled, fn, points(rows, device=device), parameters=model.parameters())
    assert "Inductor" in compiled.explain(points(device=device))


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
