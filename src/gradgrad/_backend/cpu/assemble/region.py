"""Chooses a kernel for each step of a region."""

from collections.abc import Sequence

from gradgrad._backend.codegen.code import ELEMENTS
from gradgrad._backend.codegen.maths import SERIES
from gradgrad._backend.codegen.storage import Buffer, Home, allocate, coalesced, whole_lines
from gradgrad._backend.cpu.assemble.addressing import Addressing
from gradgrad._backend.cpu.assemble.instructions import Instruction, Operand, Table
from gradgrad._backend.cpu.machine import control, products, transfers
from gradgrad._backend.cpu.machine.fused import Fused
from gradgrad._backend.cpu.machine.kernel import Register
from gradgrad._backend.cpu.processor import Processor
from gradgrad._backend.schedule import steps
from gradgrad._backend.schedule.fusion import result_of
from gradgrad._backend.schedule.steps import Frame, frame_of
from gradgrad._backend.schedule.tiling import accumulates
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Gather, Load, Op, Read, Scatter, whole
from gradgrad._ir.sizes import canonical, product

_ANY_OFFSET = (1, 1 << 62)  # the stride and bound of an index that is in bytes already
_WORTH_BLOCKS = 256  # multiply-adds in a row; fewer do not repay compiling a kernel of their own
_FEW_FEATURES = 4  # fewer are moved one number at a time


def write_region(table: Table, addressing: Addressing, processor: Processor) -> Size:
    """Append the region to `table`. Gives the bytes that each of its threads needs."""
    stage, assembler = addressing.stage, _Assembler(addressing, processor)
    body = assembler.instructions(stage.steps)
    worker_bytes = allocate(addressing.buffers, whole_lines(8 * addressing.registers))
    header = {"groups": stage.groups, "rows": stage.rows, "tile": stage.tile, "grain": stage.grain}
    header["worker_bytes"] = worker_bytes
    header["sum_bytes"] = canonical(sum(zero.extents[0] for zero in assembler.first))
    start, position = table.end, len(table.words)
    table.words += [0] * len(control.HEADER)
    lists = {
        "tiles_at": assembler.first,
        "last_at": addressing.each_tile + body,
        "length": assembler.last,
    }
    for field_at_its_end, instructions in lists.items():
        table.write(instructions)
        header[field_at_its_end] = table.end - start
    table.words[position : position + len(control.HEADER)] = map(header.get, control.HEADER)
    return worker_bytes


def _stored_element(op: Op) -> str:
    return ELEMENTS[op.dtype].replace("i1", "i8")


def _vectors_at_once(loop: steps.Pass, reduces: bool) -> int:
    """Several hide the latency of a running sum or a series, until they crowd the registers."""
    if reduces or len(loop.terms) <= 8:
        return 4
    has_series = any(function in SERIES for function, *_ in loop.terms)
    return 3 if len(loop.terms) <= (100 if has_series else 64) else 1


def _innermost_of_two_runs(
    extents: Sequence[Size], operands: Sequence[Operand], counts: Sequence[int]
) -> tuple[list[Size], list[Operand]]:
    """Runs of loops (others, m, n, summed), with the last m moved to just before the last n."""
    m, n = sum(counts[:2]) - 1, sum(counts[:3]) - 1
    order = [*(i for i in range(n) if i != m), m, *range(n, len(extents))]
    moved = [o._replace(strides=tuple(o.strides[i] for i in order)) for o in operands]
    return [extents[i] for i in order], moved


