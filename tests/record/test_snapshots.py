"""Writes that raise no version, between a forward pass and its derivatives."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._record.snapshots import SMALL_BYTES, Snapshot


def on_a_thread(x):
    def write(value):
        thread = threading.Thread(target=lambda: x.data.fill_(value))
        thread.start()
        thread.join()

    return write


WRITERS = {
    "data": lambda x: x.data.fill_,
    "assigned data": lambda x: lambda value: setattr(x, "data", torch.full_like(x, value)),
    "numpy": lambda x: x.detach().numpy().fill,
    "dlpack": lambda x: np.from_dlpack(x.detach()).fill,
    "thread": on_a_thread,
}
SIZES = pytest.mark.parametrize("size", [3, SMALL_BYTES // 4], ids=["small", "large"])
each_writer = pytest.mark.parametrize("writer", WRITERS)


def long_enough(y):
    """The identity, in enough calls to be worth a program."""
    for _ in range(6):
        y = (y * 2) / 2
    return y


@SIZES
@each_writer
def test_each_call_reads_the_contents_of_its_own_time(writer, size):
    w, buffer = torch.ones(size).double().requires_grad_(), torch.zeros(size).double()
    write = WRITERS[writer](buffer)
    with gg.compiling():
        for _ in range(3):
            total = 0
            for value in (1.0, 2.0, 4.0):
                write(value)
                total = total + long_enough(w + buffer).mean()
            assert total.item() == 10


@SIZES
@each_writer
@pytest.mark.parametrize("prepare", [lambda f: f, gg.compile], ids=["block", "function"])
def test_the_backward_pass_reads_a_saved_tensor_as_it_is_then(prepare, writer, size):
    w, scale = torch.ones(size).double().requires_grad_(), torch.zeros(size).double()
    write, loss = WRITERS[writer](scale), prepare(lambda: long_enough(w * scale).sum())
    with gg.higher_order() if prepare is gg.compile else gg.compiling():
        for step in range(4):
            w.grad = None
            write(2.0)
            value = loss()
            if step == 2:
                assert value.item() == 2 * size
            if step >= 2:
                write(5.0)
            value.backward()
            assert (value.item(), w.grad[0].item()) == (2 * size, 5 if step >= 2 else 2)


def test_so_does_an_inner_derivative():
    w, x = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with gg.compiling():
        for _ in range(3):
            w.data.fill_(2)
            y = (w * x).sum()
            w.data.fill_(7)
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            w.data.fill_(2)
            assert slope.tolist() == [7, 7, 7]


@pytest.mark.parametrize("writer", ["data", "numpy"])
@pytest.mark.parametrize("prepare", [lambda f: f, gg.compile], ids=["block", "function"])
def test_a_result_that_its_own_derivative_reads(prepare, writer):
    w = torch.zeros(3, requires_grad=True)
    grown = prepare(lambda: long_enough(w).exp())
    with gg.higher_order() if prepare is gg.compile else gg.compiling():
        for _ in range(3):
            w.grad, y = None, grown()
            WRITERS[writer](y)(3.0)
            total = y.sum()
            total.backward()
            assert (total.item(), w.grad.tolist()) == (9, [3, 3, 3])


def test_a_result_that_is_only_read_through_numpy_stays_compiled():
    w = torch.ones(3, requires_grad=True)
    with gg.compiling() as run:
        for _ in range(5):
            w.grad, y = None, long_enough(w).square()
            assert y.detach().numpy().tolist() == [1, 1, 1]
            y.sum().backward()
            assert w.grad.tolist() == [2, 2, 2]
    assert "obstacle" not in run.explain() and "ran 0 of" not in run.explain()


def test_views_of_results_that_are_read_through_numpy_need_one_program(built):
    """A calculator splits its results by structure, and drops the whole."""
    w = torch.ones(3, requires_grad=True)
    with gg.compiling() as run:
        for _ in range(6):
            y = long_enough(w)
            parts = [*(2 * y).split([1, 2]), *(3 * y).view(1, 3)]
            found = [part.detach().numpy().tolist() for part in parts]
            assert found == [[2], [2, 2], [3, 3, 3]]
            del y, parts
    assert len(built) == 1 and "ran 4 of" in run.explain()


def test_a_write_through_numpy_reaches_the_views_that_still_wait():
    w = torch.ones(3, requires_grad=True)
    with gg.compiling():
        for _ in range(3):
            w.grad, y = None, 2 * long_enough(w)
            head, tail = y[:2], y[1:]
            del y
            head.detach().numpy()[1] = 5
            assert tail.tolist() == [5, 2]
            tail.square().sum().backward()
            (slope,) = torch.autograd.grad(long_enough(w).sum(), w)
            assert w.grad.tolist() == (slope * torch.tensor([0, 20, 8])).tolist()


def test_a_table_that_is_only_indexed_is_not_copied(monkeypatch):
    copied, make = [], Snapshot.__init__
    monkeypatch.setattr(Snapshot, "__init__", lambda *a: copied.append(a[1].numel()) or make(*a))
    table, w = torch.nn.Embedding(50_000, 16), torch.ones(16, requires_grad=True)
    data = torch.ones(50_000, 16)
    gg.compile(lambda rows: (data[rows] @ w).sum())(torch.arange(4)).backward()
    with gg.compiling(), torch.no_grad():
        assert (table(torch.arange(4)) @ w).shape == (4,)
    assert w.grad[0] == 4 and max(copied) <= 64


def test_weights_that_wait_keep_their_gradient_through_a_large_table():
    table, w = torch.ones(50_000, 16), torch.ones(1, 2, requires_grad=True)
    with gg.compiling():
        rows = torch.tensor([[3, 4]])
        F.embedding_bag(rows, table, mode="sum", per_sample_weights=w * 2).sum().backward()
    assert w.grad.tolist() == [[32, 32]]


def test_a_view_that_was_read_through_numpy_stays_in_the_graph():
    w = torch.ones(3, requires_grad=True)
    with gg.compiling():
        head = (2 * w)[:2]
        total = head.square().sum()
        shared = head.detach().numpy()
        head.retain_grad()
        total.backward()
        shared[0] = 7
    assert (head.grad.tolist(), head.tolist()) == ([4, 4], [7, 2])
