"""Where values lie: buffers, their layouts, and the reuse of their memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from gradgrad._backend.schedule.layout import Schedule
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Op, Read
from gradgrad._ir.sizes import canonical, product, row_major
from gradgrad._torch.sizes import ceil_div

CACHE_LINE = 64  # bytes

Strided = TypeVar("Strided", bound=Any)  # A named tuple with a field `strides`.


def whole_lines(size: Size) -> Size:
    return canonical(ceil_div(size, CACHE_LINE) * CACHE_LINE)


@dataclass(eq=False)
class Buffer:
    """A stretch of scratch or workspace, in use from step `first` to step `last`."""

    size: Size
    first: int
    last: int
    offset: Size = 0


class Home(NamedTuple):
    """An op's place. Without a buffer it is a tensor, whose address the caller passes."""

    buffer: Buffer | None
    strides: tuple[Size, ...]  # in bytes, for each of the op's axes
    is_shared: bool = False  # in the workspace, not in a thread's scratch
    tile_bytes: Size = 0  # between its tiles, if it keeps them all

    def strides_of(self, read: Read) -> list[Size]:
        """The bytes by which `read` moves along each axis of its reader's space."""
        return [
            0 if along is None else canonical(self.strides[along] * by) for along, by in read.steps
        ]


def laid_out(
    shape: Sequence[Size], order: Sequence[int], unit: Size
) -> tuple[Size, tuple[Size, ...]]:
    """The bytes and strides of an array that stores the axes in `order`, and no others."""
    extents = [shape[axis] for axis in order]
    strides = dict(zip(order, row_major(extents, unit), strict=True))
    return product([*extents, unit]), tuple(strides.get(axis, 0) for axis in range(len(shape)))


def tile_layout(
    op: Op, schedule: Schedule, tile: int, is_momentary: bool = False
) -> tuple[Size, tuple[Size, ...]]:
    """Features in order, and under each a tile's rows. A momentary op keeps one time step."""
    tiled = schedule.tilings[op].axes
    features = [axis for axis in range(is_momentary, len(op.shape)) if axis not in tiled]
    return laid_out(op.shape, features, tile * op.dtype.itemsize)


def allocate(buffers: Iterable[Buffer], start: Size) -> Size:
    """Give each buffer an offset from `start` on, and return the end.

    Sizes may be symbolic, so only equal ones share memory. The most recently freed goes first,
    as it is likeliest to be in the cache.
    """
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer in buffers:
        starting[buffer.first].append(buffer)
        ending[buffer.last].append(buffer)
    slots: list[list[Buffer]] = []
    slot_of: dict[Buffer, list[Buffer]] = {}
    free: dict[Size, list[list[Buffer]]] = defaultdict(list)
    for time in sorted({*starting, *ending}):
        for buffer in starting[time]:
            if not free[buffer.size]:
                slots.append([])
                free[buffer.size].append(slots[-1])
            slot_of[buffer] = free[buffer.size].pop()
            slot_of[buffer].append(buffer)
        for buffer in ending[time]:
            free[buffer.size].append(slot_of[buffer])
    for slot in sorted(slots, key=lambda slot: not isinstance(slot[0].size, int)):
        for buffer in slot:
            buffer.offset = start
        # The spare line keeps buffers of round sizes out of one another's cache sets.
        start = start + whole_lines(slot[0].size) + CACHE_LINE
    return start


def coalesced(
    extents: Sequence[Size], operands: Sequence[Strided], *runs: Sequence[int]
) -> tuple[list[Size], list[Strided], list[int]]:
    """Loops over the axes of `runs`, neighbours within a run merged where every operand allows.

    Gives their extents, the operands with their strides, and the number of loops from each run.
    """
    merged: list[Size] = []
    axes: list[int] = []
    counts = []
    for run in runs:
        before = len(axes)
        for axis in run:
            if len(axes) > before and all(
                o.strides[axes[-1]] == canonical(o.strides[axis] * extents[axis]) for o in operands
            ):
                merged[-1], axes[-1] = canonical(merged[-1] * extents[axis]), axis
            else:
                merged.append(extents[axis])
                axes.append(axis)
        counts.append(len(axes) - before)
    return merged, [o._replace(strides=tuple(o.strides[a] for a in axes)) for o in operands], counts
