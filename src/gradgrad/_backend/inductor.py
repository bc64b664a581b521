"""The back end that hands a graph to Inductor, PyTorch's own compiler."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from textwrap import indent

import torch
from torch import Tensor

from gradgrad._backend.cuda_graphs import in_cuda_graphs
from gradgrad._backend.hoist import hoist
from gradgrad._backend.loops import run_loop
from gradgrad._backend.pieces import Pieces
from gradgrad._backend.placement import devices_of, host_first, with_scalars_sent
from gradgrad._backend.program import Headed, Program
from gradgrad._backend.prune import first_data_size
from gradgrad._backend.replay import Replay
from gradgrad._backend.source import Source
from gradgrad._backend.split import Split
from gradgrad._effects.exclusive import build_lock
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._torch.inductor import Run, compile_with_inductor

# Inductor may assume more about the sizes than the trace did. Each new version takes seconds.
_MOST_VERSIONS = 8


def inductor_program(graph: Graph, cuda_graphs: bool = False) -> Program:
    """Runs of nodes are compiled for all sizes at once. A loop runs its body from Python."""
    on_cuda = any(device.type == "cuda" for node in graph.nodes for device in devices_of(node))
    wants_graphs = on_cuda and cuda_graphs
    if any("as_strided" in str(node.op) for node in graph.nodes):
        reason = "no CUDA graph, as " * wants_graphs + "as_strided needs PyTorch's own layouts"
        return Headed(reason, Replay(graph))
    if cut := first_data_size(graph):
        return Split(graph, cut, partial(inductor_program, cuda_graphs=cuda_graphs))
    graph = hoist(with_scalars_sent(graph))
    if not on_cuda:
        return _compiled(graph, on_cuda)
    graph = host_first(graph)
    if not wants_graphs:
        return _compiled(graph, on_cuda)
    return in_cuda_graphs(graph, partial(_compiled, on_cuda=True))


def _compiled(graph: Graph, on_cuda: bool) -> Program:
    def kind(node: Node) -> Node | bool:
        """A loop is a piece by itself. For other nodes: whether Inductor gets them."""
        if isinstance(node.op, Loop):
            return node
        # Inductor cannot take a generator, may drop a check, and needs a C++ compiler for the CPU.
        on_host = on_cuda and any(device.type == "cpu" for device in devices_of(node))
        return any(node.results) and node.kwargs.get("generator") is None and not on_host

    def build(piece: Graph, kind: Node | bool) -> Program:
        if isinstance(kind, Node):
            return _Looping(piece, inductor_program(replace(kind.op.body, sizes=piece.sizes)))
        is_work = not all(getattr(node.op, "is_view", False) for node in piece.nodes)
        return _InductorPiece(piece) if kind and is_work else Replay(piece)

    return Pieces(graph, kind, build)


class _InductorPiece:
    def __init__(self, piece: Graph) -> None:
        self._piece, self._replay = piece, Replay(piece)
        self._versions: list[tuple[Callable[..., bool], Run]] = []
        self._chosen: tuple[tuple[int, ...] | None, Run] = None, self._replay
        self._failure: str | None = None

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        if any(tensor.layout is not torch.strided for tensor in inputs):
            return self._replay(inputs, sizes)
        last, run = self._chosen
        if sizes != last:
            run = self._known(sizes) or self._new_version(sizes)
            self._chosen = sizes, run
        return run([tensor.contiguous() for tensor in inputs], sizes)

    def _known(self, sizes: tuple[int, ...]) -> Run | None:
        return next((run for fits, run in self._versions if fits(sizes)), None)

    def _new_version(self, sizes: tuple[int, ...]) -> Run:
        with build_lock():
            return self._known(sizes) or self._compile(sizes)

    def _compile(self, sizes: tuple[int, ...]) -> Run:
        if self._failure or 0 in sizes or len(self._versions) >= _MOST_VERSIONS:
            return self._replay
        inputs = self._piece.inputs
        try:
            version = compile_with_inductor(
                self._replay, inputs, _evaluator(self._piece, inputs), sizes
            )
        except Exception as error:
            self._failure = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
            warnings.warn(
                f"gradgrad could not compile with Inductor ({self._failure}), and runs PyTorch's "
                "kernels instead. The results are the same.",
                RuntimeWarning,
                stacklevel=1,
            )
            return self._replay
        self._versions.append(version)
        return version[1]

    def explain(self, sizes: tuple[int, ...]) -> str:
        if self._failure:
            return f"{self._replay.explain(sizes)}, as Inductor failed ({self._failure})"
        return f"Inductor: {len(self._piece.nodes)} operators, compiled"


class _Looping:
    def __init__(self, piece: Graph, body: Program) -> None:
        (node,) = piece.nodes
        self._piece, self._node, self._body = piece, node, body
        self._y_shapes = _evaluator(piece, [y for y in node.results[len(node.args[0]) :] if y])
        self._length = _evaluator(piece, [Value((node.args[3],), torch.int64, torch.device("cpu"))])

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        node, tensors = self._node, dict(zip(self._piece.inputs, inputs, strict=True))
        carries, xs, shared = ([tensors[value] for value in group] for group in node.args[:3])
        if not node.op.recompute:
            # Otherwise the body would pack them again at every step.
            xs, shared = ([x if x.is_sparse else x.contiguous() for x in y] for y in (xs, shared))
        ((length,),) = self._length(sizes)
        shapes = self._y_shapes(sizes)
        results = run_loop(node.op, self._body, sizes, shapes, carries, xs, shared, length)
        made = dict(zip(node.results, results, strict=True))
        return [made[value] for value in self._piece.outputs]

    def explain(self, sizes: tuple[int, ...]) -> str:
        return f"a loop, with at each step:\n{indent(self._body.explain(sizes), '  ')}"


def _evaluator(graph: Graph, values: Sequence[Value]) -> Callable[..., list[tuple[int, ...]]]:
    """A function from the graph's sizes to the shapes of `values`."""
    source = Source(graph.sizes)
    source.lines.append(f"return {source.text([value.shape for value in values])}")
    return source.function("sizes")
