"""Work on a slice of the rows, redone on all of them under a mask.

Trainers send all points through the network at once, and then slice the rows among their
conditions. Each slice would have a tiling of its own, so the region would end there, and its
backward pass would have to fetch every activation from memory.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradgrad._backend.prune import prune
from gradgrad._ir.graph import Graph, Node, Size, Value, map_values
from gradgrad._ir.sizes import canonical

aten = torch.ops.aten

# Each slice costs as much as all rows. That is nothing beside a network, if they are narrow.
_WIDEST = 16
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_KEEP_ROWS = (aten.clone, aten._to_copy, aten.alias, aten.detach)
# By the place of their axis among the arguments.
_ALONG_AN_AXIS = {
    **dict.fromkeys((aten.slice.Tensor, aten.select.int, aten.unsqueeze.default), 1),
    **dict.fromkeys((aten.squeeze.dim, aten.sum.dim_IntList, aten.mean.dim), 1),
    **dict.fromkeys((aten.slice_backward.default, aten.select_backward.default), 2),
}
_TAKE_A_SHAPE = (aten.slice_backward.default, aten.select_backward.default, aten.reshape.default)


class Window(NamedTuple):
    """`length` rows from `start`, out of `rows`."""

    start: Size
    length: Size
    rows: Size


def widened(graph: Graph) -> Graph:
    widener = _Widener()
    for node in graph.nodes:
        widener.add(node)
    return prune(replace(graph, nodes=widener.nodes)) if widener.has_changed else graph


class _Widener:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.has_changed = False
        self._costly: set[Value] = set()  # Computed from a matrix product.
        self._wide: dict[Value, tuple[Value, Window]] = {}
        self._spread: dict[Value, Value] = {}  # What an `expand` repeats.

    def add(self, node: Node) -> None:
        """The narrow form of each node is kept too, and is pruned if nothing reads it."""
        reads = node.reads()
        if node.op in _PRODUCTS or not self._costly.isdisjoint(reads):
            self._costly.update(filter(None, node.results))
        if node.op is aten.expand.default:
            self._spread[node.results[0]] = node.args[0]  # type: ignore[index]
        windows = {self._wide[value][1] for value in reads if value in self._wide}
        result = node.results[0] if len(node.results) == 1 else None
        if result is not None and len(windows) == 1:
            (window,) = windows
            if self._ends(node, result, window):
                self.has_changed = True
                return
            if _is_narrow(result, window.length) and (
                wide := self._on_all_rows(node, result, window)
            ):
                self._wide[result] = wide, window
        elif result is not None and (window := self._begins(node, result)):  # type: ignore[assignment]
            self._wide[result] = node.args[0], window
        self.nodes.append(node)

    def _begins(self, node: Node, result: Value) -> Window | None:
        if node.op is not aten.slice.Tensor or node.args[0] not in self._costly:
            return None
        defaults: tuple[Any, ...] = (None, 0, 0, None, 1)
        x, axis, start, _, step = node.args + defaults[len(node.args) :]
        known = start is None or not isinstance(start, int) or start >= 0
        if axis % len(x.shape) or step != 1 or not known or node.kwargs:
            return None
        if result.shape[0] in (0, 1, x.shape[0]) or not _is_narrow(result, result.shape[0]):
            return None
        # A symbolic start may be negative or past the end, unless it is a plain size.
        if not (start is None or isinstance(start, int) or start.is_Symbol):
            return None
        return Window(start or 0, result.shape[0], x.shape[0])

    def _emit(self, op: Any, args: Any, like: Value, kwargs: Any = None, **changes: Any) -> Value:
        result = replace(like, order=None, **changes)
        self.nodes.append(Node(op, tuple(args), kwargs or {}, (result,)))
        return result

    def _padded(self, x: Value, window: Window) -> Value:
        after = canonical(window.rows - window.start - window.length)
        pad = [0, 0] * (len(x.shape) - 1) + [window.start, after]
        return self._emit(aten.constant_pad_nd.default, (x, pad), x, shape=_all(x, window))

    def _masked(self, x: Value, window: Window) -> Value:
        """Outside the window it is zero, whatever it has come to there."""
        column = replace(x, shape=(window.length, *[1] * (len(x.shape) - 1)))
        options = {"dtype": x.dtype, "device": x.device}
        ones = self._padded(
            self._emit(aten.ones.default, [[*column.shape]], column, options), window
        )
        mask = self._emit(aten.gt.Scalar, (ones, 0), ones, dtype=torch.bool)
        zero = self._emit(aten.zeros.default, [[]], x, options, shape=())
        return self._emit(aten.where.self, (mask, x, zero), x)

    def _is_pointwise(self, node: Node, result: Value) -> bool:
        """Integers are left out: outside the window, a division of them could trap."""
        op, reads = node.op, node.reads()
        copies = getattr(op, "overloadpacket", None) in _KEEP_ROWS
        return (
            (copies or torch.Tag.pointwise in getattr(op, "tags", ()))
            and all(x.dtype.is_floating_point or x.dtype is torch.bool for x in reads)
            and all(x not in self._wide or len(x.shape) == len(result.shape) for x in reads)
        )

    def _on_all_rows(self, node: Node, result: Value, window: Window) -> Value | None:
        op, args = node.op, list(node.args)
        if op in _ALONG_AN_AXIS or op is aten.reshape.default:
            if op in _ALONG_AN_AXIS and _touches_rows(node, result):
                return None
            if op in _TAKE_A_SHAPE:
                args[1] = list(_all(result, window))
        elif not self._is_pointwise(node, result):
            return None

        def operand(x: Value) -> Value:
            if x in self._wide:
                return self._wide[x][0]
            for each in (x, self._spread.get(x)):
                if each and (len(each.shape) < len(result.shape) or each.shape[0] == 1):
                    shape = (window.rows, *result.shape[1:])
                    spread = aten.expand.default, (each, [*shape]), each
                    return x if each is x else self._emit(*spread, shape=shape)
            return self._padded(x, window)

        kwargs = map_values(operand, node.kwargs)
        return self._emit(op, map_values(operand, args), result, kwargs, shape=_all(result, window))

    def _ends(self, node: Node, result: Value, window: Window) -> bool:
        """Give a sum over the window, or its gradient's way back, in terms of all rows."""
        op, first = node.op, node.args[0]
        if (
            not isinstance(first, Value)
            or first not in self._wide
            or not first.dtype.is_floating_point
        ):
            return False
        wide = self._wide[first][0]
        if op is aten.slice_backward.default:
            _, _, axis, start, _, step = node.args
            if (axis % len(first.shape), start, step, result.shape) != (
                0,
                window.start,
                1,
                wide.shape,
            ):
                return False
            self.nodes.append(
                Node(aten.alias.default, (self._masked(wide, window),), {}, (result,))
            )
            return True
        if op not in (aten.sum.default, aten.mean.default) or result.dtype != first.dtype:
            return False
        total = self._emit(aten.sum.default, [self._masked(wide, window)], result)
        count = canonical(math.prod(first.shape)) if op is aten.mean.default else 1
        self.nodes.append(Node(aten.div.Scalar, (total, count), {}, (result,)))
        return True


def _all(x: Value, window: Window) -> tuple[Size, ...]:
    return (window.rows, *x.shape[1:])


def _is_narrow(x: Value, count: Size) -> bool:
    fixed = all(isinstance(size, int) for size in x.shape[1:])
    return bool(x.shape) and x.shape[0] == count and fixed and math.prod(x.shape[1:]) <= _WIDEST


def _touches_rows(node: Node, result: Value) -> bool:
    place = _ALONG_AN_AXIS[node.op]
    axes = node.args[place] if len(node.args) > place else 0
    rank = max(len(result.shape), len(node.args[0].shape))
    return not axes or any(
        axis % rank == 0 for axis in (axes if isinstance(axes, list) else [axes])
    )
