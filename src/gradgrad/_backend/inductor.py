"""The back end that hands a graph to Inductor, PyTorch's own compiler."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import sympy
import torch
from torch import Tensor

from gradgrad._backend.loops import run_loop
from gradgrad._backend.replay import Replay
from gradgrad._backend.source import Source
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._torch.inductor import Run, compile_with_inductor


class Inductor:
    """Stretches of nodes are compiled for all sizes at once. A loop runs its body from Python.

    Nodes whose sizes depend on data, and all that follow them, are left to PyTorch's kernels.
    """

    def __init__(self, graph: Graph, cuda_graphs: bool = False) -> None:
        self._graph = graph
        self._pieces: list[tuple[Graph, Run]] = []
        self._account: list[str] = []
        stretches = list(_stretches(graph))
        for index, (kind, nodes) in enumerate(stretches):
            later = [node for _, rest in stretches[index + 1 :] for node in rest]
            piece = _piece(graph, nodes, later)
            if kind == "loop":
                run: Run = _Looping(piece)
                self._account.append(f"a loop over {len(nodes[0].op.body.nodes)} operators")
            elif kind == "kernels":
                run = Replay(piece)
                self._account.append(f"{len(nodes)} calls to PyTorch's kernels")
            else:
                # Each replay of a CUDA graph writes to the same memory, so it must be all there is.
                run = _Compiled(piece, cuda_graphs and len(stretches) == 1)
                self._account.append(f"{len(nodes)} operators, compiled")
            self._pieces.append((piece, run))

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        graph = self._graph
        tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        for piece, run in self._pieces:
            results = run([tensors[value] for value in piece.inputs], sizes)
            tensors.update(zip(piece.outputs, results, strict=True))
        return [tensors[value] for value in graph.outputs]

    def explain(self, sizes: tuple[int, ...]) -> str:
        return "\n".join(["Inductor:", *(f"  {line}" for line in self._account)])


def _stretches(graph: Graph) -> Iterator[tuple[str, list[Node]]]:
    nodes: list[Node] = []
    for index, node in enumerate(graph.nodes):
        shapes = [size for value in node.results if value for size in value.shape]
        unknown = any(
            isinstance(size, sympy.Basic) and not size.free_symbols <= graph.sizes.keys()
            for size in shapes
        )
        # Inductor cannot take a generator, and may drop a check.
        aside = not node.results or node.kwargs.get("generator") is not None
        if not (unknown or aside or isinstance(node.op, Loop)):
            nodes.append(node)
            continue
        if nodes:
            yield "compiled", nodes
            nodes = []
        if unknown:
            yield "kernels", graph.nodes[index:]
            return
        yield "kernels" if aside else "loop", [node]
    if nodes:
        yield "compiled", nodes


def _piece(graph: Graph, nodes: list[Node], later: list[Node]) -> Graph:
    made = dict.fromkeys(value for node in nodes for value in node.results if value)
    read = dict.fromkeys(value for node in nodes for value in node.reads() if value not in made)
    wanted = {*graph.outputs, *(value for node in later for value in node.reads())}
    return Graph(list(read), nodes, [value for value in made if value in wanted], graph.sizes)


class _Compiled:
    def __init__(self, piece: Graph, cuda_graphs: bool) -> None:
        self._piece, self._cuda_graphs = piece, cuda_graphs
        self._replay = Replay(piece)
        self._versions: list[tuple[Callable[..., bool], Run]] = []

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        packed = [tensor.contiguous() for tensor in inputs]
        run = next((run for fits, run in self._versions if fits(sizes)), None)
        if run is None:
            # Inductor may assume more about the sizes than the trace did.
            layouts = _evaluator(self._piece, self._piece.inputs)
            fits, run = compile_with_inductor(
                self._replay, self._piece.inputs, layouts, sizes, self._cuda_graphs
            )
            self._versions.append((fits, run))
        return run(packed, sizes)


class _Looping:
    def __init__(self, piece: Graph) -> None:
        (node,) = piece.nodes
        self._piece, self._node = piece, node
        self._body = Inductor(replace(node.op.body, sizes=piece.sizes))
        self._y_shapes = _evaluator(piece, [y for y in node.results[len(node.args[0]) :] if y])
        self._length = _evaluator(piece, [Value((node.args[3],), torch.int64, torch.device("cpu"))])

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        node, tensors = self._node, dict(zip(self._piece.inputs, inputs, strict=True))
        carries, xs, shared = ([tensors[value] for value in group] for group in node.args[:3])
        ((length,),) = self._length(sizes)
        shapes = self._y_shapes(sizes)
        results = run_loop(node.op, self._body, sizes, shapes, carries, xs, shared, length)
        made = dict(zip(node.results, results, strict=True))
        return [made[value] for value in self._piece.outputs]


def _evaluator(graph: Graph, values: Sequence[Value]) -> Callable[..., list[tuple[int, ...]]]:
    """A function from the graph's sizes to the shapes of `values`."""
    source = Source(graph.sizes)
    source.lines.append(f"return {source.text([value.shape for value in values])}")
    return source.function("sizes")
