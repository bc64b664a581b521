import gc
import queue
import sys
import threading
import weakref

import pytest
import torch

import gradgrad as gg
from tests.compile.helpers import network, penalty, points


@pytest.mark.parametrize("prepare", [gg.compile, gg.compiling()], ids=["function", "block"])
def test_a_call_leaves_nothing_for_the_garbage_collector_to_free(prepare):
    model, log = network(), []
    loss = prepare(lambda x: log.append(1) or penalty(model, x))
    for _ in range(3):
        loss(points()).backward()
    gc.disable()
    try:
        dropped = weakref.ref(loss(x := points())), weakref.ref(x.untyped_storage())
        del x
        assert [reference() for reference in dropped] == [None, None]
    finally:
        gc.enable()


def test_another_thread_may_read_results_while_this_one_goes_on_noting():
    def run(block):
        torch.manual_seed(0)
        model, results, read = network(), queue.SimpleQueue(), []

        def read_all():
            while (y := results.get()) is not None:
                read.append(y.item())

        with block:
            (reader := threading.Thread(target=read_all)).start()
            for _ in range(40):
                results.put(model(points()).sum())
                penalty(model, points()).backward()
            results.put(None)
            reader.join()
        return read, model[0].weight.grad

    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        torch.testing.assert_close(run(gg.compiling()), run(gg.higher_order()))
    finally:
        sys.setswitchinterval(interval)
