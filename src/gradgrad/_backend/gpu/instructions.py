"""What a block of threads does to one tile. `assemble` makes these, and `machine` emits them.

An instruction is a nest of loops whose points the block's threads share. The rows of the tile are
one of its axes. All strides and offsets are in bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from gradgrad._backend.codegen.storage import Buffer
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Op

THREADS = 256  # in every block
WARP = 32
WIDEST_LOAD = 16  # bytes


class Uncovered(Exception):
    """The GPU target does not take this program. The message says why, for `explain`."""


@dataclass(eq=False)
class Local(Buffer):
    """Memory that each block has to itself. `first` and `last` count phases.

    It lies in shared memory if there is room, and otherwise in the block's record in the workspace.
    """

    is_shared: bool = False


class Digit(NamedTuple):
    """Moves an address by `stride` for each unit of `counter // place % extent`."""

    counter: Literal["tile", "group", "time", "row"]  # "row" counts the rows of the whole array.
    stride: Size
    place: Size = 1
    extent: Size | None = None


class Access(NamedTuple):
    """An operand. Its memory is a block's own, a part of the workspace, or the tensor of an op."""

    memory: Buffer | Op
    dtype: torch.dtype
    offset: Size
    strides: tuple[Size, ...]  # for each axis of its instruction
    digits: tuple[Digit, ...] = ()

    @property
    def is_by_row(self) -> bool:
        """Whether it is a whole array, in which the unused rows of the last tile do not exist."""
        return any(digit.counter == "row" for digit in self.digits)


class Lookup(NamedTuple):
    """How an index picks one entry of a table."""

    stride: Size
    entries: Size


class Written(NamedTuple):
    access: Access
    term: int
    # "store"; "clear", which stores to unused rows only; "rows", which adds the sum over the used
    # rows to a float64 total; or the function of a reduction.
    combine: str


@dataclass(eq=False)
class Sweep:
    """Elementwise terms at each point, and reductions of them over the axes from `kept` on.

    A reduction is shared by `lanes` threads, which lie `spacing` apart in the block. Where those
    span several warps, they meet in `exchanges`, one for each output that is reduced.
    """

    extents: Sequence[Size]
    kept: int
    row: int  # which axis holds the rows
    terms: Sequence[tuple[Any, ...]]
    inputs: Sequence[Access]
    outputs: Sequence[Written]
    lookup: Lookup | None = None  # If given, the second input picks the entry of the first.
    lanes: int = 1
    spacing: int = 1
    exchanges: Sequence[Local] = ()


class Blocking(NamedTuple):
    """The points along one axis of a product that one thread holds in registers.

    The axis is cut into `pieces`, and piece `i` has the points `i * step + offsets`.
    """

    pieces: Size
    step: int
    offsets: tuple[int, ...]

    @property
    def overlap(self) -> int:
        """How many pieces share their last point with another, as the cut is uneven."""
        if self.step > 1 or len(self.offsets) < 2:
            return 0
        return int(self.pieces) - (self.offsets[-1] - self.offsets[-2])


@dataclass(eq=False)
class MatrixProducts:
    """For each `(a, b, result)`, the sum of `a * b` over the axes from `kept` on.

    Products that have an operand in common load it once, and those with one result add up.
    """

    blockings: Sequence[Blocking]
    kept: int
    products: Sequence[tuple[Access, Access, Access]]
    # These are sums over the rows, the last axis. They add to their results, and `clears` must
    # first zero the unused rows of their operands.
    over_rows: bool = False
    clears: Sequence[Sweep] = ()


@dataclass(eq=False)
class AddByIndex:
    """Adds `values` to the entries of `table` that `index` names. The rows are the last axis.

    Each entry is owned by one of `owners` threads, which goes through the axes from `kept` on in
    order. So the result needs no atomics, and repeats to the bit.
    """

    extents: Sequence[Size]
    kept: int
    values: Access
    index: Access
    table: Access
    lookup: Lookup
    owners: int


@dataclass(eq=False)
class OverTime:
    length: Size
    reverse: bool
    phases: list["Phase"]


Work = Sweep | MatrixProducts | AddByIndex | OverTime
# Instructions that do not depend on one another. A barrier follows each phase.
Phase = list[Work]


@dataclass(eq=False)
class Job:
    """One region. Each of `blocks` blocks takes every `blocks`-th tile through the phases."""

    groups: Size
    rows: Size
    tile: int
    phases: list[Phase]
    blocks: Size = 1
    shared_bytes: int = 0
    # Each block has a record of `record_bytes` in `records`. It starts with the block's sums.
    sum_bytes: Size = 0
    record_bytes: Size = 0
    records: Buffer = field(default_factory=lambda: Buffer(0, 0, 0))


# The jobs of a chain run in turn, on the same blocks. A chain of several has just one block.
Chain = list[Job]


def memory_read(work: Work) -> list[Buffer | Op]:
    match work:
        case Sweep():
            return [access.memory for access in work.inputs]
        case MatrixProducts():
            return [access.memory for *factors, _ in work.products for access in factors]
        case AddByIndex():
            return [work.values.memory, work.index.memory]
        case OverTime():
            return [each for phase in work.phases for w in phase for each in memory_read(w)]


def memory_written(work: Work) -> list[Buffer | Op]:
    match work:
        case Sweep():
            return [*(output.access.memory for output in work.outputs), *work.exchanges]
        case MatrixProducts():
            return [result.memory for *_, result in work.products]
        case AddByIndex():
            return [work.table.memory]
        case OverTime():
            return [each for phase in work.phases for w in phase for each in memory_written(w)]
