"""Rows of the Jacobian, from the terms of the sums that give the weights' gradients.

A program runs the backward pass up to those sums, and gives their factors. A row of a sketch is a
sum of a few terms, which is a small matrix product. So the factors of all entries are held, but
the Jacobian never is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._ir.graph import Node, Value, map_values
from gradgrad._optim.colouring import RESHAPES
from gradgrad._optim.memory import block_rows
from gradgrad._optim.sketch import Deal
from gradgrad._optim.sparsity import Contraction, Sparsity, summed_axes
from gradgrad._optim.weights import as_real

aten = torch.ops.aten

# Contractions that add up to one value, each with whether it is transposed on the way. A layer's
# weight has one for each derivative that passes through the layer.
_Summands = list[tuple[Contraction, bool]]


class _Ownership(NamedTuple):
    """Which entry of a group each term of some summands belongs to."""

    summands: _Summands
    owners: Tensor  # The entry of each term. A term that belongs to no entry is zero.
    terms: Tensor  # A row of terms for each entry.
    present: Tensor  # False where a row of `terms` is only filled up.


class _OuterProducts:
    """A value that is the sum over `i` of the outer product of `left[i]` and `right[i]`."""

    def __init__(self, ownership: _Ownership, factors: Mapping[Value, Tensor]) -> None:
        pairs = [_operands(each, factors)[:: -1 if t else 1] for each, t in ownership.summands]
        self._left, self._right = (
            torch.cat(x) if x[1:] else x[0] for x in zip(*pairs, strict=True)
        )
        self._ownership = ownership

    def block_height(self, deal: Deal) -> int:
        a, b = self._left.shape[1], self._right.shape[1]
        return block_rows(a * b + (a + b) * deal.places.shape[1] * self._ownership.terms.shape[1])

    def rows(self, deal: Deal) -> Tensor:
        terms = self._ownership.terms[deal.places].flatten(1)
        signs = (deal.signs[..., None] * self._ownership.present[deal.places]).flatten(1)
        left, right = (
            x.index_select(0, terms.flatten()).unflatten(0, terms.shape)
            for x in (self._left, self._right)
        )
        (left if left.shape[2] < right.shape[2] else right).mul_(signs.to(left.dtype)[..., None])
        return left.mT * right if terms.shape[1] == 1 else left.mT @ right

    def pulled(self, seeds: Tensor) -> Tensor:
        scales = seeds[self._ownership.owners, None].to(self._left.dtype)
        if self._left.shape[1] < self._right.shape[1]:
            return ((self._left * scales).T @ self._right)[None]
        return (self._left.T @ (self._right * scales))[None]


class Shares:
    """The rows for one residual, whose entries are split into groups by `masks`.

    `gradients` has, for each parameter, the value that is its gradient, if any is.
    """

    def __init__(
        self, sparsity: Sparsity, masks: Sequence[Tensor], gradients: Sequence[Value | None]
    ) -> None:
        self.masks, self._gradients = masks, gradients
        self.groups = [mask.flatten().nonzero()[:, 0] for mask in masks]
        sums, self._tail = _folded(sparsity)
        self._feeds_tail = {value for node in self._tail for value in node.reads()}
        made = [value for node in self._tail for value in node.results if value]
        read = dict.fromkeys(
            [*(v for n in self._tail for v in n.reads()), *filter(None, gradients)]
        )
        self._fixed = [value for value in read if value not in sums and value not in made]
        operands = [v for c in sparsity.owners for v, _ in c.operands or [(c.value, 0)]]
        self.factors = list(dict.fromkeys([*operands, *self._fixed]))
        self._widest = sum(prod(map(int, value.shape)) for value in {*self._feeds_tail, *made})
        self._ownerships: list[dict[Value, _Ownership]] = [{} for _ in masks]
        for index, group in enumerate(self.groups):
            labels = {each: labellings[index] for each, labellings in sparsity.owners.items()}
            for value in read:
                if summands := [s for s in sums.get(value, ()) if labels[s[0]].any()]:
                    joined = torch.cat([labels[each] for each, _ in summands])
                    self._ownerships[index][value] = _ownership(summands, joined, group)

    def rows(
        self,
        group: int,
        factors: Mapping[Value, Tensor],
        deals: Sequence[Deal],
        seeds: Tensor | None,
    ) -> Iterator[tuple[int | None, int, Tensor]]:
        """Blocks to add to a sketch: the first row of each, its parameter, and its contents.

        A block with no first row is the sum of the group's rows, each times its seed.
        """

        def blocks(
            height: Callable[[Deal], int], sums: Mapping[Value, _OuterProducts]
        ) -> Iterator[tuple[int | None, dict[Value, Tensor]]]:
            if seeds is not None:
                yield None, {value: each.pulled(seeds) for value, each in sums.items()}
            for block in (block for deal in deals for block in deal.blocks(height(deal))):
                yield block.first, {value: each.rows(block) for value, each in sums.items()}

        later = {}
        for value, ownership in self._ownerships[group].items():
            products = _OuterProducts(ownership, factors)
            if value in self._feeds_tail:
                later[value] = products
                continue
            for first, known in blocks(products.block_height, {value: products}):
                yield from self._by_parameter(first, known)

        def height(deal: Deal) -> int:
            return min(block_rows(self._widest), *(x.block_height(deal) for x in later.values()))

        fixed = {value: factors[value] for value in self._fixed}
        for first, known in blocks(height, later) if later else ():
            known = {value: x.reshape(len(x), *map(int, value.shape)) for value, x in known.items()}
            found = torch.vmap(partial(self._through_tail, list(known), fixed))(*known.values())
            yield from self._by_parameter(first, {self._gradients[i]: x for i, x in found.items()})

    def _through_tail(
        self, sums: Sequence[Value], fixed: Mapping[Value, Tensor], *tensors: Tensor
    ) -> dict[int, Tensor]:
        """One row's gradient for each parameter. The tail is linear, and other sums are zero."""
        known = dict(zip(sums, tensors, strict=True))

        def read(value: Value) -> Tensor:
            if value in known or value in fixed:
                return known[value] if value in known else fixed[value]
            return torch.zeros((), dtype=value.dtype, device=value.device).expand(_shape(value))

        for node in self._tail:
            if any(value in known for value in node.reads()):
                result = node.op(*map_values(read, node.args), **map_values(read, node.kwargs))
                results = result if isinstance(result, list | tuple) else [result]
                known.update((v, x) for v, x in zip(node.results, results, strict=True) if v)
        return {i: known[v] for i, v in enumerate(self._gradients) if v is not None and v in known}

    def _by_parameter(
        self, first: int | None, known: Mapping[Any, Tensor]
    ) -> Iterator[tuple[int | None, int, Tensor]]:
        for parameter, value in enumerate(self._gradients):
            if value is not None and value in known:
                yield first, parameter, as_real(known[value]).reshape(len(known[value]), -1)


