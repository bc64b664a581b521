"""Compiled functions, blocks and optimizers on native kernels, end to end."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._backend.gpu.driver import LoadedKernel
from tests.backend.harness import Compiled
from tests.devices import mock
from tests.devices.helpers import assert_steps_as_eager, fit_for_a_gpu, penalty
from tests.optim.cases import d, network
from tests.optim.fits import OPTIMIZERS, step
from tests.oracles import tanh_network
from tests.record import loops

native = partial(gg.compile, backend="native", strict=True)


@pytest.fixture
def launches(cuda, monkeypatch):
    """Grows by one with each launch that Python makes."""
    seen, launch = [], LoadedKernel.launch
    monkeypatch.setattr(LoadedKernel, "launch", lambda *args: (seen.append(1), launch(*args)))
    return seen


@contextmanager
def no_waiting():
    """Raises if the host waits for the device."""
    if mock.is_installed():
        before = mock.backend().waits_so_far()
        yield
        if mock.backend().waits_so_far() != before:
            raise RuntimeError("called a synchronizing CUDA operation")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def capture():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(torch.cuda.current_stream().device)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


def batches(device, *shape, count=5):
    return [(torch.randn(shape, dtype=torch.float64, device=device),) for _ in range(count)]


def test_a_compiled_loss_trains_as_in_eager_mode(cuda, launches):
    model = tanh_network(2, 5, 1, device=cuda)
    compiled = native(loss := partial(penalty, model))
    assert_steps_as_eager(compiled, loss, batches(cuda, 70, 2), model.parameters())
    assert 5 <= len(launches) <= 5 * 4


def test_a_step_does_not_wait_for_the_device(cuda, launches):
    model, ((x,), *_) = tanh_network(2, 5, 1, device=cuda), batches(cuda, 70, 2)
    compiled = native(partial(penalty, model))
    for _ in range(3):
        compiled(x).backward()
    launches.clear()
    with no_waiting():
        compiled(x).backward()
    assert launches
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting():
        compiled(x).item()


def test_the_steps_of_a_block_do_not_wait_for_the_device(cuda, launches):
    model, ((x,), *_) = tanh_network(2, 5, 5, 1, device=cuda), batches(cuda, 70, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with gg.compiling(backend="native"):
        for context in [nullcontext] * 5 + [no_waiting] * 2:
            launches.clear()
            with context():
                optimizer.zero_grad()
                penalty(model, x).backward()
                optimizer.step()
        assert launches


def test_a_step_is_replayed_from_one_cuda_graph(cuda, launches):
    model, scale = tanh_network(2, 5, 1, device=cuda), torch.tensor(1.0, dtype=torch.float64)

    def loss(x, scale):
        return penalty(model, x * scale)

    steps = [(x, scale + i) for i, (x,) in enumerate(batches(cuda, 70, 2, count=8))]
    compiled = native(loss, cuda_graphs=True)
    assert_steps_as_eager(compiled, loss, steps[:4], model.parameters())
    launches.clear()
    assert_steps_as_eager(compiled, loss, steps[4:], model.parameters())
    assert not launches
    assert "one CUDA graph" in (text := compiled.explain(*steps[0])) and "native kernel" in text


def test_a_lookup_can_be_part_of_the_callers_own_graph(on_the_gpu, launches):
    compiled = Compiled(lambda x, i: x[i].sin().sum(0), torch.randn(9, 4), torch.randint(9, (50,)))
    table, index = (x.to(on_the_gpu) for x in compiled.check().inputs)
    launches.clear()
    with capture() as graph:
        (found,) = compiled.program([table, index], compiled.sizes)
    assert launches
    index.copy_(index.flip(0) // 2)
    graph.replay()
    torch.testing.assert_close(found, table[index].sin().sum(0))
    if mock.is_installed():  # On a real GPU, the assertion would end the process's use of it.
        index[7] = 9
        with pytest.raises(RuntimeError, match="out of bounds"):
            graph.replay()


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_bad_index_raises_as_on_the_cpu_and_reaches_no_kernel_of_pytorchs(in_a_block, cuda):
    model = nn.Sequential(nn.Embedding(9, 4), tanh_network(4, 8, 8, 1).float()).to(cuda)
    index, block = torch.randint(9, (50,), device=cuda), gg.compiling(backend="native")

    def loss(index):
        vectors = model[0](index)
        return d(model[1](vectors), vectors).square().sum()

    run, wrong = loss if in_a_block else native(loss), index + 5
    asserted = mock.is_installed() and mock.backend().assertions_so_far()
    with (
        pytest.raises(IndexError, match="out of range in self"),
        block if in_a_block else nullcontext(),
    ):
        for each in [index] * 5 + [wrong]:
            run(each).backward()
    assert asserted == (mock.is_installed() and mock.backend().assertions_so_far())
    torch.testing.assert_close(run(index), loss(index))


def test_a_block_with_slices_of_its_points_says_what_it_ran(cuda, launches):
    def trained(block):
        torch.manual_seed(0)
        model = tanh_network(2, 16, 16, 1, device=cuda)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
        with block:
            for (x,) in batches(cuda, 300, 2, count=12):
                optimizer.zero_grad()
                u = model(x.requires_grad_())
                inside = d(d(u, x)[:, :1], x)[40:, 0].square().mean()
                (inside + (u[:40] - x[:40, :1].sin()).square().mean()).backward()
                optimizer.step()
        return [*model.parameters()]

    found = trained(block := gg.compiling(backend="native"))
    torch.testing.assert_close(found, trained(gg.higher_order()))
    assert launches and "native kernel" in block.explain() and "Inductor" not in block.explain()


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["in a block", "with a compiled loss"])
@pytest.mark.parametrize("seed", range(40))
def test_a_random_loop(seed, way, cuda, monkeypatch, without_inductor):
    monkeypatch.setattr(loops, "MOVES", fit_for_a_gpu(loops.MOVES))

    def outcome(block, prepare=lambda losses: losses):
        with cuda:
            loop = loops.Loop(seed)
            with block:
                seen = loop.train(8, prepare)
            return loop.outcome(seen)

    options = {"backend": "native", "cuda_graphs": seed % 2 == 1}
    if way == "in a block":
        found = outcome(gg.compiling(**options))
    else:
        found = outcome(torch.enable_grad(), partial(gg.compile, **options))
    torch.testing.assert_close(found, outcome(gg.higher_order()), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_in_a_native_block(kind, cuda, launches):
    def trained(device, block):
        torch.manual_seed(0)
        model = network(1, 6, 1).to(device)
        points = torch.rand(200, 1, dtype=torch.float64).to(device)

        def residuals():
            x = points.clone().requires_grad_()
            u = model(x)
            return d(d(u, x), x) + u, model(points[:6]) - torch.sin(2 * points[:6])

        optimizer = kind(model.parameters(), max_iter=4)
        with block:
            for _ in range(3):
                step(optimizer, residuals)
        return [weight.detach().cpu() for weight in model.parameters()]

    found = trained(cuda, gg.compiling(backend="native"))
    assert launches
    torch.testing.assert_close(found, trained("cpu", gg.higher_order()), rtol=1e-5, atol=1e-6)
