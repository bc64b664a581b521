from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradgrad as gg
from gradgrad._backend import inductor
from gradgrad._backend.backends import build
from gradgrad._backend.cpu import native
from gradgrad._effects.exclusive import build_lock
from tests.backend.cpu.test_native import slope_loss
from tests.graphs import whole_graph


def is_free():
    if free := build_lock().acquire(blocking=False):
        build_lock().release()
    return free


@pytest.mark.parametrize(
    ("backend", "module", "name"),
    [("native", native, "schedule_for"), ("inductor", inductor, "compile_with_inductor")],
)
def test_code_that_is_made_at_the_first_call_is_made_under_the_lock(
    backend, module, name, without_inductor, monkeypatch
):
    original, seen = getattr(module, name), []

    def watched(*args):
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(is_free).result())
        return original(*args)

    monkeypatch.setattr(module, name, watched)
    graph, inputs, sizes = whole_graph(torch.sin, torch.randn(5))
    program = build(graph, backend)
    for _ in range(2):
        torch.testing.assert_close(program(inputs, sizes)[0], inputs[0].sin())
    assert seen == [False]


@pytest.mark.parametrize("backend", ["native", "inductor", "eager"])
def test_a_block_takes_the_back_end_that_it_is_given(backend, monkeypatch):
    asked = set()
    monkeypatch.setattr(
        "gradgrad._backend.backends.build",
        lambda graph, backend, **_: asked.add(backend) or build(graph, "native"),
    )
    loss, x = slope_loss(16), torch.randn(500, 3)
    with gg.compiling(backend=backend):
        for _ in range(60):
            loss(x).backward()
    assert asked == {backend} - {"eager"}


def test_a_block_refuses_an_unknown_back_end():
    with pytest.raises(ValueError, match="backend must be one of 'auto', 'native'"):
        gg.compiling(backend="gpu")
