"""The primitives. Each runs over an index space, and reads its operands through affine maps.

No axis has length 1. An op's space is its result's axes, then the axes that it sums over.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradgrad._ir.graph import Node, Size, Value
from gradgrad._ir.location import Location, current_line
from gradgrad._ir.sizes import canonical

_ranks = itertools.count()


class Unsupported(Exception):
    """The primitives cannot express this; PyTorch's kernel will run it."""


class AxisStep(NamedTuple):
    """What one step along an axis of a space does to an operand's index."""

    along: int | None  # None: the operand is broadcast
    by: Size = 1


STILL = AxisStep(None)


class Read(NamedTuple):
    """An operand, with a step for each axis of the reader's space."""

    base: "Op"
    steps: tuple[AxisStep, ...]
    starts: tuple[Size, ...]

    def moves(self, axis: int) -> bool:
        return self.steps[axis].along is not None

    def through(self, reader: "Read") -> "Read":
        """This operand of `reader.base`, over the space from which `reader` reads."""
        steps = []
        for along, by in reader.steps:
            inner = STILL if along is None else self.steps[along]
            steps.append(
                inner if by == 1 or inner == STILL else inner._replace(by=canonical(inner.by * by))
            )
        starts = list(self.starts)
        for start, (along, by) in zip(reader.starts, self.steps, strict=False):
            if start != 0 and along is not None:
                starts[along] = canonical(starts[along] + start * by)
        return Read(self.base, tuple(steps), tuple(starts))

    def over(self, axes: Sequence[int]) -> "Read":
        """The same read, with the space's axes picked and ordered as `axes`."""
        return Read(self.base, tuple(self.steps[axis] for axis in axes), self.starts)

    def covered(self, axes: Sequence[int], space: Sequence[Size]) -> tuple[int, ...] | None:
        """The operand's axes that `axes` run through whole, once and in order, or None."""
        found: list[int] = []
        reached: Size = 1
        for axis in reversed(axes):
            along, by = self.steps[axis]
            if along is None or by != reached or self.starts[along] != 0:
                return None
            if reached == 1:
                found.append(along)
            elif along != found[-1]:
                return None
            reached = canonical(reached * space[axis])
            if reached == self.base.shape[along]:
                reached = 1
        return tuple(found[::-1]) if reached == 1 else None

    def is_whole(self, space: Sequence[Size]) -> bool:
        """Whether it visits every element of the operand exactly once."""
        if STILL in self.steps:
            return False
        axes = sorted(range(len(space)), key=lambda axis: self.steps[axis].along or 0)
        return self.covered(axes, space) == tuple(range(len(self.base.shape)))

    def is_permutation(self, space: Sequence[Size]) -> bool:
        return len(space) == len(self.base.shape) and self.is_whole(space)


def whole(op: "Op", along: Sequence[int | None]) -> Read:
    """`op`, read from a space whose axes are its own axes `along`."""
    return Read(op, tuple(map(AxisStep, along)), (0,) * len(op.shape))


@dataclass(eq=False, repr=False, kw_only=True)
class Op:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    reads: tuple[Read, ...] = ()
    summed: tuple[Size, ...] = ()
    rank: int = field(default_factory=lambda: next(_ranks))  # the order of the traced program
    where: Location | None = field(default_factory=current_line.get)

    @property
    def space(self) -> tuple[Size, ...]:
        return self.shape + self.summed

    def needs(self) -> list["Op"]:
        return [read.base for read in self.reads]


@dataclass(eq=False, repr=False, kw_only=True)
class Number(Op):
    value: float


@dataclass(eq=False, repr=False, kw_only=True)
class Given(Op):
    """A tensor that PyTorch holds: an input, a constant or a result of `call`."""

    value: Value
    call: "Call | None" = None

    def needs(self) -> list[Op]:
        return [self.call] if self.call else []


@dataclass(eq=False, repr=False, kw_only=True)
class Call(Op):
    """A node left to PyTorch. `operands` has the view that stands for each value it reads."""

    node: Node
    operands: dict[Value, Any]
    results: list[Given | None] = field(default_factory=list)
    after: "Call | None" = None  # random draws keep their order

    def needs(self) -> list[Op]:
        return [view.base for view in self.operands.values()] + ([self.after] if self.after else [])


@dataclass(eq=False, repr=False, kw_only=True)
class Map(Op):
    function: str


@dataclass(eq=False, repr=False, kw_only=True)
class Reduce(Op):
    """Its one operand, or the product of its two, combined over the summed axes."""

    function: str = "add"

    @property
    def is_product(self) -> bool:
        return len(self.reads) == 2


@dataclass(eq=False, repr=False, kw_only=True)
class Join(Op):
    """Its operands end to end along `axis`.

    Each read stands still on `axis`. It has further steps, one for each extent of its entry in
    `parts`: those axes, flattened, fill its stretch.
    """

    axis: int
    parts: tuple[tuple[Size, ...], ...]


@dataclass(eq=False, repr=False, kw_only=True)
class Load(Op):
    """An array in memory, brought into a tile."""


@dataclass(eq=False, repr=False, kw_only=True)
class Gather(Op):
    """`table[index]`. It reads the table's first entry and the index; `entry` moves the first."""

    entry: AxisStep
    entries: Size


@dataclass(eq=False, repr=False, kw_only=True)
class Scatter(Op):
    """Zeros, with `values[i]` added at `index[i]`; the summed axes are the index's."""

    @property
    def space(self) -> tuple[Size, ...]:
        return self.shape[1:] + self.summed


@dataclass(eq=False, repr=False, kw_only=True)
class Carry(Op):
    """What enters each step of `loop`. Axis 0 is time. It reads its first value, then its next."""

    loop: Node


def live_ops(roots: Sequence[Op]) -> list[Op]:
    """Every op that `roots` need, in the order of the traced program."""
    seen, stack = set(roots), list(roots)
    while stack:
        for op in stack.pop().needs():
            if op not in seen:
                seen.add(op)
                stack.append(op)
    return sorted(seen, key=lambda op: op.rank)


def users_of(ops: Sequence[Op]) -> dict[Op, list[Op]]:
    """For each op, its users, once for each use."""
    users: dict[Op, list[Op]] = {op: [] for op in ops}
    for op in ops:
        for needed in op.needs():
            users[needed].append(op)
    return users
