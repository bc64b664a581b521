"""The three matrix products of a tile: by a weight, and two ways to sum over its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradgrad._backend.cpu.machine.code import Int, Reg, Type
from gradgrad._backend.cpu.machine.kernel import Arguments, Cursor, Kernel, Register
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

    def emit(self, call: Arguments) -> None:
        code, number = call.code, Type(self.element)
        vector = Type(self.element, code.target.lanes(number.itemsize))
        offsets = range(0, self.tile * number.itemsize, code.target.vector_bytes)
        n = len(call.extents) - self.summed - 1

        def block(cursors: Sequence[Cursor], height: int) -> None:
            def step(at: Sequence[Cursor], *sums: Reg) -> list[Reg]:
                xs = [at[0].pointer.at(offset).load(vector) for offset in offsets]
                before, after = iter(sums), []
                for i in range(height):
                    weight = at[1].moved(n, i).pointer.load(number).splat(vector.lanes)
                    after += [x.fma(weight, next(before)) for x in xs]
                return after

            zeros = [code.constant(0, vector)] * (height * len(offsets))
            sums = iter(call.nest(range(n + 1, len(call.extents)), cursors[:2], step, zeros))
            for i in range(height):
                for offset in offsets:
                    cursors[2].moved(n, i).pointer.at(offset).store(next(sums))

        most = _block_height(code.target.registers, len(offsets))
        call.nest(range(n), call.operands, lambda at: call.blocks(n, most, at, block))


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
        vector = Type(self.element, code.target.lanes(number.itemsize))
        m = len(call.extents) - self.summed - 2
        n = m + 1

        def block(cursors: Sequence[Cursor], height: int, width: int) -> None:
            def step(at: Sequence[Cursor], i: Int, sums: Sequence[Reg]) -> list[Reg]:
                offset = i * code.target.vector_bytes
                for a, b in zip(at[::2], at[1::2], strict=True):
                    lefts = [a.moved(m, j).pointer.at(offset).load(vector) for j in range(height)]
                    rights = [b.moved(n, j).pointer.at(offset).load(vector) for j in range(width)]
                    before = iter(sums)
                    sums = [left.fma(right, next(before)) for left in lefts for right in rights]
                return list(sums)

            def vectors(at: Sequence[Cursor], *sums: Reg) -> list[Reg]:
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

        def rows(cursors: Sequence[Cursor], height: int) -> None:
            call.blocks(n, 4, cursors, lambda at, width: block(at, height, width))

        most = 4 if code.target.registers == 32 else 2
        call.nest(range(m), call.operands, lambda at: call.blocks(m, most, at, rows))


@dataclass(frozen=True)
class PanelSum(Kernel):
    """`out[m, n] += Σ a[m] b[n]` over rows, for wide matrices: b is turned so that lanes are n.

    Operands: out, whose n is contiguous and a whole number of vectors; a; b; room for a panel.
    Loops: any others, `reusing` more along which b stands still, m, then n in vectors.
    """

    element: str
    tile: int
    reusing: int

    WIDEST = 4

    def emit(self, call: Arguments) -> None:
        code, number = call.code, Type(self.element)
        vector, size = (
            Type(self.element, code.target.lanes(number.itemsize)),
            code.target.vector_bytes,
        )
        m, n = len(call.extents) - 2, len(call.extents) - 1
        rows, room = call.read(Register.ROWS), call.operands[3].pointer

        def turn(b: Cursor, width: int, column: Int, part: Int) -> None:
            start = b.moved(n, column).pointer.at(part * size)
            loaded = [
                start.at(b.strides[n] // vector.lanes * i).load(vector) for i in range(vector.lanes)
            ]
            corner = room.at((part * vector.lanes * width + column) * size)
            for i, row in enumerate(transposed(loaded)):
                corner.at(i * width * size).store(row)

        def block(cursors: Sequence[Cursor], height: int, width: int) -> None:
            out, a = cursors

            def step(row: Int, *sums: Reg) -> list[Reg]:
                panel, lefts = room.at(row * (width * size)), a.pointer.at(row * number.itemsize)
                rights = [panel.at(j * size).load(vector) for j in range(width)]
                before, after = iter(sums), []
                for i in range(height):
                    left = lefts.at(i * a.strides[m]).load(number).splat(vector.lanes)
                    after += [left.fma(right, next(before)) for right in rights]
                return after

            sums = iter(code.loop(rows, step, [code.constant(0, vector)] * (height * width)))
            for i in range(height):
                for j in range(width):
                    pointer = out.moved(m, i).moved(n, j).pointer
                    pointer.store(pointer.load(vector) + next(sums))

        def panel(cursors: Sequence[Cursor], width: int) -> None:
            parts = self.tile // vector.lanes
            code.loop(
                width, lambda column: code.loop(parts, lambda i: turn(cursors[2], width, column, i))
            )
            most = _block_height(code.target.registers, width)
            call.nest(
                range(m - self.reusing, m),
                cursors[:2],
                lambda start: call.blocks(m, most, start, lambda at, size: block(at, size, width)),
            )

        widest = self.WIDEST * code.target.registers // 32
        call.nest(
            range(m - self.reusing), call.operands[:3], lambda at: call.blocks(n, widest, at, panel)
        )
