import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradgrad as gg
from gradgrad._backend import cuda_graphs
from gradgrad._diagnose.audit import LAYERS
from tests.conftest import forget_programs
from tests.devices import mock
from tests.devices.helpers import assert_steps_as_eager, penalty
from tests.oracles import tanh_network, weight_gradients

graphed = partial(gg.compile, cuda_graphs=True, strict=True)


@pytest.fixture
def replays(cuda, monkeypatch):
    """Grows by one graph with each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(g), replay(g)))
    return seen


@pytest.fixture
def batches(cuda):
    def make(*shape, count=6):
        return [(torch.randn(shape, dtype=torch.float64, device=cuda),) for _ in range(count)]

    return make


def test_a_step_is_one_graph(cuda, batches, replays):
    model = tanh_network(2, 5, 1, device=cuda)
    compiled = graphed(loss := partial(penalty, model))
    assert_steps_as_eager(compiled, loss, batches(7, 2), model.parameters())
    assert len(replays) >= 3
    assert len(set(replays)) == 1
    assert "one CUDA graph" in compiled.explain(*batches(7, 2)[0])


def test_a_loop_is_inside_the_graph(cuda, batches, replays):
    model = nn.GRU(3, 4).to(cuda, torch.float64)
    compiled = graphed(loss := partial(penalty, model))
    assert_steps_as_eager(compiled, loss, batches(5, 2, 3), model.parameters())
    assert len(set(replays)) == 1
    assert "no CUDA graph" not in compiled.explain(*batches(5, 2, 3)[0])


def test_a_mask_has_a_graph_for_a_count_that_recurs(cuda, batches, replays):
    model = tanh_network(2, 5, 1, device=cuda)

    def loss(x):
        return model(x[x[:, 0] > 0]).square().sum()

    signs = torch.tensor([1, -1, 1, 1, -1, 1, -1], device=cuda)[:, None]
    same = [(x.abs() * signs,) for (x,) in batches(7, 2)]
    none, one = -same[0][0].abs(), same[0][0].abs() * (torch.arange(7, device=cuda) - 5.5)[:, None]
    compiled = graphed(loss)
    assert_steps_as_eager(compiled, loss, [*same, (none,), (one,), *same], model.parameters())
    assert len(replays) >= 6
    assert "one CUDA graph" in compiled.explain(*same[0])


def test_a_cpu_scalar_is_read_on_every_step(cuda, batches, replays):
    model, scale = tanh_network(2, 5, 1, device=cuda), torch.tensor(2.0, requires_grad=True)

    def loss(x, weight):
        return weight.exp() * penalty(lambda x: model(scale * x), x)

    given = [(x, torch.tensor(i / 4)) for i, (x,) in enumerate(batches(7, 2))]
    assert_steps_as_eager(graphed(loss), loss, given, [scale, *model.parameters()])
    assert replays


def test_a_cpu_scalar_in_a_loop(cuda, batches, replays):
    w = batches(3, 3)[0][0].requires_grad_()

    def loss(xs, rate):
        return gg.scan(lambda h, x: ((h @ w + rate * x).tanh(), None), xs[0], xs)[0].sum()

    given = [(x, torch.tensor(i / 4)) for i, (x,) in enumerate(batches(4, 2, 3))]
    assert_steps_as_eager(graphed(loss), loss, given, [w])
    assert replays


def test_each_replay_draws_anew_and_follows_the_seed(cuda, batches, replays):
    model = tanh_network(2, 5, 1, device=cuda)

    def loss(x):
        return penalty(lambda x: model(x + torch.randn_like(x)) * torch.rand_like(x), x)

    assert_steps_as_eager(graphed(loss), loss, batches(9, 2, count=1) * 6, model.parameters())
    assert replays


def test_sizes_that_recur_get_a_graph_each_up_to_a_limit(cuda, batches, replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_CAPTURES", 2)
    model = tanh_network(2, 5, 1, device=cuda)
    compiled = graphed(loss := partial(penalty, model))
    # The first size has a program of its own. The next, whose size is free, serves the other three.
    given = [batches(rows, 2)[0] for rows in (6, 7, 8, 9) * 5]
    assert_steps_as_eager(compiled, loss, given, model.parameters())
    assert len(set(replays)) == 1 + 2
    accounts = [compiled.explain(*batch) for batch in given[:4]]
    assert ["other sizes have one already" in text for text in accounts] == [False] * 3 + [True]


def test_what_waits_for_the_device_stays_outside(cuda, batches, replays):
    w = batches(3, 3)[0][0].requires_grad_()

    def loss(x):
        return torch.linalg.solve(w @ w.T + x.exp().diag(), x.sin()).square().sum()

    compiled = graphed(loss)
    assert_steps_as_eager(compiled, loss, batches(3), [w])
    assert replays
    assert "may wait for the device" in compiled.explain(*batches(3)[0])


def test_large_inputs_are_not_copied(cuda, batches, replays, monkeypatch, without_inductor):
    monkeypatch.setattr(cuda_graphs, "_MOST_BYTES", 100)
    model = tanh_network(2, 5, 1, device=cuda)
    compiled = graphed(loss := partial(penalty, model))
    assert_steps_as_eager(compiled, loss, batches(7, 2), model.parameters())
    assert not replays
    assert "each replay would copy" in compiled.explain(*batches(7, 2)[0])


def test_a_graph_made_in_inference_mode_serves_outside_it(batches, replays, without_inductor):
    compiled = graphed(lambda x: x.sin().cumsum(0))
    for i, (x,) in enumerate(batches(5, count=10)):
        with torch.inference_mode(i < 5), torch.no_grad():
            torch.testing.assert_close(compiled(x), x.sin().cumsum(0))
    assert replays


def test_threads_share_a_graph(batches, replays, without_inductor):
    compiled, xs = graphed(lambda x: x.sin() * 2), [x for (x,) in batches(5, count=60)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(compiled, xs)], [x.sin() * 2 for x in xs])
    assert replays


def test_threads_take_turns_at_graphs_that_share_memory(batches, replays, without_inductor):
    functions = [lambda x: x.sin().cumsum(0) * 2, lambda x: x.cos().flip(0).exp()]
    compiled, xs = [*map(graphed, functions)], [x for (x,) in batches(5, count=200)]
    for f in compiled * 3:
        f(xs[0])
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda i: compiled[i % 2](xs[i]), range(200))]
    torch.testing.assert_close(found, [functions[i % 2](x) for i, x in enumerate(xs)])
    assert len(set(replays)) == 2


def test_a_graph_outlives_the_one_that_made_the_workspace(cuda, replays, without_inductor):
    if mock.is_installed():
        pytest.skip("needs cuBLAS")

    def captured(*widths):
        model, x = tanh_network(*widths, device=cuda).float(), torch.randn(20_000, 2, device=cuda)
        compiled = graphed(partial(penalty, model))
        for _ in range(4):
            gradients = weight_gradients(compiled(x), model.parameters())
        return lambda: weight_gradients(compiled(x), model.parameters()), gradients

    torch._C._cuda_clearCublasWorkspaces()
    steps = [captured(2, 20, 20, 1), captured(2, 24, 24, 24, 1)]
    first = weakref.ref(replays[0])
    del steps[0], replays[:]
    forget_programs()
    gc.collect()
    assert first() is None
    torch._C._cuda_clearCublasWorkspaces()  # As `torch.compile` does for its own graphs.
    torch.cuda.empty_cache()
    others = [torch.ones(8 << 20, device=cuda) for _ in range(16)]
    ((step, gradients),) = steps
    torch.testing.assert_close(step(), gradients)
    assert replays
    assert all(x.eq(1).all() for x in others)


@pytest.mark.parametrize("asked", [True, False])
def test_a_block_has_graphs_if_asked(asked, cuda, replays):
    def trained(block):
        torch.manual_seed(0)
        model = tanh_network(2, 5, 1, device=cuda)
        optimizer = torch.optim.Adam(model.parameters())
        with block:
            for _ in range(8):
                optimizer.zero_grad()
                penalty(model, torch.randn(7, 2, dtype=torch.float64, device=cuda)).backward()
                optimizer.step()
        return model.state_dict()

    block = gg.compiling(cuda_graphs=asked)
    torch.testing.assert_close(trained(block), trained(gg.higher_order()))
    assert ("A program has one CUDA graph" in block.explain()) == asked
    assert len(replays) >= 3 if asked else not replays


def test_a_block_has_graphs_beside_a_loader_that_pins_memory(cuda, replays, without_inductor):
    if mock.is_installed():
        pytest.skip("needs pinned memory")
    points = torch.randn(2000, 2, dtype=torch.float64)

    def trained(block):
        torch.manual_seed(0)
        model = tanh_network(2, 5, 1, device=cuda)
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        with block:
            for x in DataLoader(points, 48, num_workers=2, prefetch_factor=8, pin_memory=True):
                optimizer.zero_grad()
                (loss := penalty(model, x.to(cuda, non_blocking=True))).backward()
                optimizer.step()
                losses.append(loss.detach())
        return losses, model.state_dict()

    torch.testing.assert_close(trained(gg.compiling(cuda_graphs=True)), trained(gg.higher_order()))
    assert len(replays) >= 30


def test_a_graph_made_with_tf32_does_not_outlast_the_switch(cuda, without_inductor):
    compiled, x = graphed(lambda x: x @ x.sin()), torch.rand(256, 256, device=cuda)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        for _ in range(5):
            compiled(x)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    for _ in range(5):
        torch.testing.assert_close(compiled(x), x @ x.sin())


def test_each_stream_has_a_graph_of_its_own(cuda, batches, replays, without_inductor):
    if mock.is_installed():
        pytest.skip("needs real streams")
    compiled, found = graphed(lambda x: (x @ x.sin()).tanh() @ x), []
    xs, streams = [x for (x,) in batches(300, 300, count=40)], [torch.cuda.Stream() for _ in "ab"]
    torch.cuda.synchronize()
    for i, x in enumerate(xs):
        with torch.cuda.stream(streams[i % 2]):
            found.append(compiled(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, [(x @ x.sin()).tanh() @ x for x in xs])
    assert len(set(replays)) == 2


def test_inside_the_callers_own_capture(cuda, batches):
    if mock.is_installed():
        pytest.skip("needs real streams")
    compiled, (x,) = graphed(lambda x: x.sin() * 2), batches(5)[0]
    for _ in range(5):
        compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(y, x.sin() * 2)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["PyTorch's", "Inductor's"])
@pytest.mark.parametrize(
    "name", [name for name in LAYERS if name not in ("EmbeddingBag", "ctc_loss")]
)
def test_a_penalty_through_each_layer(name, kernels, cuda, batches, replays, request):
    if kernels == "PyTorch's":
        request.getfixturevalue("without_inductor")
    elif mock.is_installed():
        pytest.skip("the mock can launch no Triton kernel")
    layer, shapes = LAYERS[name].make(), LAYERS[name].shapes
    w = batches(shapes[0][-1])[0][0].requires_grad_()
    weights = [*layer.to(cuda, torch.float64).parameters()] if isinstance(layer, nn.Module) else []

    def loss(x, *others):
        return penalty(lambda x: layer(x * w, *others), x)

    given = [[batches(*shape)[0][0] for shape in shapes] for _ in range(5)]
    assert_steps_as_eager(graphed(loss), loss, given, [w, *weights])
    assert replays
