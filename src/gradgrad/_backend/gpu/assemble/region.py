"""Turns the steps of a region into the job of a block, and its sums into jobs that finish them."""

from collections.abc import Mapping, Sequence

import torch

from gradgrad._backend.codegen.storage import Buffer, Home, coalesced, tile_layout
from gradgrad._backend.gpu.assemble.phases import in_phases, place_locals
from gradgrad._backend.gpu.assemble.products import PlainProduct, matrix_products
from gradgrad._backend.gpu.assemble.sweeps import one_sweep, sweeps_of
from gradgrad._backend.gpu.instructions import (
    THREADS,
    WARP,
    Access,
    AddByIndex,
    Digit,
    Job,
    Local,
    Lookup,
    OverTime,
    Phase,
    Uncovered,
    Work,
    Written,
)
from gradgrad._backend.gpu.target import GpuTarget, with_early_sums
from gradgrad._backend.schedule.fusion import result_of
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import (
    Frame,
    Pass,
    Single,
    State,
    Step,
    Store,
    TimeLoop,
    frame_of,
    lifetimes,
)
from gradgrad._backend.schedule.tiling import accumulates
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Gather, Load, Op, Read, Reduce, Scatter, whole
from gradgrad._ir.sizes import canonical, product, row_major

# The blocks' sums are added up in tiles of this many elements, so that a warp reads one line.
FINISHED_AT_ONCE = WARP


