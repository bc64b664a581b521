"""Kernels that move rows between whole arrays and tiles, where a vector's lanes are rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import add
from typing import ClassVar

from gradgrad._backend.codegen.code import INT, Int, Reg, Type
from gradgrad._backend.cpu.machine.kernel import Arguments, Kernel, Register, Strided
from gradgrad._backend.cpu.machine.shuffles import transposed


def _write(pointer: Reg, value: Reg, adds: bool, mask: Reg | None = None) -> None:
    pointer.store(pointer.load(value.type, mask) + value if adds else value, mask)


@dataclass(frozen=True)
class ContiguousTransfer(Kernel):
    """For rows that are neighbours in memory. Operands: tile, array."""

    fixes_extents: ClassVar[bool] = False

    element: str
    tile: int
    loads: bool

    def emit(self, call: Arguments) -> None:
        code, size = call.code, Type(self.element).itemsize
        vector = Type(self.element, gcd(call.processor.lanes(max(size, 4)), self.tile))
        first, rows = call.read(Register.FIRST_ROW), call.read(Register.ROWS)

        def move(cursors: Sequence[Strided], lane: Int, masked: bool) -> None:
            tile, array = (
                cursors[0].pointer.at(lane * size),
                cursors[1].pointer.at((first + lane) * size),
            )
            mask = code.first_lanes(rows - lane, vector.lanes) if masked else None
            if self.loads:
                tile.store(array.load(vector, mask))
            else:
                array.store(tile.load(vector), mask)

        def run(masked: bool) -> None:
            def feature(at: Sequence[Strided]) -> None:
                code.loop(self.tile // vector.lanes, lambda i: move(at, i * vector.lanes, masked))

            call.nest(range(len(call.extents)), call.operands, feature)

        with code.when(rows.eq(self.tile)):
            run(masked=False)
        with code.when(rows.ne(self.tile)):
            run(masked=True)


@dataclass(frozen=True)
class IndexedTransfer(Kernel):
    """For rows found by an index in each lane. An index out of range is reported, and read as 0.

    Operands: tile, array, index. Extras: bytes between entries, and their number.
    With `turns`, the last loop is contiguous in the array and moves in square blocks.
    """

    fixes_extents: ClassVar[bool] = False

    element: str
    tile: int
    action: str  # "load", "store" or "add"
    turns: bool

    def emit(self, call: Arguments) -> None:
        move = self._blocks if self.turns else self._numbers
        call.nest(range(len(call.extents) - 1), call.operands, lambda at: move(call, *at))

    def _row(self, call: Arguments, array: Strided, index: Strided, lane: Int) -> Reg:
        stride, entries = call.extras
        last = call.read(Register.ROWS) - 1
        entry = index.pointer.at(last.intrinsic("smin", lane) * 8).load(INT)
        is_bad = (entry < 0) | (entry >= entries)
        with call.code.when(is_bad):
            call.register(Register.BAD_INDEX).store(call.code.integer(1))
        return array.pointer.at(is_bad.select(0, entry) * stride)

    def _numbers(self, call: Arguments, tile: Strided, array: Strided, index: Strided) -> None:
        number, last = Type(self.element), len(call.extents) - 1

        def move(at: Sequence[Strided]) -> None:
            if self.action == "load":
                at[0].pointer.store(at[1].pointer.load(number))
            else:
                _write(at[1].pointer, at[0].pointer.load(number), self.action == "add")

        def row(lane: Int) -> None:
            ends = tile.pointer.at(lane * number.itemsize), self._row(call, array, index, lane)
            call.nest(
                [last], [Strided(ends[0], tile.strides), Strided(ends[1], array.strides)], move
            )

        call.code.loop(self.tile if self.action == "load" else call.read(Register.ROWS), row)

    def _blocks(self, call: Arguments, tile: Strided, array: Strided, index: Strided) -> None:
        code, size = call.code, Type(self.element).itemsize
        lanes, width = call.processor.lanes(size), code.integer(call.extents[-1])
        vector = Type(self.element, lanes)

        def block(lane: Int, rows: Sequence[Reg], start: Int, is_whole: bool) -> None:
            features, mask = [start + i for i in range(lanes)], None
            if not is_whole:
                # Past the last feature, the last one stands in. It is written last, so it wins.
                features = [(width - 1).intrinsic("smin", feature) for feature in features]
                mask = code.first_lanes(width - start, lanes)
            columns = [tile.moved(-1, feature).pointer.at(lane * size) for feature in features]
            if self.action == "load":
                turned = transposed([row.at(start * size).load(vector, mask) for row in rows])
                for column, values in reversed(list(zip(columns, turned, strict=True))):
                    column.store(values)
                return
            turned = transposed([column.load(vector) for column in columns])
            for i, (row, values) in enumerate(zip(rows, turned, strict=True)):
                with code.when(call.read(Register.ROWS) > lane + i):
                    _write(row.at(start * size), values, self.action == "add", mask)

        def part(i: Int) -> None:
            rows = [self._row(call, array, index, i * lanes + j) for j in range(lanes)]
            # On some processors a masked store takes many times as long as a plain one.
            code.loop(width // lanes, lambda j: block(i * lanes, rows, j * lanes, True))
            with code.when((width % lanes).ne(0)):
                block(i * lanes, rows, width - width % lanes, False)

        code.loop(self.tile // lanes, part)


@dataclass(frozen=True)
class RowOffsets(Kernel):
    """Where in an array each lane's row starts. Operands: the result; the array's row strides."""

    tile: int

    def emit(self, call: Arguments) -> None:
        result, array = call.operands
        first = call.read(Register.FIRST_ROW)

        def row(lane: Int) -> None:
            rest, offsets = first + lane, []
            for extent, stride in zip(call.extents[:0:-1], array.strides[:0:-1], strict=True):
                offsets.append(rest % extent * stride)
                rest //= extent
            result.pointer.at(lane * 8).store(reduce(add, offsets, rest * array.strides[0]))

        call.code.loop(self.tile, row)


@dataclass(frozen=True)
class ClearUnusedLanes(Kernel):
    """Zeros the lanes past the last row. Its one operand is a tile."""

    fixes_extents: ClassVar[bool] = False

    element: str
    tile: int

    def emit(self, call: Arguments) -> None:
        rows, vector = call.read(Register.ROWS), Type(self.element, self.tile)

        def clear(at: Sequence[Strided]) -> None:
            used = call.code.first_lanes(rows, self.tile)
            at[0].pointer.store(used.select(at[0].pointer.load(vector), 0))

        with call.code.when(rows.ne(self.tile)):
            call.nest(range(len(call.extents)), call.operands, clear)
