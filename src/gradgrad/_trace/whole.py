"""A loss and its gradients as one graph, for tests and benchmarks of the back ends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._ir.graph import Graph
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.tracing import recordable
from gradgrad._trace.arguments import stand_in
from gradgrad._trace.calls import CallMode
from gradgrad._trace.recorder import Recorder
from gradgrad._trace.stages import Stage


def whole_graph(
    fn: Callable[..., Any], *args: Tensor, dynamic: bool = True
) -> tuple[Graph, list[Tensor], tuple[int, ...]]:
    """The graph of `fn(*args)`, and the inputs and sizes to run it on. Nothing is guarded.

    The inputs are `args`, then the tensors that `fn` closes over. The outputs are `fn`'s, then, if
    the first is a scalar that requires grad, its gradient by each input that requires grad.
    """
    recorder = Recorder()
    stand_ins = [stand_in(recorder, x, dynamic=dynamic) for x in args]
    values = [recorder.value_of(x) for x in stand_ins]
    with recordable(), recorder, CallMode(recorder), higher_order():
        outputs = tensors_in(fn(*stand_ins))
    results = [recorder.value_of(y) for y in outputs]
    inputs = [*stand_ins, *recorder.captured.values()]
    values += recorder.captured
    stage = Stage(recorder, [*inputs], values, outputs, results, recorder.effects[:])
    if outputs[0].requires_grad and outputs[0].numel() == 1:
        wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
        results = results + stage.derivative([0], wanted, again=False, unit=True)[0].results
    graph = stage.graph(results)
    return graph, [*args, *recorder.captured.values()], tuple(graph.sizes.values())
