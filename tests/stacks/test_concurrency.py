"""Native code beside threads, forks and Ctrl-C."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import gradgrad as gg
from gradgrad._torch.interception import function_mode_count, in_dispatch_mode
from tests.backend.harness import threads
from tests.compile.helpers import assert_as_eager, network, penalty, points


@pytest.fixture
def check():
    model = network()
    loss = partial(penalty, model)
    compiled = gg.compile(loss, backend="native", strict=True, max_traces=1)
    return lambda x: assert_as_eager(compiled, loss, x, parameters=model.parameters())


def test_threads_share_one_compiled_function(check):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [points(rows) for rows in (900, 3_000, 1_000, 4_000) * 8]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_run_it_after_the_parent_has_started_its_threads():
    slope = torch.no_grad()(gg.compile(gg.grad(lambda x: x.sin().sum()), strict=True))
    batches = list(torch.randn(4, 30_000, 3))
    with threads(2):
        slope(batches[0])
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        for x, found in zip(
            batches, DataLoader(batches, None, collate_fn=slope, **options), strict=True
        ):
            torch.testing.assert_close([found, slope(x)], [x.cos()] * 2)


@contextmanager
def interrupted_after(calls):
    """Python takes a signal as a function starts. Only the back end's functions are counted."""
    left, previous = iter(range(calls)), sys.gettrace()

    def count(frame, event, argument):
        if "_backend" in frame.f_code.co_filename and next(left, None) is None:
            raise KeyboardInterrupt

    try:
        sys.settrace(count)
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("calls", [0, 100, 1_000, 10_000, 30_000])
def test_ctrl_c_during_a_build_and_then_during_a_step(calls):
    model, x = network(), points(500)
    loss = partial(penalty, model)
    compiled = gg.compile(loss, strict=True, max_traces=1)
    for moment in (calls, 1):
        with interrupted_after(moment):
            while True:
                compiled(x).backward()
        assert not (function_mode_count() or in_dispatch_mode() or sys.getprofile())
        assert torch.is_grad_enabled() and gc.isenabled()
        assert_as_eager(compiled, loss, x, parameters=model.parameters())