class RegionAssembler:
    def __init__(
        self,
        stage: Stage,
        schedule: Schedule,
        arrays: Mapping[Op, Home],
        spills: Mapping[Op, Home],
        target: GpuTarget,
    ) -> None:
        self._stage, self._schedule, self._target = stage, schedule, target
        self._arrays, self._spills = arrays, spills
        self._tilings, self._estimate = schedule.tilings, schedule.estimate
        self._tiles: dict[Op, Home] = {}
        self._sums: dict[Op, tuple[Local, torch.dtype]] = {}
        self._steps = with_early_sums(stage.steps, schedule.tilings)
        self._lifetimes = lifetimes(self._steps)
        self.job = Job(stage.groups, stage.rows, stage.tile, self._phases(self._steps))
        place_locals(self.job, [local for local, _ in self._sums.values()], target.shared_bytes)

    def finishing_job(self, op: Op) -> Job:
        """Adds up the blocks' shares of the sum `op`, in a fixed order. Set `job.blocks` first."""
        (local, dtype), job, home = self._sums[op], self.job, self._arrays[op]
        by_row = Digit("row", dtype.itemsize)
        shares = Access(job.records, dtype, local.offset, (job.record_bytes, 0), (by_row,))
        by_row = Digit("row", op.dtype.itemsize)
        total = Access(home.buffer or op, op.dtype, 0, (0, 0), (by_row,))
        extents, terms = (job.blocks, FINISHED_AT_ONCE), [("input", dtype, 0)]
        sweep = one_sweep(extents, [0], terms, [shares], [Written(total, 0, "add")], self._estimate)
        finishing = Job(1, product(op.shape), FINISHED_AT_ONCE, [[sweep]])
        place_locals(finishing, [], self._target.shared_bytes)
        return finishing

    def _phases(self, steps: Sequence[Step]) -> list[Phase]:
        items: list[Work | list[PlainProduct]] = []
        for item in (item for step in steps for item in self._step(step)):
            if not isinstance(item, PlainProduct):
                items.append(item)
            elif items and isinstance(items[-1], list) and item.stacks_on(items[-1]):
                items[-1].append(item)
            else:
                items.append([item])
        return in_phases(
            matrix_products(item, self._estimate) if isinstance(item, list) else item
            for item in items
        )

    def _step(self, step: Step) -> Sequence[Work | PlainProduct]:
        match step:
            case Pass():
                return self._pass(step)
            case TimeLoop():
                return [OverTime(step.length, step.reverse, self._phases(step.body))]
            case Store(op):
                frame, axes = frame_of(op, self._tilings[op], timed=False)
                frame = frame._replace(extents=frame.extents[: len(op.shape)])
                result = whole(op, axes[: len(op.shape)])
                return [self._copy(frame, [self._tile(result, frame)], self._array(result, frame))]
            case Single():
                return [self._single(op, step.timed) for op in step.ops]
        raise Uncovered(f"it has a step of the kind {type(step).__name__}")

    def _single(self, op: Op, timed: bool) -> Work | PlainProduct:
        frame, axes = frame_of(op, self._tilings[op], timed)
        reads = [read.over(axes) for read in op.reads]
        if type(op) is Load:
            source = self._array(reads[0], frame)
            return self._copy(frame, [source], self._tile(whole(op, axes), frame))
        if type(op) is Gather:
            stride = self._arrays[reads[0].base].strides[op.entry.along or 0] * op.entry.by
            sources = [self._array(reads[0], frame), self._value(reads[1], frame)]
            lookup = Lookup(canonical(stride), op.entries)
            return self._copy(frame, sources, self._value(whole(op, axes), frame), lookup)
        if type(op) is Scatter:
            return self._scatter(op, frame, axes, reads)
        if type(op) is Reduce:
            result = result_of(op, self._stage.into).over(axes)
            reads.sort(key=lambda read: not _is_tiled(read, frame))
            a, b = (self._value(read, frame) for read in reads)
            if accumulates(op, self._tilings[op]):
                return PlainProduct(
                    self._extents(frame), (a, b, self._sum(result, frame, op.dtype)), True
                )
            return PlainProduct(self._extents(frame), (a, b, self._value(result, frame)), False)
        raise Uncovered(f"it has a primitive of the kind {type(op).__name__}")

    def _extents(self, frame: Frame) -> tuple[Size, ...]:
        return *frame.features, self._stage.tile

    def _pass(self, loop: Pass) -> Sequence[Work]:
        frame = loop.frame
        outputs = [
            # Totals over the rows are float64, so that a million rows lose no digits.
            Written(self._sum(place, frame, torch.float64), term, combine)
            if combine == "rows"
            else Written(self._value(place, frame), term, combine)
            for place, term, combine in loop.outputs
        ]
        inputs = [self._value(read, frame) for read in loop.inputs]
        return sweeps_of(self._extents(frame), loop.terms, inputs, outputs, self._estimate)

    def _copy(
        self, frame: Frame, sources: Sequence[Access], to: Access, lookup: Lookup | None = None
    ) -> Work:
        terms, outputs = [("input", to.dtype, 0)], [Written(to, 0, "store")]
        return one_sweep(self._extents(frame), (), terms, sources, outputs, self._estimate, lookup)

    def _scatter(self, op: Op, frame: Frame, axes: Sequence[int], reads: Sequence[Read]) -> Work:
        place = whole(op, [axis + 1 if axis + 1 < len(op.shape) else None for axis in axes])
        table = self._sum(place, frame, op.dtype)
        row = len(frame.features)
        kept = [axis for axis in range(row) if table.strides[axis] != 0]
        kept.sort(key=lambda axis: -self._estimate(table.strides[axis]))
        summed = [axis for axis in range(row) if axis not in kept]
        operands = [*(self._value(read, frame) for read in reads), table]
        extents, (values, index, table), counts = coalesced(
            self._extents(frame), operands, kept, summed, [row]
        )
        idle = max(1, THREADS // self._estimate(*extents[: counts[0]]))
        owners = min(WARP, 1 << (idle.bit_length() - 1))
        lookup = Lookup(self._arrays[op].strides[0], op.shape[0])
        return AddByIndex(extents, counts[0], values, index, table, lookup, owners)

    def _value(self, read: Read, frame: Frame) -> Access:
        """A tile if the read follows the rows, otherwise the whole array."""
        if _is_tiled(read, frame) or read.base not in self._arrays:
            return self._tile(read, frame)
        return self._array(read, frame)

    def _tile(self, read: Read, frame: Frame) -> Access:
        op = read.base
        if op not in self._spills and op not in self._tiles:
            first, last = self._lifetimes[op]
            in_one_loop = first == last and isinstance(self._steps[first], TimeLoop)
            is_momentary = in_one_loop or isinstance(op, State)
            size, strides = tile_layout(op, self._schedule, self._stage.tile, is_momentary)
            self._tiles[op] = Home(Local(size, 0, 0), strides)
        home = self._spills.get(op) or self._tiles[op]
        return _access(home, read, frame, op.dtype, row_stride=op.dtype.itemsize)

    def _array(self, read: Read, frame: Frame) -> Access:
        return _access(self._arrays[read.base], read, frame, read.base.dtype, row_stride=0)

    def _sum(self, place: Read, frame: Frame, dtype: torch.dtype) -> Access:
        """The block's own share of a sum, laid out as the result is."""
        op = place.base
        if op not in self._sums:
            self._sums[op] = Local(product([*op.shape, dtype.itemsize]), 0, 0), dtype
        local, dtype = self._sums[op]
        scale = dtype.itemsize // op.dtype.itemsize
        strides = tuple(canonical(stride * scale) for stride in self._arrays[op].strides)
        return _access(Home(local, strides), place, frame, dtype, row_stride=0)


def _is_tiled(read: Read, frame: Frame) -> bool:
    return any(map(read.moves, range(frame.groups, frame.groups + frame.rows)))


def _access(home: Home, read: Read, frame: Frame, dtype: torch.dtype, row_stride: int) -> Access:
    """The axes of an instruction are the frame's features and then the tile's rows."""
    memory: Buffer | Op = home.buffer or read.base
    strides = home.strides_of(read)
    flat = Access(memory, dtype, 0, tuple(strides))
    digits = [Digit("tile", home.tile_bytes)]
    for counter, axes in (
        ("group", range(frame.groups)),
        ("row", range(frame.groups, frame.groups + frame.rows)),
    ):
        extents, (merged,), _ = coalesced(frame.extents, [flat], axes)
        for i, place in enumerate(row_major(extents)):
            digits.append(Digit(counter, merged.strides[i], place, extents[i] if i else None))  # type: ignore[arg-type]
    if frame.timed:
        digits.append(Digit("time", strides[frame.first_feature - 1]))
    offset = sum(start * stride for start, stride in zip(read.starts, home.strides, strict=True))
    moving = tuple(digit for digit in digits if digit.stride != 0)
    own = (*strides[frame.first_feature :], row_stride)
    return Access(memory, dtype, canonical(offset), own, moving)
