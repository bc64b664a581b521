"""Rows of the Jacobian, from the terms of the sums that give the weights' gradients.

A program runs the backward pass up to those sums, and gives their factors. A row of a sketch is a
sum of a few terms, which is a small matrix product. So the factors of all entries are held, but
the Jacobian never is.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._ir.graph import Node, Value, map_values
from gradgrad._optim.memory import block_rows
from gradgrad._optim.sketch import Deal
from gradgrad._optim.sparsity import Contraction, Sparsity, summed_axes
from gradgrad._optim.weights import as_real

aten = torch.ops.aten


class _Owned(NamedTuple):
    """Contractions whose terms belong to the same entries of a group."""

    contractions: list[Contraction]
    terms: Tensor | None  # A row of terms for each entry. None: term i belongs to entry i.
    present: Tensor | None  # False where a row of `terms` is only filled up.
    owners: Tensor  # The entry of each term. One that belongs to no entry is zero.


class _Products(NamedTuple):
    """For each row, the sum of the products `left.mT @ right`.

    The channels of a layer each give one product. Joined, they are multiplied out in one pass.
    """

    lefts: list[Tensor]
    rights: list[Tensor]

    def multiplied(self) -> Tensor:
        left, right = (torch.cat(x, 1) if x[1:] else x[0] for x in self)
        return left.mT * right if left.shape[1] == 1 else left.mT @ right


class Shares:
    """The rows for one residual, whose entries are split into groups by `masks`.

    `gradients` has, for each parameter, the value that is its gradient, if any is.
    """

    def __init__(
        self, sparsity: Sparsity, masks: Sequence[Tensor], gradients: Sequence[Value | None]
    ) -> None:
        self.masks, self._tail, self._gradients = masks, sparsity.tail, gradients
        self.groups = [mask.flatten().nonzero()[:, 0] for mask in masks]
        summed = {c.value for c in sparsity.owners} | {v for n in self._tail for v in n.results}
        read = [*(value for node in self._tail for value in node.reads()), *filter(None, gradients)]
        operands = [v for c in sparsity.owners for v, _ in c.operands or [(c.value, 0)]]
        self._fixed = [value for value in dict.fromkeys(read) if value not in summed]
        self.factors = list(dict.fromkeys([*operands, *self._fixed]))
        self._owned = [_owned(sparsity, index, group) for index, group in enumerate(self.groups)]
        self._widest = max((prod(map(int, value.shape)) for value in summed if value), default=1)

    def rows(
        self, group: int, factors: Mapping[Value, Tensor], deal: Deal
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Blocks to add to a sketch: the first row of each, its parameter, and its contents."""
        most = max(
            (1 if o.terms is None else o.terms.shape[1] for o in self._owned[group]), default=1
        )
        widths = sum(x.numel() // max(x.shape, default=1) for x in factors.values() if x.numel())
        height = block_rows(max(self._widest, widths * most * deal.places.shape[1]))
        for first, places, signs in deal.blocks(height):
            known: dict[Value, Any] = {}
            for contractions, table, present, _ in self._owned[group]:
                terms, scales = places, signs
                if table is not None and present is not None:
                    terms = table[places].flatten(1)
                    scales = (signs[..., None] * present[places]).flatten(1)
                known |= _sums(contractions, factors, terms, scales)
            for parameter, block in self._finished(known, factors):
                yield first, parameter, block

    def pulled(
        self, group: int, factors: Mapping[Value, Tensor], seeds: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """The sum of a group's rows, each times its seed, for each parameter that it reaches."""
        known: dict[Value, Any] = {}
        for owned in self._owned[group]:
            known |= _sums(owned.contractions, factors, None, seeds[owned.owners][None])
        return ((parameter, block[0]) for parameter, block in self._finished(known, factors))

    def _finished(
        self, known: dict[Value, Any], factors: Mapping[Value, Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Take each row's sums through the rest of the backward pass, which is linear in them."""
        for node in self._tail:
            if any(value in known for value in node.reads()):
                known |= _through(node, known, {value: factors[value] for value in self._fixed})
        for parameter, value in enumerate(self._gradients):
            if value in known:
                block = as_real(_dense(known[value]))
                yield parameter, block.reshape(len(block), -1)


def _owned(sparsity: Sparsity, index: int, group: Tensor) -> list[_Owned]:
    found: list[tuple[Tensor, list[Contraction]]] = []
    for contraction, labellings in sparsity.owners.items():
        labels = labellings[index]
        same = (members for other, members in found if torch.equal(other, labels))
        if (members := next(same, None)) is not None:
            members.append(contraction)
        elif labels.any():
            found.append((labels, [contraction]))
    return [_tabled(contractions, labels, group) for labels, contractions in found]


def _tabled(contractions: list[Contraction], labels: Tensor, group: Tensor) -> _Owned:
    """`labels` has the number of each term's entry plus one, or zero."""
    owners = torch.searchsorted(group, labels.long() - 1)
    if len(labels) == len(group) and torch.equal(labels.long() - 1, group):
        return _Owned(contractions, None, None, owners)
    terms = labels.nonzero()[:, 0]
    entries, order = owners[terms].sort(stable=True)
    counts = torch.bincount(entries, minlength=len(group))
    present = torch.arange(int(counts.max()), device=group.device) < counts[:, None]
    table = terms.new_zeros(present.shape).masked_scatter_(present, terms[order])
    return _Owned(contractions, table, present, owners)


def _sums(
    contractions: Sequence[Contraction],
    factors: Mapping[Value, Tensor],
    terms: Tensor | None,
    scales: Tensor,
) -> dict[Value, Any]:
    """Each contraction with, for each row, only these `terms` times `scales`. `None` is all."""
    taken: dict[tuple[Value, int, bool], Tensor] = {}

    def take(value: Value, axis: int, scaled: bool) -> Tensor:
        """The shape is `(rows, terms, *the other axes)`."""
        if (key := (value, axis, scaled)) not in taken:
            x = factors[value][None] if axis < 0 else factors[value].movedim(axis, 0)
            if terms is None:
                x = x[None]
            else:
                x = x.index_select(0, terms.flatten()).unflatten(0, terms.shape)
            if scaled:
                x = x * scales.to(x.dtype).view(*scales.shape, *[1] * (x.dim() - 2))
            taken[key] = x
        return taken[key]

    found: dict[Value, Any] = {}
    for value, node, operands in contractions:
        if node is None:
            found[value] = take(value, -1, True).sum(1)
        elif len(operands) == 1:
            summed = take(*operands[0], True).sum(1).unsqueeze(operands[0][1] + 1)
            summed = summed.sum([axis + 1 for axis in summed_axes(node)], dtype=value.dtype)
            found[value] = summed.reshape(-1, *value.shape)
        elif node.op.overloadpacket is aten.mm:
            found[value] = _Products([take(*operands[0], True)], [take(*operands[1], False)])
        else:
            left, right = take(*operands[0], True), take(*operands[1], False)
            found[value] = (left * right[..., None]).sum(1)
    return found


def _dense(item: Any) -> Tensor:
    return item.multiplied() if isinstance(item, _Products) else item


def _through(
    node: Node, known: Mapping[Value, Any], fixed: Mapping[Value, Tensor]
) -> dict[Value, Any]:
    """The results of `node` for each row. A sum that is not `known` is zero."""
    results, given = node.results, [known.get(value) for value in node.reads()]
    if node.op is aten.t.default and isinstance(only := given[0], _Products):
        return {results[0]: _Products(only.rights, only.lefts)}  # type: ignore[dict-item]
    shapes = {value.shape for value in (*node.reads(), *results) if value}
    dtypes = {value.dtype for value in (*node.reads(), *results) if value}
    adds = node.op is aten.add.Tensor and len(given) == 2 and not node.kwargs
    if adds and len(shapes) == len(dtypes) == 1 and fixed.keys().isdisjoint(node.reads()):
        first, second = given
        if first is None or second is None:
            total = second if first is None else first
        elif isinstance(first, _Products) and isinstance(second, _Products):
            total = _Products(first.lefts + second.lefts, first.rights + second.rights)
        else:
            total = _dense(first) + _dense(second)
        return {results[0]: total}  # type: ignore[dict-item]
    rows = {value: _dense(known[value]) for value in node.reads() if value in known}
    found = zip(results, _mapped(node, rows, fixed), strict=True)
    return {value: result for value, result in found if value}


def _mapped(node: Node, rows: dict[Value, Tensor], fixed: Mapping[Value, Tensor]) -> list[Tensor]:
    def one_row(*tensors: Tensor) -> Any:
        given = {**fixed, **dict(zip(rows, tensors, strict=True))}

        def read(value: Value) -> Tensor:
            if value in given:
                return given[value]
            zero = torch.zeros((), dtype=value.dtype, device=value.device)
            return zero.expand([*map(int, value.shape)])

        return node.op(*map_values(read, node.args), **map_values(read, node.kwargs))

    result = torch.vmap(one_row)(*rows.values())
    return list(result) if isinstance(result, list | tuple) else [result]
