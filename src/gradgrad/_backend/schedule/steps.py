"""What a region does to each tile, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradgrad._backend.schedule.tiling import Tiling
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Op, Read


class Frame(NamedTuple):
    """A space whose axes come in order: groups, rows, time (inside a loop), features."""

    extents: tuple[Size, ...]
    groups: int
    rows: int
    timed: bool

    @property
    def first_feature(self) -> int:
        return self.groups + self.rows + self.timed

    @property
    def features(self) -> tuple[Size, ...]:
        return self.extents[self.first_feature :]


def frame_of(op: Op, tiling: Tiling, timed: bool) -> tuple[Frame, list[int]]:
    """The frame of `op`, and which of its axes each of the frame's is."""
    space = op.space
    axes = [*tiling.axes, *(axis for axis in range(len(space)) if axis not in tiling.axes)]
    return Frame(tuple(space[a] for a in axes), len(tiling.groups), len(tiling.rows), timed), axes


@dataclass(eq=False, repr=False, kw_only=True)
class Put(Op):
    """Copies its operand into a part of another op."""

    target: Read


@dataclass(eq=False, repr=False, kw_only=True)
class State(Op):
    """A carry between two steps of its loop."""


class Output(NamedTuple):
    place: Read
    term: int
    combine: str  # "store", "rows" for a sum over them, or the function of a reduction


@dataclass(eq=False)
class Pass:
    """One loop over features. A term is `(function, dtype, *arguments)`, from earlier terms."""

    frame: Frame
    reduced: int  # how many of the last axes are reduced
    terms: list[tuple[Any, ...]] = field(default_factory=list)
    inputs: list[Read] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)


@dataclass(eq=False)
class Single:
    """An op with a kernel of its own, or several matrix products that add to one accumulator."""

    ops: list[Op]
    timed: bool


@dataclass(eq=False)
class Store:
    """Copies a tile to its rows of the whole array."""

    op: Op


@dataclass(eq=False)
class TimeLoop:
    length: Size
    reverse: bool
    body: list["Step"]


Step = Pass | Single | Store | TimeLoop


def touched(step: Step) -> list[Op]:
    """The ops whose storage `step` reads or writes."""
    match step:
        case Pass():
            return [read.base for read in (*step.inputs, *(out.place for out in step.outputs))]
        case Single():
            return [each for op in step.ops for each in (op, *op.needs())]
        case Store():
            return [step.op]
        case TimeLoop():
            return [op for inner in step.body for op in touched(inner)]


def lifetimes(steps: Sequence[Step]) -> dict[Op, tuple[int, int]]:
    """The first and the last step that touches each op."""
    found: dict[Op, tuple[int, int]] = {}
    for i, step in enumerate(steps):
        for op in touched(step):
            found[op] = found.get(op, (i, i))[0], i
    return found
