"""What every kernel is: `void kernel(int64 *registers, int64 *fields)`.

`registers` belongs to the thread: it holds base addresses and which tile is in hand. `fields`
holds an instruction's sizes, offsets and strides, less those that are compiled in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from gradgrad._backend.codegen.code import INT, POINTER, Emitter, Int, Reg
from gradgrad._backend.cpu.processor import Processor


class Register(IntEnum):
    SCRATCH = 0  # this thread's memory
    WORKSPACE = 1  # memory that all threads share
    TILE = 2
    GROUP = 3
    FIRST_ROW = 4
    ROWS = 5  # in this tile; the lanes past them hold anything
    TIME = 6
    WORKERS = 7
    WORKER_BYTES = 8
    BAD_INDEX = 9
    WORKER = 10
    ADDERS = 11  # how many of the workers add up the sums of all


class Strided(NamedTuple):
    """An address, and its stride in bytes along each of the kernel's loops."""

    pointer: Reg
    strides: Sequence[Int]

    def moved(self, axis: int, count: Int) -> "Strided":
        stride = self.strides[axis]
        if isinstance(stride, int) and not stride:
            return self
        return Strided(self.pointer.at(count * stride), self.strides)


@dataclass(frozen=True)
class Arguments:
    code: Emitter
    processor: Processor
    registers: Reg
    fields: Reg
    extents: list[Int]
    operands: list[Strided]
    extras: list[Int]

    def register(self, index: Int) -> Reg:
        return self.registers.at(index * 8)

    def read(self, index: Int) -> Reg:
        return self.register(index).load(INT)

    def nest(
        self,
        axes: Sequence[int],
        cursors: Sequence[Strided],
        body: Callable[..., Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
    ) -> list[Reg]:
        """`carried = body(cursors, *carried)` at every point of `axes`."""
        if not axes:
            return list(body(cursors, *carried) or ())

        def inner(i: Int, *carried: Reg) -> list[Reg]:
            return self.nest(axes[1:], [c.moved(axes[0], i) for c in cursors], body, carried)

        return self.code.loop(self.extents[axes[0]], inner, carried)

    def blocks(
        self, axis: int, most: int, cursors: Sequence[Strided], body: Callable[..., Any]
    ) -> None:
        """`body(cursors, size)` for blocks of at most `most` that cover `axis`."""
        extent = self.extents[axis]
        size = most
        if isinstance(extent, int):
            size = -(-extent // -(-extent // most))

        def run(start: Int, count: Int, size: int) -> None:
            def block(i: Int) -> None:
                body([cursor.moved(axis, start + i * size) for cursor in cursors], size)

            self.code.loop(count, block)

        run(0, extent // size, size)
        rest = extent % size
        run(extent - rest, *((1, rest) if isinstance(rest, int) and rest else (rest, 1)))


@dataclass(frozen=True)
class Kernel:
    # Off, one kernel serves layers of every width.
    fixes_extents: ClassVar[bool] = True

    def emit(self, call: Arguments) -> None:
        raise NotImplementedError


Known = tuple[int | None, ...]  # None: read from the fields


class Specialised(NamedTuple):
    """A kernel with the numbers that are compiled into it. Its `repr` names its machine code."""

    kernel: Kernel
    extents: Known
    strides: tuple[Known, ...]
    extras: Known

    def module(self, name: str, processor: Processor) -> Emitter:
        code = Emitter()
        with code.function(name, POINTER, POINTER) as (registers, fields):
            position = iter(range(0, 1 << 30, 8))

            def field() -> Reg:
                return fields.at(next(position)).load(INT)

            def numbers(known: Known) -> list[Int]:
                return [field() if number is None else number for number in known]

            extents = numbers(self.extents)
            operands = [
                Strided(registers.at(field() * 8).load(POINTER).at(field()), numbers(strides))
                for strides in self.strides
            ]
            extras = numbers(self.extras)
            rest = fields.at(next(position))
            self.kernel.emit(Arguments(code, processor, registers, rest, extents, operands, extras))
        return code