class _Assembler:
    def __init__(self, addressing: Addressing, processor: Processor) -> None:
        self.at, self.processor = addressing, processor
        self.tile, self.tilings = addressing.stage.tile, addressing.schedule.tilings
        self.first: list[Instruction] = []
        self.last: list[Instruction] = []
        self._accumulators: dict[Op, Home] = {}
        self._row_offsets: dict[object, Buffer] = {}
        self._panel: Buffer | None = None

    def instructions(self, program: Sequence[steps.Step]) -> list[Instruction]:
        return [instruction for step in program for instruction in self._step(step)]

    def _step(self, step: steps.Step) -> list[Instruction]:
        match step:
            case steps.Pass():
                return [self._fused(step)]
            case steps.Store(op):
                frame, axes = frame_of(op, self.tilings[op], timed=False)
                result = whole(op, axes[: len(op.shape)])
                frame = frame._replace(extents=frame.extents[: len(op.shape)])
                return [self._transfer(result, result, frame, "store")]
            case steps.TimeLoop(length, reverse, body):
                self.at.start_time_loop()
                inner = self.instructions(body)
                return [
                    Instruction(
                        control.Repeat(reverse), [length], [], body=self.at.each_time + inner
                    )
                ]
        op = step.ops[0]
        frame, axes = frame_of(op, self.tilings[op], step.timed)
        reads = [read.over(axes) for read in op.reads]
        match op:
            case Load():
                return [self._transfer(whole(op, axes), reads[0], frame, "load")]
            case Gather():
                array = self.at.array(reads[0], frame)
                stride = canonical(
                    self.at.arrays[reads[0].base].strides[op.entry.along or 0] * op.entry.by
                )
                tile, index = (self.at.value(read, frame) for read in (whole(op, axes), reads[1]))
                return [
                    self._indexed(op, frame, [tile, array, index], (stride, op.entries), "load")
                ]
            case Scatter():
                home = self._accumulator(op, has_lanes=False)
                place = whole(op, [axis + 1 if axis + 1 < len(op.shape) else None for axis in axes])
                tile, index = (self.at.value(read, frame) for read in reads)
                operands = [tile, self.at.operand(home, place, frame), index]
                return [self._indexed(op, frame, operands, (home.strides[0], op.shape[0]), "add")]
        if accumulates(op, self.tilings[op]):
            return self._row_sums(step.ops)
        return [self._weight_product(op, frame, reads, result_of(op, {}).over(axes))]

    def _accumulator(self, op: Op, has_lanes: bool) -> Home:
        """Each thread's own sum, laid out as the result is. The region zeros it and adds it up."""
        if op not in self._accumulators:
            result, size = self.at.arrays[op], op.dtype.itemsize
            unit = self.processor.vector_bytes if has_lanes else size
            buffer = self.at.scratch(product([*op.shape, unit]))
            strides = tuple(canonical(stride * (unit // size)) for stride in result.strides)
            self._accumulators[op] = Home(buffer, strides)
            own = Operand(Register.SCRATCH, buffer, 0)
            self.first.append(Instruction(control.Zero(), [buffer.size], [own]))
            operands = [
                self.at.start(result, op)._replace(strides=(size,)),
                own._replace(strides=(unit,)),
            ]
            kernel = control.AddThreads(ELEMENTS[op.dtype], has_lanes)
            self.last.append(Instruction(kernel, [product(op.shape)], operands))
        return self._accumulators[op]

    def _sum_operand(self, place: Read, frame: Frame, has_lanes: bool) -> Operand:
        return self.at.operand(self._accumulator(place.base, has_lanes), place, frame)

    def _fused(self, loop: steps.Pass) -> Instruction:
        frame = loop.frame
        operands = [self.at.value(read, frame) for read in loop.inputs]
        operands += [
            self._sum_operand(place, frame, True)
            if combine == "rows"
            else self.at.value(place, frame)
            for place, _, combine in loop.outputs
        ]
        axes = range(len(frame.features))
        kept = len(axes) - loop.reduced
        if (instruction := self._row_product(loop, operands)) is not None:
            return instruction
        size = self.at.schedule.estimate
        by_stride = sorted(
            axes[:kept], key=lambda i: -sum(abs(size(o.strides[i])) for o in operands)
        )
        extents, operands, (_, reduced) = coalesced(
            frame.features, operands, by_stride, axes[kept:]
        )
        lanes = self.at.stage.lanes
        most = _vectors_at_once(loop, bool(reduced))
        vectors = next(n for n in range(most, 0, -1) if self.tile // lanes % n == 0)
        is_tiled = tuple(self.at.is_tiled(read, frame) for read in loop.inputs)
        outputs = tuple((term, combine) for _, term, combine in loop.outputs)
        kernel = Fused(self.tile, lanes * vectors, tuple(loop.terms), is_tiled, outputs, reduced)
        return Instruction(kernel, extents, operands)

    def _row_product(self, loop: steps.Pass, operands: Sequence[Operand]) -> Instruction | None:
        """For a loop that only multiplies matrices of each row. Blocks of it reuse their loads."""
        frame, dtype = loop.frame, loop.terms[-1][1]
        is_product = (
            loop.terms == [("input", dtype, 0), ("input", dtype, 1), ("mul", dtype, 0, 1)]
            and [output[1:] for output in loop.outputs] == [(2, "add")]
            and all(self.at.is_tiled(read, frame) for read in loop.inputs)
            and self.tile % self.processor.lanes(dtype.itemsize) == 0
        )
        size = self.at.schedule.estimate
        if not (is_product and loop.reduced) or size(*frame.features) < _WORTH_BLOCKS:
            return None
        (a, b, out), axes = operands, range(len(frame.features))
        kept, summed = axes[: -loop.reduced], axes[-loop.reduced :]
        ms, ns = ([i for i in kept if x.strides[i] == 0] for x in (b, a))
        if not (ms or ns) or set(ms) & set(ns):
            return None
        if not ns or size(*(frame.features[i] for i in ms)) > size(
            *(frame.features[i] for i in ns)
        ):
            a, b, ms, ns = b, a, ns, ms
        # A product by a vector has no m, so an axis of length 1 stands for it.
        extents = [*frame.features, 1]
        operands = [o._replace(strides=(*o.strides, 0)) for o in (a, b, out)]
        runs = [i for i in kept if i not in ms + ns], ms or [len(axes)], ns, summed
        extents, operands, counts = coalesced(extents, operands, *runs)
        extents, operands = _innermost_of_two_runs(extents, operands, counts)
        kernel = products.RowProduct(ELEMENTS[dtype], self.tile, counts[3])
        return Instruction(kernel, extents, operands)

    def _weight_product(self, op: Op, frame: Frame, reads: list[Read], result: Read) -> Instruction:
        reads.sort(key=lambda read: not self.at.is_tiled(read, frame))
        operands = [self.at.value(read, frame) for read in (*reads, result)]
        x, _, out = (operand.strides for operand in operands)
        axes = range(len(frame.features))
        own = [axis for axis in axes if out[axis] != 0 and x[axis] == 0]
        others = [axis for axis in axes if out[axis] != 0 and x[axis] != 0]
        summed = [axis for axis in axes if out[axis] == 0]
        extents, operands, counts = coalesced(frame.features, operands, others, own, summed)
        size, estimate = op.dtype.itemsize, self.at.schedule.estimate
        is_dense = counts[2] == 1 and operands[1].strides[-2:] == (extents[-1] * size, size)
        streams = is_dense and estimate(*extents[-2:]) * size > self.processor.cache_bytes // 4
        kernel = products.WeightProduct(ELEMENTS[op.dtype], self.tile, counts[2], streams)
        return Instruction(kernel, extents, operands)

    def _row_sums(self, terms: Sequence[Op]) -> list[Instruction]:
        """Products summed over rows, into one accumulator. Panels take whole vectors of columns."""
        op, pairs = terms[0], [self._outer_operands(op) for op in terms]
        extents, (out, *_), summed = pairs[0]
        tiles = [operand for _, operands, _ in pairs for operand in operands[1:]]
        lanes, n = self.processor.lanes(op.dtype.itemsize), len(extents) - summed - 1
        is_wide = isinstance(extents[n], int) and extents[n] >= 2 * lanes
        # A panel costs each term a transposition, but all terms share the adding up of lanes.
        is_tall = len(terms) == 1 or self.at.schedule.estimate(extents[n - 1]) >= 4 * lanes
        if not (is_wide and is_tall and out.strides[n] == op.dtype.itemsize):
            return self._dot_sum(op, extents, summed, [out, *tiles])
        most = 2 * products.PanelSum.MOST_PAIRS
        panels = [
            self._panel_sum(op, extents, n, [out, *tiles[i : i + most]])
            for i in range(0, len(tiles), most)
        ]
        if not (rest := extents[n] % lanes):
            return panels
        past = [
            o._replace(offset=canonical(o.offset + (extents[n] - rest) * o.strides[n]))
            for o in (out, *tiles)
        ]
        return panels + self._dot_sum(op, [*extents[:n], rest, *extents[n + 1 :]], summed, past)

    def _dot_sum(
        self, op: Op, extents: Sequence[Size], summed: int, operands: Sequence[Operand]
    ) -> list[Instruction]:
        element, clears = ELEMENTS[op.dtype], []
        for tile in dict.fromkeys(operands[1:]):
            moving = [axis for axis, stride in enumerate(tile.strides) if stride != 0]
            own, merged, _ = coalesced(extents, [tile], moving)
            clears.append(Instruction(transfers.ClearUnusedLanes(element, self.tile), own, merged))
        kernel = products.DotSum(element, self.tile, summed)
        return [*clears, Instruction(kernel, extents, operands)]

    def _panel_sum(
        self, op: Op, extents: Sequence[Size], n: int, operands: Sequence[Operand]
    ) -> Instruction:
        kind, lanes = products.PanelSum, self.processor.lanes(op.dtype.itemsize)
        self._panel = self._panel or self.at.scratch(
            self.tile * self.processor.vector_bytes * kind.WIDEST * kind.MOST_PAIRS
        )
        reusing = [i for i in range(n) if operands[2].strides[i] == 0]
        reusing.sort(key=lambda i: self.at.schedule.estimate(extents[i]))
        order = [*(i for i in range(len(extents)) if i != n and i not in reusing), *reusing]
        out, *pairs = (
            o._replace(strides=(*(o.strides[i] for i in order), o.strides[n] * lanes))
            for o in operands
        )
        return Instruction(
            kind(ELEMENTS[op.dtype], self.tile, len(reusing) - 1),
            [*(extents[i] for i in order), extents[n] // lanes],
            [out, Operand(Register.SCRATCH, self._panel, 0), *pairs],
        )

    def _outer_operands(self, op: Op) -> tuple[list[Size], list[Operand], int]:
        """Loops (others, m, n, summed) and operands (out, a, b), n being the finer axis of out."""
        frame, axes = frame_of(op, self.tilings[op], timed=False)
        out = self._sum_operand(
            result_of(op, self.at.stage.into).over(axes), frame, has_lanes=False
        )
        a, b = (self.at.value(read.over(axes), frame) for read in op.reads)
        features = range(len(frame.features))
        estimate = self.at.schedule.estimate
        kept = sorted(
            (i for i in features if out.strides[i] != 0), key=lambda i: -estimate(out.strides[i])
        )
        own = [i for i in kept if 0 in (a.strides[i], b.strides[i])]
        if a.strides[own[-1]] != 0:
            a, b = b, a
        runs = [[i for i in kept if i not in own], [i for i in own if a.strides[i] != 0]]
        runs += [[i for i in own if a.strides[i] == 0], [i for i in features if i not in kept]]
        extents, operands, counts = coalesced(frame.features, [out, a, b], *runs)
        return *_innermost_of_two_runs(extents, operands, counts), counts[3]

    def _transfer(self, tile: Read, array: Read, frame: Frame, action: str) -> Instruction:
        op, rows = tile.base, range(frame.groups, frame.first_feature)
        operands = [self.at.value(tile, frame), self.at.array(array, frame)]
        by_row = Operand(
            Register.SCRATCH, None, 0, tuple(self.at.arrays[array.base].strides_of(array))
        )
        row_extents, (by_row,), _ = coalesced(frame.extents, [by_row], rows)
        if by_row.strides == (op.dtype.itemsize,):
            extents, operands, _ = coalesced(frame.features, operands, range(len(frame.features)))
            kernel = transfers.ContiguousTransfer(_stored_element(op), self.tile, action == "load")
            return Instruction(kernel, extents, operands)
        key = (*row_extents, by_row)
        if key not in self._row_offsets:
            self._row_offsets[key] = self.at.scratch(8 * self.tile)
            result = Operand(Register.SCRATCH, self._row_offsets[key], 0)
            self.at.each_tile.append(
                Instruction(transfers.RowOffsets(self.tile), row_extents, [result, by_row])
            )
        index = Operand(Register.SCRATCH, self._row_offsets[key], 0, (0,) * len(frame.features))
        return self._indexed(op, frame, [*operands, index], _ANY_OFFSET, action)

    def _indexed(
        self,
        op: Op,
        frame: Frame,
        operands: Sequence[Operand],
        entries: Sequence[Size],
        action: str,
    ) -> Instruction:
        estimate, size = self.at.schedule.estimate, op.dtype.itemsize
        _, array, index = (operand.strides for operand in operands)
        axes = sorted(
            range(len(frame.features)), key=lambda i: (index[i] == 0, -estimate(array[i]))
        )
        extents, merged, _ = coalesced(frame.features, operands, axes)
        if not extents or merged[2].strides[-1] != 0:
            extents.append(1)
            merged = [operand._replace(strides=(*operand.strides, 0)) for operand in merged]
        turns = merged[1].strides[-1] == size > 1 and estimate(extents[-1]) > _FEW_FEATURES
        turns = turns and self.tile % self.processor.lanes(size) == 0
        kernel = transfers.IndexedTransfer(_stored_element(op), self.tile, action, turns)
        return Instruction(kernel, extents, merged, entries)
