from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradgrad._backend import inductor
from gradgrad._backend.backends import build
from gradgrad._backend.cpu import native
from gradgrad._effects.exclusive import build_lock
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
