"""The matrix products of a tile: by a weight, within each row, and two ways to sum over rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gradgrad._backend.codegen.code import Int, Reg, Type
from gradgrad._backend.codegen.storage import CACHE_LINE
from gradgrad._backend.cpu.machine.kernel import Arguments, Kernel, Register, Strided
from gradgrad._backend.cpu.machine.shuffles import lane_sums, transposed


def _block_height(registers: int, width: int) -> int:
    """How many rows of `width` running sums fit in registers beside their operands."""
    return max(1, min(12, (registers - width - 1) // width, 24 // width))


@dataclass(frozen=True)
class WeightProduct(Kernel):
    """`out[n] = Σₖ x[k] w[k, n]` in every lane.

    Operands: x, w, out. Loops: any others, n, then the `summed` loops of k.
    """

    element: str
    tile: int
    summed: int
    streams: bool  # w is dense, has k last, and is too large to stay in the cache

    def emit(self, call: Arguments) -> None:
        code, number = call.code, Type(self.element)
        vector = Type(self.element, call.processor.lanes(number.itemsize))
        offsets = range(0, self.tile * number.itemsize, call.processor.vector_bytes)
        n = len(call.extents) - self.summed - 1

        def block(cursors: Sequence[Strided], height: int) -> None:
            def step(at: Sequence[Strided], *sums: Reg) -> list[Reg]:
                xs = [at[0].pointer.at(offset).load(vector) for offset in offsets]
                for ahead in at[2:]:
                    ahead.pointer.prefetch()
                before, after = iter(sums), []
                for i in range(height):
                    weight = at[1].moved(n, i).pointer.load(number).splat(vector.lanes)
                    after += [x.fma(weight, next(before)) for x in xs]
                return after

            zeros = [code.constant(0, vector)] * (height * len(offsets))
            moving = [*cursors[:2]]
            if self.streams:
                # The next block of weights is `height` times as long as the row that a loop walks.
                strides = [stride * height for stride in cursors[1].strides]
                moving.append(Strided(cursors[1].moved(n, height).pointer, strides))
            sums = iter(call.nest(range(n + 1, len(call.extents)), moving, step, zeros))
            for i in range(height):
                for offset in offsets:
                    cursors[2].moved(n, i).pointer.at(offset).store(next(sums))

        most = _block_height(call.processor.registers, len(offsets))
        call.nest(range(n), call.operands, lambda at: call.blocks(n, most, at, block))


@dataclass(frozen=True)
class RowProduct(Kernel):
    """`out[m, n] = Σₖ a[m, k] b[k, n]` in every lane, where each row has matrices of its own.

    Operands: a, b, out. Loops: any others, m, n, then the `summed` loops of k.
    """

    element: str
    tile: int
    summed: int

    def emit(self, call: Arguments) -> None:
        code, size = call.code, call.processor.vector_bytes
        vector = Type(self.element, call.processor.lanes(Type(self.element).itemsize))
        n = len(call.extents) - self.summed - 1
        m = n - 1

        def block(cursors: Sequence[Strided], height: int, width: int, offset: Int) -> None:
            a, b, out = (c._replace(pointer=c.pointer.at(offset)) for c in cursors)

            def step(at: Sequence[Strided], *sums: Reg) -> list[Reg]:
                lefts = [at[0].moved(m, i).pointer.load(vector) for i in range(height)]
                before, after = iter(sums), []
                for j in range(width):
                    right = at[1].moved(n, j).pointer.load(vector)
                    after += [left.fma(right, next(before)) for left in lefts]
                return after

            zeros = [code.constant(0, vector)] * (height * width)
            sums = iter(call.nest(range(n + 1, len(call.extents)), [a, b], step, zeros))
            for j in range(width):
                for i in range(height):
                    out.moved(m, i).moved(n, j).pointer.store(next(sums))

        def rows(cursors: Sequence[Strided], height: int) -> None:
            def vectors(at: Sequence[Strided], width: int) -> None:
                code.loop(self.tile // vector.lanes, lambda i: block(at, height, width, i * size))

            call.blocks(
                n, min(8, _block_height(call.processor.registers, height)), cursors, vectors
            )

        tallest = 2 if call.processor.registers == 16 else 4
        call.nest(range(m), call.operands, lambda at: call.blocks(m, tallest, at, rows))


@dataclass(frozen=True)
class DotSum(Kernel):
    """`out[m, n] += Σ a[m] b[n]` over lanes, for narrow matrices. Unused lanes must hold zeros.

    Adding up lanes is the costly part, so it happens once for all pairs `a, b` that share `out`.
    Operands: out, then each a and b. Loops: any others, m, n, then the `summed` ones.
    """

    element: str
    tile: int
    summed: int

    def emit(self, call: Arguments) -> None:
        code, number = call.code, Type(self.element)
        vector = Type(self.element, call.processor.lanes(number.itemsize))
        m = len(call.extents) - self.summed - 2
        n = m + 1

        def block(cursors: Sequence[Strided], height: int, width: int) -> None:
            def step(at: Sequence[Strided], i: Int, sums: Sequence[Reg]) -> list[Reg]:
                offset = i * call.processor.vector_bytes
                for a, b in zip(at[::2], at[1::2], strict=True):
                    lefts = [a.moved(m, j).pointer.at(offset).load(vector) for j in range(height)]
                    rights = [b.moved(n, j).pointer.at(offset).load(vector) for j in range(width)]
                    before = iter(sums)
                    sums = [left.fma(right, next(before)) for left in lefts for right in rights]
                return list(sums)

            def vectors(at: Sequence[Strided], *sums: Reg) -> list[Reg]:
                return code.loop(
                    self.tile // vector.lanes, lambda i, *sums: step(at, i, sums), sums
                )

            zeros = [code.constant(0, vector)] * (height * width)
            totals = lane_sums(
                call.nest(range(n + 1, len(call.extents)), cursors[1:], vectors, zeros)
            )
            run = width if cursors[0].strides[n] == number.itemsize else 1
            for i, piece in enumerate(totals.pieces(run)):
                pointer = cursors[0].moved(m, i * run // width).moved(n, i * run % width).pointer
                pointer.store(pointer.load(piece.type) + piece)

        def rows(cursors: Sequence[Strided], height: int) -> None:
            widest = 4 if call.processor.registers == 32 else 3
            call.blocks(n, widest, cursors, lambda at, width: block(at, height, width))

        call.nest(range(m), call.operands, lambda at: call.blocks(m, 4, at, rows))


@dataclass(frozen=True)
class PanelSum(Kernel):
    """`out[m, n] += Σ a[m] b[n]` over rows, for wide matrices: b is turned so that lanes are n.

    Operands: out, whose n is contiguous and a whole number of vectors; room for a panel of each
    b; then each a and b. Loops: any others, `reusing` more along which b stands still, m, then n
    in vectors.
    """

    element: str
    tile: int
    reusing: int

    WIDEST = 4
    MOST_PAIRS = 6  # Their panels must stay in the fastest cache.

    def emit(self, call: Arguments) -> None:
        code, number, size = call.code, Type(self.element), call.processor.vector_bytes
        vector = Type(self.element, call.processor.lanes(number.itemsize))
        m, n = len(call.extents) - 2, len(call.extents) - 1
        rows, room = call.read(Register.ROWS), call.operands[1].pointer

        def turn(b: Strided, panel: Reg, width: int, column: Int, part: Int) -> None:
            start = b.moved(n, column).pointer.at(part * size)
            loaded = [
                start.at(b.strides[n] // vector.lanes * i).load(vector) for i in range(vector.lanes)
            ]
            corner = panel.at((part * vector.lanes * width + column) * size)
            for i, row in enumerate(transposed(loaded)):
                corner.at(i * width * size).store(row)

        def fill(b: Strided, panel: Reg, width: int) -> None:
            parts = self.tile // vector.lanes
            code.loop(width, lambda j: code.loop(parts, partial(turn, b, panel, width, j)))

        def step(a: Strided, panel: Reg, width: int, row: Int, *sums: Reg) -> list[Reg]:
            line, lefts = panel.at(row * (width * size)), a.pointer.at(row * number.itemsize)
            rights = [line.at(j * size).load(vector) for j in range(width)]
            before, after = iter(sums), []
            for i in range(len(sums) // width):
                left = lefts.at(i * a.strides[m]).load(number).splat(vector.lanes)
                after += [left.fma(right, next(before)) for right in rights]
            return after

        def block(panels: Sequence[Reg], width: int, at: Sequence[Strided], height: int) -> None:
            places = [
                at[0].moved(m, i).moved(n, j).pointer for i in range(height) for j in range(width)
            ]
            for place in places[:: min(max(CACHE_LINE // size, 1), width)]:
                place.prefetch()
            sums = [code.constant(0, vector)] * len(places)
            for a, panel in zip(at[1:], panels, strict=True):
                sums = code.loop(rows, partial(step, a, panel, width), sums)
            for place, total in zip(places, sums, strict=True):
                place.store(place.load(vector) + total)

        def columns(cursors: Sequence[Strided], width: int) -> None:
            out, *pairs = cursors
            panels = [room.at(i * self.tile * width * size) for i in range(len(pairs) // 2)]
            for b, panel in zip(pairs[1::2], panels, strict=True):
                fill(b, panel, width)
            most = _block_height(call.processor.registers, width)
            call.nest(
                range(m - self.reusing, m),
                [out, *pairs[::2]],
                lambda start: call.blocks(m, most, start, partial(block, panels, width)),
            )

        widest = self.WIDEST * call.processor.registers // 32
        call.nest(
            range(m - self.reusing),
            [call.operands[0], *call.operands[2:]],
            lambda at: call.blocks(n, widest, at, columns),
        )
