"""Whole steps through the real Inductor: on a GPU, or on the mock in Triton's interpreter."""

import pytest
import torch
from torch import nn

import gradgrad as gg
from benchmarks.losses.workloads import WORKLOADS
from gradgrad._backend import inductor
from tests.devices import mock
from tests.devices.helpers import assert_steps_as_eager, penalty
from tests.devices.mock import interpreter
from tests.oracles import tanh_network

pytestmark = pytest.mark.sweep


@pytest.fixture
def interpreted_triton(cuda, monkeypatch):
    pytest.importorskip("triton")
    if not mock.is_installed():
        yield
        return
    before = interpreter.Kernel.launches
    with interpreter.interpreting(monkeypatch):
        yield
    assert interpreter.Kernel.launches > before


def test_a_laplacian_on_any_number_of_rows(cuda, interpreted_triton):
    model = tanh_network(2, 8, 8, 1, device=cuda)

    def loss(x):
        return (gg.laplacian(model)(x) - model(x)).square().mean()

    batches = [(torch.randn(rows, 2, dtype=torch.float64, device=cuda),) for rows in (30, 30, 301)]
    assert_steps_as_eager(gg.compile(loss, strict=True), loss, batches, model.parameters())


def test_a_penalty_through_a_loop_of_any_length(cuda, interpreted_triton, monkeypatch):
    compiled_for, original = set(), inductor.compile_with_inductor
    monkeypatch.setattr(
        inductor, "compile_with_inductor", lambda *job: compiled_for.add(job[-1]) or original(*job)
    )
    model = nn.GRU(3, 4).to(cuda, torch.float64)

    def loss(x):
        return penalty(model, x)

    batches = [(torch.randn(n, 2, 3, dtype=torch.float64, device=cuda),) for n in (5, 5, 7, 9, 11)]
    assert_steps_as_eager(gg.compile(loss, strict=True), loss, batches, model.parameters())
    assert compiled_for
    assert not any(11 in sizes for sizes in compiled_for)


@pytest.mark.parametrize("name", ["lyapunov", "maml"])
def test_a_workload(name, cuda, interpreted_triton):
    with torch.device(cuda):
        model, loss, args = WORKLOADS[name]()
    args, weights = [x.double() for x in args], model.double().parameters()
    assert_steps_as_eager(gg.compile(loss, strict=True), loss, [args] * 2, weights)
