import pytest
import torch

from gradgrad._backend.replay import Replay
from gradgrad._torch.tracing import traceable
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.stages import TracedStage
from gradgrad._trace.tracer import Tracer

X = torch.tensor([0.5, -1.0, 2.0, 3.0], dtype=torch.float64)


def traced(fn, count=1):
    tracer = Tracer()
    xs = [tracer.placeholder(X.shape, X.dtype, X.device).requires_grad_() for _ in range(count)]
    values = [*map(tracer.value_of, xs)]
    with traceable(), tracer:
        y = fn(*xs)
    return TracedStage(tracer, xs, values, [y], [tracer.value_of(y)], tracer.effects[:])


def run(stage, *inputs):
    return Replay(stage.graph(stage.results))(inputs, ())


def test_each_derivative_is_traced_without_calling_the_function_again():
    calls = []
    first, _ = traced(lambda x: calls.append(x) or x**4).derivative([0], [0], again=True)
    second, _ = first.derivative([0], [0], again=False)
    u, v = X + 1, X - 1
    assert torch.equal(run(first, X, u)[0], 4 * X**3 * u)
    assert torch.equal(run(second, X, u, v)[0], 12 * X**2 * u * v)
    assert len(calls) == 1


def test_no_grad_holds_in_a_derivative():
    def fn(x):
        with torch.no_grad():
            constant = x * x
        return x * constant

    gradient, _ = traced(fn).derivative([0], [0], again=False, unit=True)
    assert torch.equal(run(gradient, X)[0], X * X)


def test_an_input_that_is_not_reached_has_no_gradient():
    stage = traced(lambda x, y: x.detach() * y, count=2)
    gradient, reached = stage.derivative([0], [0, 1], again=False, unit=True)
    assert reached == [1]
    assert [g.tolist() for g in run(gradient, X, -X)] == [X.tolist()]


def test_a_backward_pass_may_not_read_a_new_tensor():
    def fn(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient * X)
        return y

    with pytest.raises(Untraceable, match="a tensor that the forward pass did not"):
        traced(fn).derivative([0], [0], again=False)
