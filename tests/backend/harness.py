"""Runs a function through the native back end, and compares it with eager PyTorch."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from gradgrad._autodiff.mode import higher_order
from gradgrad._backend.cpu import native
from gradgrad._backend.cpu.native import Native
from gradgrad._backend.cpu.processor import host
from gradgrad._backend.gpu.native import GpuNative
from gradgrad._backend.prune import prune
from gradgrad._backend.schedule.layout import Stage
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._ir.primitives import Call
from gradgrad._torch.pytree import tensors_in
from tests.graphs import whole_graph


def narrower_targets():
    """Processors with narrower vectors, whose code this one can run too."""
    sse = replace(host(), cpu="x86-64", features="+sse2", has_vector_library=False)
    avx2 = replace(host(), cpu="haswell", features="+avx2,+fma")
    if not host().triple.startswith("x86_64"):
        return []
    return [target for target in (sse, avx2) if target.vector_bytes < host().vector_bytes]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def poisoned_memory():
    """New memory holds NaN, so that what is read before it is written cannot pass by luck."""
    for memory, *_ in native._workspaces:
        memory.fill_(255)
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)  # It fills `torch.empty`.
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def largest(x):
    is_measured = x.is_floating_point() and x.numel()
    return x.detach().nan_to_num(0, 0, 0).abs().max().item() if is_measured else 0.0


def moved_to(graph, device):
    """The graph that the same code would give with all of its tensors on `device`."""
    values = {}

    def moved(thing):
        if isinstance(thing, Value):
            return values.setdefault(thing, replace(thing, device=device))
        if isinstance(thing, list | tuple):
            return type(thing)(map(moved, thing))
        if isinstance(thing, dict):
            return {name: moved(item) for name, item in thing.items()}
        return device if isinstance(thing, torch.device) else thing

    def moved_node(node):
        op = node.op
        if isinstance(op, Loop):
            op = replace(op, body=moved_to(op.body, device))
        return Node(op, moved(node.args), moved(node.kwargs), moved(node.results))

    constants = {moved(value): tensor.to(device) for value, tensor in graph.constants.items()}
    nodes = [*map(moved_node, graph.nodes)]
    return Graph(moved(graph.inputs), nodes, moved(graph.outputs), graph.sizes, constants)


class Compiled:
    """`fn(*args)`, and if that is a scalar, its gradient by each input that requires one.

    The tensors are on the CPU, and so is the eager run. The program runs on `device`, which the
    fixture `on_each_target` sets.
    """

    device = torch.device("cpu")

    def __init__(self, fn, *args, target=None, dynamic=True):
        self.fn, self.args = fn, args
        graph, self.inputs, self.sizes = whole_graph(fn, *args, dynamic=dynamic)
        self.graph = prune(graph)
        if self.device.type == "cuda":
            self.program = GpuNative(moved_to(self.graph, self.device), self.device)
        else:
            self.program = Native(self.graph, target)

    def __call__(self):
        with torch.no_grad(), poisoned_memory():
            if self.device.type == "cpu":
                return self.program(self.inputs, self.sizes)
            results = self.program([x.to(self.device) for x in self.inputs], self.sizes)
        return [y.cpu() for y in results]

    def eager(self):
        with higher_order():
            outputs = tensors_in(self.fn(*self.args))
        if not (outputs[0].requires_grad and outputs[0].numel() == 1):
            return outputs
        wanted = [x for x in self.inputs if x.requires_grad]
        gradients = torch.autograd.grad(outputs[0], wanted, allow_unused=True)
        return [*outputs, *(gradient for gradient in gradients if gradient is not None)]

    @cached_property
    def schedule(self):
        if self.device.type == "cuda":
            return self.program.schedule(self.sizes)
        return self.program.schedule(self.sizes, torch.get_num_threads())

    @property
    def stages(self):
        return self.schedule.stages

    @property
    def regions(self):
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def left_to_pytorch(self):
        calls = [stage.node.op for stage in self.stages if isinstance(stage, Call)]
        return [op for op in calls if op is not torch.scalar_tensor]

    def check(self):
        """Agreement to a few hundred roundings of each result's largest element."""
        results, expected = self(), self.eager()
        scales = [*map(largest, expected)]
        # Where terms cancel, as in the gradient of a normalised vector's length, float64's rounding
        # of those terms is all that is left.
        noise = 1e-13 * min(max(scales), 100)
        for got, want, scale in zip(results, expected, scales, strict=True):
            tolerance = 0.0
            if want.is_floating_point():
                relative = {torch.float32: 3e-5, torch.float64: 1e-11}[want.dtype]
                tolerance = max(relative * scale, noise)
            torch.testing.assert_close(got, want.detach(), rtol=0, atol=tolerance, equal_nan=True)
        return self
