"""Rows of the Jacobian, as the terms of the sums that give the weights' gradients.

One program runs the backward pass up to those sums, and gives their factors. Another multiplies
the factors out for a block of rows. So the factors of all rows are held, but never all the rows.
"""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._ir.graph import Node, Value, map_values
from gradgrad._optim.memory import block_rows
from gradgrad._optim.programs import Part, traced, zeros_for
from gradgrad._optim.sparsity import Contraction, Sparsity, find_sparsity


def _even(count: int, most: int) -> int:
    """The length of the fewest equal pieces, of at most `most`, that cover `count`."""
    return ceil(count / ceil(count / most))


class _Chunk(NamedTuple):
    """Terms that one call multiplies out, and the rows of a block that they are added to."""

    expansion: "_Expansion"
    terms: slice | Tensor
    rows: Tensor | None  # None: they are the block's rows, in order.


class Shares:
    """The rows for one residual. `graph` takes `seed` to the gradients, as its only outputs.

    `columns` has the size of each parameter, and the output that is its gradient, if any is.
    """

    def __init__(
        self,
        part: Part,
        seed: Value,
        columns: Sequence[tuple[int, Value | None]],
        colours: Tensor,
        *,
        compiled: bool,
    ) -> None:
        graph, self._seed = part.graph, part.graph.inputs.index(seed)
        numbers = torch.arange(1, colours.numel() + 1, device=colours.device).view(colours.shape)
        self._masks = [colours == colour for colour in colours.unique()]
        self.passes = len(self._masks)
        sparsity = find_sparsity(graph, seed, [numbers * mask for mask in self._masks])
        summed = {c.value for c in sparsity.owners} | {v for n in sparsity.tail for v in n.results}
        needed = [value for node in sparsity.tail for value in node.reads()] + graph.outputs
        self._fixed = [value for value in dict.fromkeys(needed) if value not in summed]
        factors = [v for c in sparsity.owners for v, _ in c.operands or [(c.value, 0)]]
        self._values = list(dict.fromkeys([*factors, *self._fixed]))
        self._factors = Part(graph, self._values, compiled=compiled)
        self._width = sum(size for size, _ in columns)
        widest = max((prod(map(int, value.shape)) for value in summed if value), default=1)
        self._most = block_rows(max(self._width, widest))
        self._expansions: dict[Any, _Expansion] = {}
        self._recipe = sparsity.tail, self._fixed, columns, compiled
        self._blocks = [list(self._plan(sparsity, i)) for i in range(len(self._masks))]

    def _plan(self, sparsity: Sparsity, colour: int) -> Iterator[tuple[Tensor, list[_Chunk]]]:
        """Each block of one colour: its entries, and the chunks that add up to its rows."""
        entries = self._masks[colour].flatten().nonzero()[:, 0]
        groups: list[tuple[Tensor, list[Contraction]]] = []
        for contraction, owners in sparsity.owners.items():
            same = (members for other, members in groups if torch.equal(other, owners[colour]))
            if (members := next(same, None)) is not None:
                members.append(contraction)
            elif owners[colour].any():
                groups.append((owners[colour], [contraction]))
        height = _even(len(entries), self._most)
        blocks: list[tuple[Tensor, list[_Chunk]]] = [(e, []) for e in entries.split(height)]
        for labels, contractions in groups:
            terms = labels.nonzero()[:, 0]
            rows, order = torch.searchsorted(entries, labels[terms].long() - 1).sort(stable=True)
            counts = torch.bincount(rows // height, minlength=len(blocks)).tolist()
            length = _even(max(counts), self._most)
            key = *contractions, length
            if key not in self._expansions:
                self._expansions[key] = _Expansion(contractions, length, *self._recipe)
            pieces = zip(
                blocks, terms[order].split(counts), (rows % height).split(counts), strict=True
            )
            for (block, chunks), own, places in pieces:
                for some, where in zip(own.split(length), places.split(length), strict=True):
                    if len(some):
                        in_order = _is_range(where, 0, len(block))
                        chunks.append(
                            _Chunk(
                                self._expansions[key],
                                _padded(some, length),
                                None if in_order else where,
                            )
                        )
        return iter(blocks)

    def blocks(self, inputs: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Numbers of entries, and their rows."""
        inputs = list(inputs)
        like = inputs[self._seed]
        for mask, blocks in zip(self._masks, self._blocks, strict=True):
            inputs[self._seed] = mask.to(like.dtype)
            factors = dict(zip(self._values, self._factors(inputs), strict=True))
            for entries, chunks in blocks:
                block = None
                for expansion, terms, rows in chunks:
                    shares = expansion(factors, terms)
                    if rows is None:
                        block = (
                            shares[: len(entries)]
                            if block is None
                            else block + shares[: len(entries)]
                        )
                    else:
                        block = (
                            shares.new_zeros(len(entries), self._width) if block is None else block
                        )
                        block = block.index_add_(0, rows, shares[: len(rows)])
                yield entries, like.new_zeros(len(entries), self._width) if block is None else block


def _is_range(numbers: Tensor, start: int, count: int) -> bool:
    return torch.equal(numbers, torch.arange(start, start + count, device=numbers.device))


def _padded(terms: Tensor, length: int) -> slice | Tensor:
    """`length` terms that start with `terms`, so that one program serves each chunk."""
    if _is_range(terms, first := int(terms[0]), length):
        return slice(first, first + length)
    return torch.cat([terms, terms[:1].expand(length - len(terms))])


class _Expansion:
    """Takes `length` terms of some contractions through the rest of the backward pass."""

    def __init__(
        self,
        contractions: Sequence[Contraction],
        length: int,
        tail: Sequence[Node],
        fixed: Sequence[Value],
        columns: Sequence[tuple[int, Value | None]],
        compiled: bool,
    ) -> None:
        self._operands = list(
            dict.fromkeys(o for c in contractions for o in c.operands or [(c.value, -1)])
        )
        self._fixed = fixed

        def row(terms: Sequence[Tensor], constants: Sequence[Tensor]) -> Tensor:
            given = dict(zip(self._operands, terms, strict=True))
            known = dict(zip(fixed, constants, strict=True))
            known |= {c.value: _term(c, given) for c in contractions}

            def read(value: Value) -> Tensor:
                return known[value] if value in known else zeros_for(value)

            # The tail is linear, so what none of these contractions reaches is zero.
            reached = {c.value for c in contractions}
            for node in tail:
                if not reached.isdisjoint(node.reads()):
                    result = node.op(*map_values(read, node.args), **map_values(read, node.kwargs))
                    results = result if isinstance(result, list | tuple) else [result]
                    known |= {v: x for v, x in zip(node.results, results, strict=True) if v}
                    reached.update(filter(None, node.results))
            return torch.cat(
                [
                    known[value].reshape(-1) if value in reached else terms[0].new_zeros(size)
                    for size, value in columns
                ]
            )

        def block(*tensors: Tensor) -> Tensor:
            terms, constants = tensors[: len(self._operands)], tensors[len(self._operands) :]
            return torch.vmap(row, (0, None))(terms, constants)

        examples = [zeros_for(value, axis, length) for value, axis in self._operands]
        self._part = traced(block, [*examples, *map(zeros_for, fixed)], compiled=compiled)

    def __call__(self, factors: dict[Value, Tensor], terms: slice | Tensor) -> Tensor:
        inputs = [
            factors[value][None] if axis < 0 else factors[value].movedim(axis, 0)[terms]
            for value, axis in self._operands
        ]
        return self._part([*inputs, *(factors[value] for value in self._fixed)])[0]


def _term(contraction: Contraction, given: dict[tuple[Value, int], Tensor]) -> Tensor:
    value, node, operands = contraction
    if node is None:
        return given[value, -1]
    if len(operands) == 2:
        left, right = (given[operand] for operand in operands)
        return (left[:, None] if right.dim() else left) * right
    return node.op(given[operands[0]].unsqueeze(operands[0][1]), *node.args[1:], **node.kwargs)
