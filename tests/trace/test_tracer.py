"""The tracer alone: its graphs run on PyTorch's kernels, so no back end can hide a fault."""

import pytest
import torch
import torch.nn.functional as F

from gradgrad._backend.replay import Replay
from gradgrad._torch.schemas import schema
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.tracer import Tracer
from gradgrad.errors import DerivativeError
from tests.graphs import whole_graph

aten = torch.ops.aten

VIEWS = {
    "select": lambda y: y[1],
    "slice": lambda y: y[1:, ::2],
    "transpose": lambda y: y.t()[0],
    "permute": lambda y: y.view(-1, 1, 3).permute(2, 0, 1)[1],
    "reshape": lambda y: y.view(-1)[2:4],
    "diagonal": lambda y: y[:3].diagonal(),
    "unbind": lambda y: y.unbind(1)[2],
    "split": lambda y: y.split(2, 1)[1],
    "unfold": lambda y: y.unfold(1, 1, 2),
    "detach": lambda y: y.detach(),
}


def operators(graph):
    return [node.op for node in graph.nodes]


def assert_serves(graph, fn, *args):
    """The graph was traced on other data, and on other numbers of rows."""
    sizes = tuple(len(args[0]) for _ in graph.sizes)
    torch.testing.assert_close(list(Replay(graph)(args, sizes)), list(fn(*args)), rtol=0, atol=0)


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_a_view_reaches_its_base_and_earlier_views(name):
    def fn(x):
        y = x * 2
        earlier = y[:, 1:]
        VIEWS[name](y).mul_(-3)
        return y, earlier + 1

    graph, _, _ = whole_graph(fn, torch.rand(5, 3))
    assert not any(schema(op).written for op in operators(graph))
    assert graph.sizes
    assert_serves(graph, fn, torch.rand(8, 3))


def test_a_value_that_was_read_before_a_write_keeps_its_contents():
    def fn(x):
        y = x + 1
        before = y.sin()
        torch.mul(x, x, out=y)
        return before, y.sin()

    assert_serves(whole_graph(fn, torch.rand(5, 3))[0], fn, torch.rand(4, 3))


def test_a_masked_update_has_no_size_that_depends_on_data():
    def fn(x):
        y, mask = x.clone(), x > 0.5
        y[mask] = (-x)[mask]
        return [y]

    graph, _, _ = whole_graph(fn, torch.rand(5, 3))
    assert aten.nonzero.default not in operators(graph)
    assert_serves(graph, fn, torch.rand(9, 3))


def test_a_tensor_from_outside_is_an_input_and_a_literal_is_a_constant():
    w = torch.rand(3)
    graph, inputs, _ = whole_graph(lambda x: x * w + torch.tensor([1.0, 2, 3]), torch.rand(2, 3))
    assert len(graph.inputs) == 2
    assert inputs[1] is w
    assert [constant.tolist() for constant in graph.constants.values()] == [[1, 2, 3]]


def test_python_may_read_a_constant():
    graph, _, _ = whole_graph(lambda x: x * (torch.tensor([1, 2]) + 1).sum().item(), torch.rand(3))
    assert_serves(graph, lambda x: [5 * x], torch.rand(7))


def test_unused_work_is_dropped_but_an_unused_draw_is_not():
    graph, _, _ = whole_graph(lambda x: (x.exp(), torch.rand_like(x), x.sin())[2], torch.rand(3))
    assert operators(graph) == [aten.rand_like.default, aten.sin.default]


def test_running_statistics_are_written_on_the_tape_and_not_for_real():
    mean, variance, tracer = torch.zeros(2), torch.ones(2), Tracer()
    x = torch.tensor([[0.0, 2.0], [2.0, 6.0]])
    with tracer:
        F.batch_norm(x, mean, variance, training=True, momentum=0.5)
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])
    graph = tracer.tape.graph([*tracer.captured], [*map(tracer.value_of, (mean, variance))])
    new = Replay(graph)([*tracer.captured.values()], ())
    assert [statistic.tolist() for statistic in new] == [[0.5, 2], [1.5, 4.5]]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads the data"),
        (lambda x: x.tolist(), r"reads the data in a tensor \(.tolist"),
        (lambda x: x.clone().resize_(2), "changes the shape"),
        (lambda x: x[1:].as_strided([1], [1]), "as_strided on a view"),
        (lambda x: x.grad, "reads .grad"),
        (lambda x: x @ torch.ones(5), "cannot be traced here"),
    ],
)
def test_a_refusal_names_the_line(fn, message):
    with pytest.raises(Untraceable, match=rf"{message}.*test_tracer.py:\d+"):
        whole_graph(fn, torch.rand(3), dynamic=False)


def test_a_refusal_is_kept_even_if_the_function_catches_it():
    tracer, x = Tracer(), torch.ones(())
    with tracer, pytest.raises(Untraceable) as caught:
        x.item()
    assert [*map(str, tracer.refusals)] == [str(caught.value)]


def test_a_stand_in_that_escapes_says_so():
    kept = []
    whole_graph(lambda x: kept.append(x + 1) or x, torch.rand(3))
    with pytest.raises(DerivativeError, match="holds no data"):
        kept[0].sum()
    with pytest.raises(Untraceable, match="from another trace"):
        whole_graph(lambda x: x + kept[0].sum(), torch.rand(3))
