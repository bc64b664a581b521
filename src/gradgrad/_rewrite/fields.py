"""Where a backward pass may stop, and leave the rest of the way to Taylor mode.

A *field* is a tensor with a few columns, such as a network's output, of which each row is proved
to depend on the same row of the target alone. Its *body* is the graph between the two.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import sympy
from torch.autograd.graph import GradientEdge, Node

from gradgrad._effects.walk import upstream
from gradgrad._ir.graph import Size
from gradgrad._operators.row_layout import RowLayout, follow_rows
from gradgrad._rewrite.columns import FLOATS
from gradgrad._rewrite.hazards import is_tame, may_overflow
from gradgrad._taylor import linear
from gradgrad._taylor.growth import PRODUCTS
from gradgrad._taylor.step import node_kinds
from gradgrad._torch.nodes import kind_of, results_of
from gradgrad._torch.symbolic import expression

Edge = tuple[Node, int]

_MOST_COLUMNS, _MOST_COORDINATES = 32, 256
_RESHAPES = frozenset(node_kinds(f"{linear.RESHAPES} Slice SliceBackward"))
# A cut before one of these serves every column, so that sums of their derivatives can merge.
_MOVES = _RESHAPES | {*node_kinds("Select Alias Clone Index")}


class Unproved(Exception):
    """Taylor mode is not known to give what reverse mode would."""


def shape_of(edge: Edge) -> tuple[Size, ...]:
    return tuple(map(expression, results_of(edge[0])[edge[1]].shape))


def rows_of(target: Edge) -> int:
    """How many axes of `target` are taken to hold rows. A last one holds the coordinates."""
    return max(len(shape_of(target)) - 1, 1)


def _is_narrow(shape: Sequence[Size], most: int) -> bool:
    return all(type(length) is int for length in shape) and 0 < prod(shape) <= most


class Ancestry:
    """What depends on what. `derived` has the fields of each node that stands for derivatives."""

    def __init__(self, most_columns: int = _MOST_COLUMNS) -> None:
        self._most_columns = most_columns
        self.derived: dict[Node, list[Node]] = {}
        self._depends: dict[Edge, dict[Any, bool]] = {}
        self._bodies: dict[tuple[Node, Edge], frozenset[Node] | None] = {}

    def parents(self, node: Node) -> tuple[Any, ...]:
        if node in self.derived:
            return tuple((field, 0) for field in self.derived[node])
        return node.next_functions

    def depends(self, node: Node | None, target: Edge) -> bool:
        if node is None:
            return False
        known = self._depends.setdefault(target, {})
        for each, edges in upstream([node], known, self.parents):
            known[each] = any(edge == target or known.get(edge[0], False) for edge in edges)
        return known.get(node, False)

    def path(self, node: Node, target: Edge) -> tuple[int, ...]:
        """The edges to take from `node` to `target`, which finds it in another trace too."""
        path: list[int] = []
        while target not in (edges := self.parents(node)):
            path.append(next(i for i, edge in enumerate(edges) if self.depends(edge[0], target)))
            node = edges[path[-1]][0]
        return *path, edges.index(target)

    def along(self, node: Node, path: Iterable[int]) -> Edge:
        edge = node, 0
        for index in path:
            edge = self.parents(edge[0])[index]
        return edge

    def body(self, field: Node, target: Edge) -> frozenset[Node] | None:
        """The nodes from `target` to `field`, or None if Taylor mode may not take them."""
        if (field, target) not in self._bodies:
            self._bodies[field, target] = self._proved_body(field, target)
        return self._bodies[field, target]

    def _proved_body(self, field: Node, target: Edge) -> frozenset[Node] | None:
        rows, shape, ours = rows_of(target), shape_of(target), shape_of((field, 0))
        if results_of(field)[1:] or not shape or ours[:rows] != shape[:rows] or 0 in shape:
            return None
        if not (
            _is_narrow(ours[rows:], self._most_columns)
            and _is_narrow(shape[rows:], _MOST_COORDINATES)
        ):
            return None
        nodes = [pair for pair in upstream([field], self.derived) if self.depends(pair[0], target)]
        parents = {parent for _, edges in nodes for parent, _ in edges}
        if any(self.depends(parent, target) for parent in parents if parent in self.derived):
            return None
        body, about = frozenset(node for node, _ in nodes), results_of(target[0])[target[1]]
        kinds = {(each.dtype, each.device) for node in body for each in results_of(node)}
        if about.dtype not in FLOATS or kinds != {(about.dtype, about.device)}:
            return None
        axes = [axis for axis in range(rows) if shape[axis] != 1]
        is_proved = axes and all(map(is_tame, body)) and not may_overflow(nodes)
        return body if is_proved and all(_keeps(a, target, field, body) for a in axes) else None

    def cuts(self, outputs: Sequence[Edge], targets: Sequence[Edge]) -> list[Node]:
        """The first fields and derivatives that a backward pass from `outputs` would meet."""
        roots = [node for node, _ in outputs]
        nodes = [node for node, _ in reversed(upstream(roots, self.derived))]
        reached, shallow, found = dict.fromkeys(roots), set(roots), []
        for node in nodes:
            if node not in reached or not (own := [t for t in targets if self.depends(node, t)]):
                continue
            if node in shallow and self._is_field(node, own) and not self._only_moves(node, own):
                found.append(node)
                continue
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            reached |= dict.fromkeys(parents)
            # A cut in mid-network would leave a term for each of a layer's columns.
            shallow.update(parents if node in shallow and kind_of(node) not in PRODUCTS else ())
        derived = [node for node in reached if node in self.derived]
        return found + [node for node in derived if any(self.depends(node, t) for t in targets)]

    def _is_field(self, node: Node, targets: Sequence[Edge]) -> bool:
        bodies = [self.body(node, target) or () for target in targets]
        is_costly = any(kind_of(inner) in PRODUCTS for body in bodies for inner in body)
        return all(bodies) and is_costly and len({*map(rows_of, targets)}) == 1

    def _only_moves(self, node: Node, targets: Sequence[Edge]) -> bool:
        return kind_of(node) in _MOVES and self._is_field(node.next_functions[0][0], targets)  # type: ignore[arg-type]


def _keeps(axis: int, target: Edge, field: Node, body: Iterable[Node]) -> bool:
    """Whether each row along `axis` stays apart from the others, for any number of them."""
    root, rows = GradientEdge(*target), shape_of(target)[axis]
    if follow_rows(root, axis, GradientEdge(field, 0)) != (RowLayout(axis), []):
        return False
    # That goes by the traced sizes, of which a free one may equal another by chance.
    for node in body:
        if kind_of(node) in _RESHAPES and not _is_narrow(shape_of((node, 0)), 1 << 62):
            layout = follow_rows(root, axis, GradientEdge(node, 0))[0]
            ratio = layout and sympy.sympify(shape_of((node, 0))[layout.axis]) / rows
            if not ratio or sympy.denom(ratio) != 1:
                return False
    return True