def _folded(sparsity: Sparsity) -> tuple[dict[Value, _Summands], list[Node]]:
    """The values that are plain sums of contractions, and the nodes that do anything else."""
    sums: dict[Any, _Summands] = {each.value: [(each, False)] for each in sparsity.owners}
    rest = []
    for node in sparsity.tail:
        reads, result = node.reads(), node.results[0]
        family, found = getattr(node.op, "overloadpacket", None), None
        if all(value in sums and result and value.dtype is result.dtype for value in reads):
            first = sums[reads[0]]
            is_vector = sum(size != 1 for size in reads[0].shape) < 2
            if family in RESHAPES or (family is aten.t and is_vector):
                found = first
            elif family is aten.t and all(_sides(*s) == _shape(reads[0]) for s in first):
                found = [(each, not transposed) for each, transposed in first]
            elif family is aten.add and len(node.args) == len(reads) == 2 and not node.kwargs:
                both = first + sums[reads[1]]
                alike = reads[0].shape == reads[1].shape and len({_sides(*s) for s in both}) == 1
                found = both if alike else None
        if found is None:
            rest.append(node)
        else:
            sums[result] = found
    return sums, rest


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def _sides(contraction: Contraction, transposed: bool) -> tuple[int, int]:
    """The lengths of the two vectors in each of its outer products."""
    size = prod(_shape(contraction.value))
    left = _shape(contraction.value)[0] if len(contraction.operands) == 2 else 1
    return (size // max(left, 1), left) if transposed else (left, size // max(left, 1))


def _operands(contraction: Contraction, factors: Mapping[Value, Tensor]) -> tuple[Tensor, Tensor]:
    """Two matrices with a row for each term. A plain sum has a column of ones on the left."""
    value, node, operands = contraction
    if len(operands) == 2:
        left, right = (factors[operand].movedim(axis, 0) for operand, axis in operands)
        return left, right.reshape(len(right), -1)
    if node is None:
        right = factors[value][None]
    else:
        ((operand, axis),) = operands
        right = factors[operand].to(value.dtype)
        if others := [other for other in summed_axes(node) if other != axis]:
            right = right.sum(others, keepdim=True)
        right = right.movedim(axis, 0)
    return right.new_ones(len(right), 1), right.reshape(len(right), -1)


def _ownership(summands: _Summands, labels: Tensor, group: Tensor) -> _Ownership:
    """`labels` has the number of each term's entry plus one, or zero."""
    owners, terms = torch.searchsorted(group, labels.long() - 1), labels.nonzero()[:, 0]
    entries, order = owners[terms].sort(stable=True)
    counts = torch.bincount(entries, minlength=len(group))
    present = torch.arange(int(counts.max()), device=group.device) < counts[:, None]
    table = terms.new_zeros(present.shape).masked_scatter_(present, terms[order])
    return _Ownership(summands, owners, table, present)
