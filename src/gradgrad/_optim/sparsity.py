"""Finds which residual entry each number in a backward pass belongs to.

A backward pass from many entries at once keeps them apart, each in its own row, until sums over
the rows give the weights' gradients. Each entry is given a label, and the labels are pushed through
the graph. A sum at which different labels meet is a contraction, and the terms of that sum are the
entries' shares. If labels meet anywhere else, rows mix.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gradgrad._effects.calls import FORM_ONLY, name_of
from gradgrad._ir.graph import Graph, Node, Value, map_values

aten = torch.ops.aten

_NONE = torch.iinfo(torch.int32).max

INDEXING = {
    *(aten.index, aten.index_put, aten.index_select, aten.index_add, aten.gather, aten.scatter_add)
}
# These only move numbers about, or add them up, so they can be run on the labels themselves.
_MOVES = INDEXING | {
    getattr(aten, name)
    for name in """
    alias cat clone constant_pad_nd diagonal diagonal_backward expand flip permute repeat reshape
    roll select select_backward select_scatter slice slice_backward slice_scatter split
    split_with_sizes squeeze stack t transpose tril triu unbind unsafe_split unsqueeze
    """.split()  # noqa: SIM905
}
_ELEMENTWISE = {aten._conj_physical, aten._to_copy, aten.copy, aten.masked_fill, aten.where} | {
    getattr(aten, f"{name}_backward")
    for name in ("elu", "gelu", "hardtanh", "leaky_relu", "mish", "silu", "softplus", "threshold")
}
# These mix the numbers along the axes that their argument at this position names.
_ALONG = {aten._softmax_backward_data: 2, aten._log_softmax_backward_data: 2, aten.cumsum: 1}


class Mixing(Exception):
    """Two entries meet, or may meet, before the sums over rows."""


class Contraction(NamedTuple):
    """`value` is a sum of terms, one for each index along an axis of each of `operands`.

    `node` makes it. Without one, `value` is its own single term.
    """

    value: Value
    node: Node | None
    operands: tuple[tuple[Value, int], ...]


class Sparsity(NamedTuple):
    # For each labelling, the label that each term of a contraction has. 0 marks a term of zeros.
    owners: dict[Contraction, list[Tensor]]
    tail: list[Node]  # What leads from the contractions to the outputs.


def find_sparsity(graph: Graph, seed: Value, labellings: Sequence[Tensor]) -> Sparsity:
    """`graph` is linear in `seed`. A labelling numbers some of its entries, and is 0 elsewhere."""
    labels = {seed: [labelling.to(torch.int32) for labelling in labellings]}
    owners: dict[Contraction, list[Tensor]] = {}
    summed: set[Value | None] = set()
    tail = []
    last_use = {value: node for node in graph.nodes for value in node.reads()}

    def as_one_term(value: Value) -> None:
        if value in labels:
            found = [_merged(each.flatten(), [0]) for each in labels[value]]
            owners[Contraction(value, None, ())] = found

    for node in graph.nodes:
        reads = node.reads()
        if name_of(getattr(node.op, "overloadpacket", node.op)) in FORM_ONLY:
            pass
        elif not summed.isdisjoint(reads):
            for value in reads:
                as_one_term(value)
            tail.append(node)
            summed.update(node.results)
        elif carried := [value for value in reads if value in labels]:
            each = [{v: labels[v][i] for v in carried} for i in range(len(labellings))]
            try:
                results = [_through(node, given, graph) for given in each]
            except Mixing:
                contraction, owners[contraction] = _contracted(node, each)
                summed.add(contraction.value)
            else:
                found = zip(node.results, zip(*results, strict=True), strict=True)
                labels.update((value, list(new)) for value, new in found if value)
        for value in reads:
            if last_use[value] is node and value not in graph.outputs:
                labels.pop(value, None)
    for value in graph.outputs:
        as_one_term(value)
    return Sparsity(owners, tail)


def _merged(labels: Tensor, axes: Sequence[int]) -> Tensor:
    """The one label along `axes`, which are kept."""
    axes = [axis for axis in axes if labels.dim() and labels.shape[axis] != 1]
    if not axes:
        return labels
    if not labels.numel():
        return labels.sum(axes, keepdim=True, dtype=labels.dtype)
    highest = labels.amax(axes, keepdim=True)
    if (labels.where(labels != 0, _NONE).amin(axes, keepdim=True) < highest).any():
        raise Mixing
    return highest


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def summed_axes(node: Node) -> list[int]:
    rank = len(node.args[0].shape)
    named = node.args[1] if node.args[1:] else None
    return [axis % max(rank, 1) for axis in named] if named else list(range(rank))


def _through(node: Node, labels: dict[Value, Tensor], graph: Graph) -> list[Tensor]:
    """The labels of the results of `node`, given those of its arguments."""
    family, args = getattr(node.op, "overloadpacket", None), node.args
    if family in _MOVES:
        return _moved(node, labels, graph)
    if family is None or len(node.results) != 1:
        raise Mixing
    shape = _shape(node.results[0])
    if family in _ELEMENTWISE or torch.Tag.pointwise in node.op.tags:
        spread = [each.expand(shape) for each in labels.values()]
        return [spread[0] if len(spread) == 1 else _merged(torch.stack(spread), [0])[0]]
    if family is aten.view_as_complex:
        return [_merged(labels[args[0]], [-1]).squeeze(-1)]
    if family is aten.view_as_real:
        return [labels[args[0]].unsqueeze(-1).expand(shape)]
    if family in (aten.sum, aten.mean):
        return [_merged(labels[args[0]], summed_axes(node)).reshape(shape)]
    if len(labels) > 1:
        raise Mixing
    ((value, only),) = labels.items()
    if family in _ALONG and value is args[0]:
        return [_merged(only, [args[_ALONG[family]]]).expand(shape)]
    if family in (aten.mm, aten.bmm):
        return [_merged(only, [-1 if value is args[0] else -2]).expand(shape)]
    if family is aten.mv:
        return [_merged(only, [-1]).squeeze(-1).expand(shape)]
    raise Mixing


def _moved(node: Node, labels: dict[Value, Tensor], graph: Graph) -> list[Tensor]:
    family = node.op.overloadpacket
    if family is aten.constant_pad_nd and any(node.args[2:]):
        raise Mixing
    device = next(iter(labels.values())).device

    def run(given: dict[Value, Tensor]) -> list[Tensor]:
        def operand(value: Value) -> Tensor:
            if value in given:
                return given[value]
            if value.dtype.is_floating_point or value.dtype.is_complex:
                return torch.zeros(_shape(value), dtype=torch.int32, device=device)
            if value not in graph.constants:  # An index that changes with the weights.
                raise Mixing
            return graph.constants[value]

        result = node.op(*map_values(operand, node.args), **map_values(operand, node.kwargs))
        return list(result) if isinstance(result, list | tuple) else [result]

    if family in INDEXING:
        (counts,) = run({value: (each != 0).int() for value, each in labels.items()})
        if (counts > 1).any() or node.kwargs.get("alpha", 1) != 1:
            raise Mixing
    return run(labels)


def _contracted(
    node: Node, labellings: list[dict[Value, Tensor]]
) -> tuple[Contraction, list[Tensor]]:
    """`node` as a sum along an axis whose every index has one label, and those labels."""
    family = getattr(node.op, "overloadpacket", None)
    choices: list[tuple[tuple[Value, int], ...]] = []
    if family in (aten.mm, aten.mv) and len(labellings[0]) == 1:
        choices = [((node.args[0], 1), (node.args[1], 0))]
    elif family is aten.sum:
        choices = [((node.args[0], axis),) for axis in summed_axes(node)]
    for operands in choices:
        value, axis = next(operand for operand in operands if operand[0] in labellings[0])
        others = [other for other in range(len(value.shape)) if other != axis]
        with suppress(Mixing):
            owners = [_merged(labels[value], others).flatten() for labels in labellings]
            return Contraction(cast(Value, node.results[0]), node, operands), owners
    raise Mixing
