"""Ops that make a call for every turn of a Python loop at once. Each turn is a *lane*.

A tensor with lanes has them on a new first axis.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradgrad._record.ops import NotedOp
from gradgrad._record.templates import Parts

Index = tuple[Any, ...]


class LaneOp(NotedOp):
    def __init__(self, name: str, scalars: Sequence[Any] = (), weight: int = 1) -> None:
        super().__init__(name, scalars)
        self.weight = weight


class Stacked(LaneOp):
    """Lanes from a tensor for each."""

    def __init__(self) -> None:
        super().__init__("stack")

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        # `stack` would promote a mix of dtypes, and so hide it from the calls that follow.
        if len({(x.dtype, x.device) for x in tensors}) > 1:
            raise TypeError("the lanes differ in kind")
        return torch.stack(list(tensors))


class Unstacked(LaneOp):
    """A tensor for each lane."""

    def __init__(self) -> None:
        super().__init__("unbind")

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return tensors[0].unbind()


class Joined(LaneOp):
    """`torch.stack` or `torch.cat` of all lanes along `axis`."""

    def __init__(self, axis: int, *, stacks: bool) -> None:
        super().__init__("stack" if stacks else "cat")
        self._axis, self._stacks = axis, stacks

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        (lanes,) = tensors
        axis = self._axis % (lanes.dim() - (not self._stacks))
        moved = lanes.movedim(0, axis).clone(memory_format=torch.contiguous_format)
        return moved if self._stacks else moved.flatten(axis, axis + 1)


class Summed(LaneOp):
    """The sum of all lanes."""

    def __init__(self) -> None:
        super().__init__("sum")

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        return tensors[0].sum(0, dtype=tensors[0].dtype)


class OverLanes(LaneOp):
    """`op` in each lane. `laned` tells which arguments have lanes; the others are shared."""

    def __init__(self, op: NotedOp, laned: Sequence[bool]) -> None:
        super().__init__(op.name, op.scalars, op.weight)
        self._op, self._axes = op, tuple(0 if has_lanes else None for has_lanes in laned)

    def on(self, laned: Sequence[bool]) -> "OverLanes":
        return OverLanes(self._op, laned)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        def call(*given: Tensor) -> Any:
            result = self._op.run(given, numbers)
            return result if isinstance(result, Tensor) else Parts([result]).tensors

        return torch.vmap(call, self._axes)(*tensors)


class Entries(LaneOp):
    """`x[index]` with an index for each lane. They differ only in integers, or in unit slices.

    With `laned`, `x` has lanes too, and each takes from its own.
    """

    def __init__(self, indices: Sequence[Index], *, laned: bool = False) -> None:
        super().__init__("entries", weight=3)
        self.laned, self.count = laned, len(indices)
        columns = list(zip(*indices, strict=True))
        # The places of the index that differ between lanes, each with the position in every lane.
        self._varying = {
            place: [getattr(item, "start", item) for item in column]
            for place, column in enumerate(columns)
            if any(item != column[0] for item in column)
        }
        self._first = indices[0]

    @staticmethod
    def fits(indices: Sequence[Index]) -> bool:
        if len({*map(len, indices)}) > 1:
            return False
        columns = list(zip(*indices, strict=True))
        varying = [column for column in columns if any(item != column[0] for item in column)]
        return bool(varying) and all(
            all(type(item) is int for item in column) or all(map(_is_unit_slice, column))
            for column in varying
        )

    def table(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """`x` with one axis for all that differs between lanes, and each lane's place on that.

        The axis comes first, or just after the lanes.
        """
        opened, lengths = self.opened(x)
        start = int(self.laned)
        places = [0] * self.count
        for length, column in zip(lengths, self._varying.values(), strict=True):
            if not all(-length <= at < length for at in column):
                raise IndexError("a slice lies past the end")
            places = [
                place * length + at % length for place, at in zip(places, column, strict=True)
            ]
        rest = opened.shape[start + len(lengths) :]
        return opened.reshape(*opened.shape[:start], prod(lengths), *rest), places

    def opened(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """A view of `x` whose first axes, after any lanes, are those that lanes take from."""
        start = int(self.laned)
        index: list[Any] = [slice(None)] * start
        axes, axis = [], start
        named = sum(item is not None and item is not ... for item in self._first)
        for place, item in enumerate(self._first):
            if place in self._varying:
                axes.append(axis)
                # A unit slice keeps its axis, with a length of one.
                index += [slice(None), None] if type(item) is slice else [slice(None)]
                axis += 1 + (type(item) is slice)
            else:
                index.append(item)
                axis += x.dim() - start - named if item is ... else type(item) is not int
        view = x[tuple(index)].movedim(axes, [*range(start, start + len(axes))])
        return view, [int(n) for n in view.shape[start : start + len(axes)]]

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        table, places = self.table(tensors[0])
        if not self.laned:
            return taken(table, places)
        # A sum of one entry and zeros is exact, and unlike a diagonal it is native code.
        hot = one_hot(places, table.shape[1], table.device)
        hot = hot.reshape(*hot.shape, *[1] * (table.dim() - 2))
        return torch.where(hot, table, table.new_zeros(())).sum(1, dtype=table.dtype)


class Assigned(LaneOp):
    """A copy of `x`, after `x[index] = lane` for each lane. No two lanes have the same index."""

    overwritten = (0,)

    def __init__(self, indices: Sequence[Index]) -> None:
        super().__init__("assign", weight=4)
        self._entries = Entries(indices)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        x, lanes = tensors[0].clone(), tensors[1].to(tensors[0].dtype)
        view, lengths = self._entries.opened(x)
        places = self._entries.table(x)[1]
        if len({*places}) < len(places):
            raise IndexError("two lanes write to one entry")
        rest = view.shape[len(lengths) :]
        while lanes.dim() != len(rest) + 1:
            is_short = lanes.dim() <= len(rest)
            lanes = lanes.unsqueeze(1) if is_short else lanes.reshape(len(places), *lanes.shape[2:])
        lanes = lanes.expand(len(places), *rest)
        if places == [*range(prod(lengths))]:
            view.copy_(lanes.reshape(view.shape))
        else:
            view[torch.unravel_index(torch.tensor(places, device=x.device), lengths)] = lanes
        return [x]


def taken(table: Tensor, places: Sequence[int]) -> Tensor:
    """The rows of `table` at `places`."""
    strides = {later - earlier for earlier, later in pairwise(places)}
    if len(strides) == 1 and (stride := strides.pop()) > 0:
        return table[places[0] : places[-1] + 1 : stride]
    return table.index_select(0, torch.tensor(places, device=table.device))


def one_hot(places: Sequence[int], length: int, device: torch.device) -> Tensor:
    return torch.tensor(places, device=device)[:, None] == torch.arange(length, device=device)


def _is_unit_slice(item: Any) -> bool:
    is_bounded = type(item) is slice and type(item.start) is type(item.stop) is int
    return is_bounded and item.step in (None, 1) and item.stop - 1 == item.start >= 0
