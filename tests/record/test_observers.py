"""Tools that watch PyTorch work see, inside a block, what they see outside."""

import io

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.compile.helpers import network, penalty, points

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Anomaly")


def test_the_profiler_sees_each_operator_and_the_block_then_goes_on():
    model = network()
    with gg.compiling() as run:
        for step in range(8):
            waiting = model(points())
            if step == 3:
                with torch.autograd.profiler.profile(record_shapes=True) as profile:
                    (waiting.sum() + penalty(model, points())).backward()
            else:
                (waiting.sum() + penalty(model, points())).backward()
    assert "aten::tanh_backward" in {event.name for event in profile.function_events}
    assert "6 of 8 steps" in run.explain() and "under the profiler" in run.explain()


@pytest.mark.parametrize("prepare", [gg.compiling(), gg.compile], ids=["block", "function"])
def test_anomaly_detection_names_the_operator(prepare):
    model = network()

    @prepare
    def loss(shift):
        return penalty(model, points()) + (model(points()).square() + shift).sqrt().sum()

    for _ in range(3):
        loss(torch.tensor(1.0)).backward()
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward"):
        loss(torch.tensor(-9.0)).backward()


def test_a_trace_takes_an_example_that_is_waiting():
    model, x = network(), points()
    with gg.compiling():
        with torch.no_grad():
            example = network(outputs=2)(points())
        traced = torch.jit.trace(model, example)
    torch.testing.assert_close(traced(x), model(x))


def test_a_script_is_saved_with_the_statistics_that_were_waiting():
    model, file = network(nn.BatchNorm1d(5)), io.BytesIO()
    with gg.compiling():
        scripted = torch.jit.script(model)
        model(points())
        torch.jit.save(scripted, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert model[1].running_mean.any()


def test_torch_compile_runs_inside_a_block_which_then_goes_on():
    first, model, x = network(outputs=2), network(nn.SiLU()), points()
    with gg.compiling() as run:
        found = torch.compile(model, backend="eager", fullgraph=True)(first(x))
        found.sum().backward()
        for _ in range(3):
            penalty(model, x).backward()
    torch.testing.assert_close(found, model(first(x)))
    assert first[0].weight.grad.any() and "2 of 4 steps" in run.explain()
