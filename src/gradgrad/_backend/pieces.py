"""A graph cut into runs of nodes, each with a program of its own."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Generic, TypeVar

from torch import Tensor

from gradgrad._backend.program import Program
from gradgrad._ir.graph import Graph, Node

Label = TypeVar("Label")


class Pieces(Generic[Label]):
    """Neighbouring nodes with the same label form a piece, and `build` makes its program."""

    def __init__(
        self,
        graph: Graph,
        label: Callable[[Node], Label],
        build: Callable[[Graph, Label], Program],
    ) -> None:
        self._graph = graph
        self._pieces: list[tuple[Graph, Program]] = []
        wanted = set(graph.outputs)
        for key, nodes in reversed([(key, [*run]) for key, run in groupby(graph.nodes, label)]):
            made = dict.fromkeys(value for node in nodes for value in node.results if value)
            read = dict.fromkeys(v for node in nodes for v in node.reads() if v not in made)
            piece = Graph([*read], nodes, [value for value in made if value in wanted], graph.sizes)
            self._pieces.insert(0, (piece, build(piece, key)))
            wanted.update(read)

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        graph = self._graph
        tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        for piece, program in self._pieces:
            results = program([tensors[value] for value in piece.inputs], sizes)
            tensors.update(zip(piece.outputs, results, strict=True))
        return [tensors[value] for value in graph.outputs]

    def explain(self, sizes: tuple[int, ...]) -> str:
        lines = (program.explain(sizes) for _, program in self._pieces)
        return "\n".join(lines) or "nothing to compute"
