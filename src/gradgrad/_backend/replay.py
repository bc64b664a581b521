"""The plainest back end: each node is a call to PyTorch's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import sympy
import torch

from gradgrad._backend.loops import run_loop
from gradgrad._backend.program import Program
from gradgrad._backend.source import Code, Source
from gradgrad._ir.graph import Graph, Loop, Node, Value, map_values

_UNKNOWN_SIZE = 2


def flat_results(result: object) -> list[object]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in flat_results(item)]
    return [result]


def call_line(
    source: Source,
    node: Node,
    operand: Callable[[Value], Code],
    targets: list[Code],
    build: Callable[[Graph], Program],
) -> str:
    """The statement that runs `node` in PyTorch. `build` compiles the body of a loop."""
    op, args = node.op, map_values(operand, node.args)
    if isinstance(op, Loop):
        body = build(replace(op.body, sizes=dict(source.symbols)))
        shapes = [y.shape for y in node.results[len(args[0]) :] if y]
        op, args = run_loop, (op, body, tuple(source.symbols), shapes, *args)
    call = source.call(op, args, map_values(operand, node.kwargs))
    if not targets:
        return call
    return f"{source.text(targets)} = {source.name_of(flat_results)}({call})"


class Replay:
    def __init__(self, graph: Graph) -> None:
        self._calls = len(graph.nodes)
        source = Source(graph.sizes)
        names = {value: source.name_of(tensor) for value, tensor in graph.constants.items()}

        def name(value: Value) -> Code:
            return names.setdefault(value, Code(f"v{len(names)}"))

        last_use = {value: node for node in graph.nodes for value in node.reads()}
        kept = {*graph.outputs, *graph.constants}
        source.lines.append(f"{source.text(map_values(name, graph.inputs))} = inputs")
        for node in graph.nodes:
            targets = [name(value) if value else Code("_") for value in node.results]
            source.lines.append(call_line(source, node, name, targets, Replay))
            for value in filter(None, node.results):
                for axis, size in enumerate(value.shape):
                    if isinstance(size, sympy.Symbol) and size not in source.symbols:
                        source.symbols[size] = _UNKNOWN_SIZE
                        source.lines.append(f"{size} = {name(value)}.shape[{axis}]")
            dead = {names[v] for v in node.reads() if last_use[v] is node and v not in kept}
            source.lines += [f"del {dead_name}" for dead_name in sorted(dead)]
        source.lines.append(f"return {source.text(map_values(name, graph.outputs))}")
        self._run = source.function("inputs, sizes")

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        return self._run(inputs, sizes)

    def explain(self, sizes: tuple[int, ...]) -> str:
        return f"{self._calls} calls to PyTorch's kernels"
