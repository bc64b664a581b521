"""A graph in which a size depends on data, cut where that size becomes known."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import sympy
import torch

from gradgrad._backend.program import Program
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Graph, Node, Value, is_random


class Split:
    """What `cut` needs, then `cut` in PyTorch, then the rest with the sizes that it gave."""

    def __init__(self, graph: Graph, cut: Node, build: Callable[[Graph], Program]) -> None:
        needed, before = set(cut.reads()), []
        for node in reversed(graph.nodes[: graph.nodes.index(cut)]):
            if needed.intersection(node.results) or is_random(node) or not any(node.results):
                needed.update(node.reads())
                before.append(node)
        taken = {cut, *before}
        after = [node for node in graph.nodes if node not in taken]
        read = {*graph.outputs, *(value for node in (cut, *after) for value in node.reads())}
        early = [value for node in reversed(before) for value in node.results if value in read]
        known: list[Value] = [*graph.inputs, *filter(None, early)]
        results = list(filter(None, cut.results))
        self._new_sizes = {
            size: (i, axis)
            for i, value in enumerate(results)
            for axis, size in enumerate(value.shape)
            if isinstance(size, sympy.Symbol) and size not in graph.sizes
        }
        self._guesses = (max(graph.sizes.values(), default=2),) * len(self._new_sizes)
        sizes = graph.sizes | dict(zip(self._new_sizes, self._guesses, strict=True))
        self._name = str(cut.op)
        self._before = build(replace(graph, nodes=before[::-1], outputs=known[len(graph.inputs) :]))
        self._cut = Replay(replace(graph, inputs=known, nodes=[cut], outputs=results))
        self._after = build(replace(graph, inputs=known + results, nodes=after, sizes=sizes))

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        known = [*inputs, *self._before(inputs, sizes)]
        results = self._cut(known, sizes)
        found = (results[i].shape[axis] for i, axis in self._new_sizes.values())
        return self._after([*known, *results], (*sizes, *found))

    def explain(self, sizes: tuple[int, ...]) -> str:
        cut = (
            f"left to PyTorch: {self._name}, whose size depends on data "
            f"(taken as {self._guesses[0]:,} below)"
        )
        return "\n".join(
            [self._before.explain(sizes), cut, self._after.explain(sizes + self._guesses)]
        )
