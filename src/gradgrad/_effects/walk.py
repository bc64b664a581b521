"""Walking an autograd graph, and telling who made each of its nodes."""

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._torch.history import clock, recorded_at
from gradgrad._torch.nodes import Edges

Maker = TypeVar("Maker")


def nodes_below(
    roots: Iterable[Node | None], follows: Callable[[Node, int], bool] | None = None
) -> Iterator[Node]:
    """`roots` and each node that they reach, nearest first. A search may stop at any point.

    With `follows`, only the edges for which `follows(node, which of its results)` holds count.
    """
    found = list(dict.fromkeys(root for root in roots if root is not None))
    seen = set(found)
    for node in found:
        yield node
        for parent, index in node.next_functions:
            if parent is None or parent in seen:
                continue
            if follows is None or follows(parent, index):
                seen.add(parent)
                found.append(parent)


def upstream(
    last: Iterable[Node],
    known: Container[Node],
    edges_of: Callable[[Node], Edges] = attrgetter("next_functions"),
) -> list[tuple[Node, Edges]]:
    """The nodes that `last` depend on, with their edges, in an order in which they could run.

    Leaves are left out, and so are the nodes in `known` and what lies behind them.
    """
    ordered: list[tuple[Node, Edges]] = []
    seen: set[Node | None] = {None}
    waiting: list[Any] = list(last)
    while waiting:
        item = waiting.pop()
        if type(item) is tuple:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            if item not in known and (edges := edges_of(item)):
                waiting.append((item, edges))
                for parent, _ in edges:
                    waiting.append(parent)
    return ordered


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose `.grad` this node adds to, if it is such a node."""
    return getattr(node, "variable", None)


def leaves_below(outputs: Sequence[Any], leaves: Sequence[Any]) -> list[frozenset[int]]:
    """For each of `outputs`, the places in `leaves` of those that its graph leads to."""
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    found = []
    for output in outputs:
        ends = [output, *map(leaf_of, nodes_below([output.grad_fn]))]
        found.append(frozenset(places[id(end)] for end in ends if id(end) in places))
    return found


class Makers(Generic[Maker]):
    """Who made the nodes of this thread from now on. Autograd numbers them as it makes them."""

    def __init__(self) -> None:
        # Nodes numbered from `_bounds[i]` to below `_bounds[i + 1]` were made by `_makers[i]`.
        self._bounds = [clock()]
        self._makers: list[Maker] = []

    def claim(self, maker: Maker) -> None:
        """The nodes made since the last claim are the work of `maker`."""
        if (number := clock()) > self._bounds[-1]:
            self._bounds.append(number)
            self._makers.append(maker)

    def of(self, node: Node) -> Maker | None:
        index = bisect_right(self._bounds, recorded_at(node)) - 1
        return self._makers[index] if 0 <= index < len(self._makers) else None
