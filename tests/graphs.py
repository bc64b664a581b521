"""A loss and its gradients as one graph, for tests of the tracer and of the back ends."""

from gradgrad._autodiff.mode import higher_order
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.tracing import traceable
from gradgrad._trace.calls import CallMode
from gradgrad._trace.stages import TracedStage
from gradgrad._trace.tracer import Tracer


def stand_in(tracer, tensor, dynamic):
    """With `dynamic`, each axis that may be one of rows gets a symbolic size."""

    def may_be_rows(axis, size):
        # Short inner axes hold coordinates, and those of an image stay fixed too.
        return size > 1 and (axis == 0 or (size > 3 and tensor.dim() <= 3))

    shape = [
        tracer.shapes.sizes.new(size) if dynamic and may_be_rows(axis, size) else size
        for axis, size in enumerate(tensor.shape)
    ]
    placeholder = tracer.placeholder(shape, tensor.dtype, tensor.device)
    return placeholder.requires_grad_(tensor.requires_grad)


def whole_graph(fn, *args, dynamic=True):
    """The graph of `fn(*args)`, and the inputs and sizes to run it on.

    The inputs are `args`, then the tensors that `fn` closes over. The outputs are `fn`'s, then, if
    the first is a scalar that requires grad, its gradient by each input that requires grad.
    """
    tracer = Tracer()
    stand_ins = [stand_in(tracer, x, dynamic) for x in args]
    values = [tracer.value_of(x) for x in stand_ins]
    with traceable(), tracer, CallMode(tracer), higher_order():
        outputs = tensors_in(fn(*stand_ins))
    results = [tracer.value_of(y) for y in outputs]
    inputs = [*stand_ins, *tracer.captured.values()]
    values += tracer.captured
    stage = TracedStage(tracer, [*inputs], values, outputs, results, tracer.effects[:])
    if outputs[0].requires_grad and outputs[0].numel() == 1:
        wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
        results = results + stage.derivative([0], wanted, again=False, unit=True)[0].results
    graph = stage.graph(results)
    return graph, [*args, *tracer.captured.values()], tuple(graph.sizes.values())
