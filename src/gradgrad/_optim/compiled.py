"""The residuals and their Jacobian, as programs made from the graph of one evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.reverse import pull_back, zeros_for_none
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Graph
from gradgrad._optim.colouring import FEW_ENTRIES, colourings
from gradgrad._optim.linearisation import Block, flat, row_by_row
from gradgrad._optim.programs import Part, traced, zeros_for
from gradgrad._optim.shares import Shares
from gradgrad._optim.sparsity import Mixing
from gradgrad._optim.weights import Weights


class Backward(NamedTuple):
    """The backward pass from one residual, as places among the inputs and outputs of a graph."""

    residual: int
    seed: int
    gradients: tuple[int | None, ...]  # For each parameter.


class _CompiledPullback:
    def __init__(self, graph: Graph, backward: Backward, sizes: list[int], compiled: bool) -> None:
        self._whole, self.backward, self._sizes, self._compiled = graph, backward, sizes, compiled
        self._part = Part(
            graph,
            [graph.outputs[i] for i in backward.gradients if i is not None],
            compiled=compiled,
        )

    def _spread(self, items: Sequence[Any]) -> list[Any]:
        """An item for each gradient, as one for each parameter."""
        rest = iter(items)
        return [None if place is None else next(rest) for place in self.backward.gradients]

    def __call__(self, inputs: Sequence[Tensor], seed: Tensor) -> list[Tensor | None]:
        inputs, place = list(inputs), self.backward.seed
        inputs[place] = seed.view(inputs[place].shape)
        return self._spread(self._part(inputs))

    @cached_property
    def shares(self) -> Shares | None:
        """`None` where rows mix."""
        graph, residual = self._part.graph, self._whole.outputs[self.backward.residual]
        columns = list(zip(self._sizes, self._spread(graph.outputs), strict=True))
        for colours in colourings(self._whole, residual):
            if colours.numel() > max(FEW_ENTRIES, len(colours.unique())):
                # Beside mixing, vmap may lack a rule for an operator that follows the sums.
                with suppress(Mixing, RuntimeError):
                    seed = graph.inputs[self.backward.seed]
                    return Shares(self._part, seed, columns, colours, compiled=self._compiled)
        return None

    def push(self, inputs: Sequence[Tensor], moves: Sequence[Tensor]) -> Tensor:
        pairs = zip(moves, self.backward.gradients, strict=True)
        reached = [move for move, place in pairs if place is not None]
        return self._transposed([*inputs, *reached])[0].flatten()

    @cached_property
    def _transposed(self) -> Part:
        """A graph that is linear in its seed may be differentiated by it: nothing is lost."""
        graph, place = self._part.graph, self.backward.seed
        count, replay = len(graph.inputs), Replay(graph)

        def push(*tensors: Tensor) -> list[Tensor]:
            inputs = list(tensors[:count])
            with torch.enable_grad():
                seed = inputs[place] = torch.zeros_like(inputs[place]).requires_grad_()
                found = pull_back(replay(inputs, ()), [seed], tensors[count:], attach=False)
            return zeros_for_none(found, [seed])

        examples = map(zeros_for, [*graph.inputs, *graph.outputs])
        return traced(push, list(examples), compiled=self._compiled)


class Programs:
    """The first `count` outputs of `graph` are the residuals. It holds none of the user's data."""

    def __init__(
        self,
        graph: Graph,
        count: int,
        backwards: Sequence[Backward],
        sizes: list[int],
        *,
        compiled: bool,
    ) -> None:
        self.forward = Part(graph, graph.outputs[:count], compiled=compiled)
        self.pullbacks = [
            _CompiledPullback(graph, backward, sizes, compiled) for backward in backwards
        ]


class Compiled:
    """Programs with the inputs to run them on. Those that are weights share their memory."""

    def __init__(
        self, programs: Programs, inputs: list[Tensor], weights: Weights, values: list[Tensor]
    ) -> None:
        self._programs, self._inputs, self._weights = programs, inputs, weights
        self.values = values

    def evaluate(self) -> list[Tensor]:
        return flat(self._programs.forward(self._inputs))

    def passes(self) -> int:
        return sum(
            len(self.values[p.backward.residual]) if p.shares is None else p.shares.passes
            for p in self._programs.pullbacks
        )

    def blocks(self) -> Iterator[Block]:
        for pullback in self._programs.pullbacks:
            index = pullback.backward.residual

            def pull(seed: Tensor, pullback: _CompiledPullback = pullback) -> Tensor:
                return self._weights.joined(pullback(self._inputs, seed))

            if pullback.shares is None:
                blocks = row_by_row(self.values[index], self._weights.count, pull)
            else:
                blocks = pullback.shares.blocks(self._inputs)
            for entries, rows in blocks:
                yield index, entries, rows

    def pull(self, seeds: Sequence[Tensor]) -> Tensor:
        total = self._weights.joined([None] * len(self._weights.sizes))
        for pullback in self._programs.pullbacks:
            total += self._weights.joined(pullback(self._inputs, seeds[pullback.backward.residual]))
        return total

    def push(self, move: Tensor) -> list[Tensor]:
        pieces = zip(move.split(self._weights.sizes), self._weights.parameters, strict=True)
        moves = [piece.view(p.shape).to(p.dtype) for piece, p in pieces]
        pushed = {
            p.backward.residual: p.push(self._inputs, moves) for p in self._programs.pullbacks
        }
        return [pushed.get(i, torch.zeros_like(value)) for i, value in enumerate(self.values)]
