"""Guesses at which entries of a residual can share a backward pass.

Entries at different points can, and the columns at one point cannot. A wrong guess costs only
time, since each is checked.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from gradgrad._ir.graph import Graph, Node, Value

aten = torch.ops.aten

RESHAPES = {aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias}
_DEEPEST = 16
# Up to this many entries, a backward pass for each costs less than working out their shares.
FEW_ENTRIES = 4


def colourings(graph: Graph, residual: Value) -> Iterator[Tensor]:
    """Tensors of the residual's shape, with one number for each pass. The cheapest come first."""
    makers = {value: node for node in graph.nodes for value in node.results if value}
    guesses = [_across(residual, axis) for axis in range(len(residual.shape))]
    guesses += [_across(residual, 0) * 0, _as_built(residual, makers, _DEEPEST)]
    tried: list[Tensor] = []
    for guess in sorted(guesses, key=lambda colours: len(colours.unique())):
        if not any(torch.equal(guess, other) for other in tried):
            tried.append(guess)
            yield guess


def _across(value: Value, axis: int) -> Tensor:
    """The colours if the points lie along `axis`. With -1, each entry has its own."""
    shape = [int(size) for size in value.shape]
    others = [1 if i == axis else size for i, size in enumerate(shape)]
    return torch.arange(prod(others), device=value.device).view(others).expand(shape)


def _as_built(value: Value, makers: dict[Value, Node], depth: int) -> Tensor:
    """The colours if `value` was joined or flattened from pieces that have a row for each point."""
    node = makers.get(value) if depth else None
    family = getattr(node and node.op, "overloadpacket", None)
    if prod(map(int, value.shape)) <= FEW_ENTRIES:
        return _across(value, -1)
    if node is not None and family in (aten.cat, aten.stack):
        pieces, used = [], 0
        for piece in node.args[0]:
            pieces.append(_as_built(piece, makers, depth - 1) + used)
            used = int(pieces[-1].max()) + 1 if pieces[-1].numel() else used
        return node.op(pieces, *node.args[1:], **node.kwargs)
    if node is not None and family in RESHAPES:
        return _as_built(node.args[0], makers, depth - 1).reshape([*map(int, value.shape)])
    if node is not None and family is not None and torch.Tag.pointwise in node.op.tags:
        for operand in node.reads():
            if operand in makers and operand.shape == value.shape:
                return _as_built(operand, makers, depth - 1)
    return _across(value, 0)
