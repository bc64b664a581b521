"""The kernel for a loop of elementwise operations and the sums that end it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, ClassVar

import torch

from gradgrad._backend.codegen.code import ELEMENTS, Int, Reg, Type, joined
from gradgrad._backend.codegen.maths import FUNCTIONS, NEUTRAL, cast, evaluate
from gradgrad._backend.cpu.library import (
    SCALAR_FUNCTIONS,
    VECTOR_FUNCTIONS,
    scalar_symbol,
    vector_symbol,
)
from gradgrad._backend.cpu.machine.kernel import Arguments, Kernel, Register, Strided
from gradgrad._backend.cpu.processor import Processor


@dataclass(frozen=True)
class Fused(Kernel):
    """Operands: the inputs, then the outputs."""

    fixes_extents: ClassVar[bool] = False

    tile: int
    lanes: int  # handled at once
    terms: tuple[tuple[Any, ...], ...]
    is_tiled: tuple[bool, ...]  # for each input: a number for each row, or one for all
    outputs: tuple[tuple[int, str], ...]
    reduced: int

    def emit(self, call: Arguments) -> None:
        code, inputs = call.code, len(self.is_tiled)
        axes = range(len(call.extents))
        kept = len(axes) - self.reduced
        rows = call.read(Register.ROWS)
        reductions = [i for i, (_, combine) in enumerate(self.outputs) if combine in NEUTRAL]

        def point(cursors: Sequence[Strided], lane: Int, totals: Sequence[Reg]) -> list[Reg]:
            values = self._values(call, cursors, lane)
            running = dict(zip(reductions, totals, strict=True))
            for i, (term, combine) in enumerate(self.outputs):
                value, pointer = values[term], cursors[inputs + i].pointer
                if combine == "store":
                    pointer.at(lane * value.type.itemsize).store(value)
                elif combine == "rows":
                    used = code.first_lanes(rows - lane, self.lanes)
                    _add_rows(pointer, used.select(value, 0), call.processor.lanes(8))
                else:
                    running[i] = FUNCTIONS[combine](running[i], value)
            return list(running.values())

        def lanes_at(cursors: Sequence[Strided], lane: Int) -> None:
            starts = [
                code.constant(NEUTRAL[combine], self._type(self.terms[term][1]))
                for term, combine in map(self.outputs.__getitem__, reductions)
            ]
            pieces = call.nest(
                axes[kept:],
                cursors,
                lambda at, *pieces: self._apart(point(at, lane, self._together(pieces))),
                self._apart(starts),
            )
            for i, total in zip(reductions, self._together(pieces), strict=True):
                cursors[inputs + i].pointer.at(lane * total.type.itemsize).store(total)

        call.nest(
            axes[:kept],
            call.operands,
            lambda at: code.loop(self.tile // self.lanes, lambda i: lanes_at(at, i * self.lanes)),
        )

    def _apart(self, totals: Sequence[Reg]) -> list[Reg]:
        """LLVM carries a vector round a loop lane by lane, unless its length is a power of two."""
        return [piece for total in totals for piece in total.pieces(self.lanes & -self.lanes)]

    def _together(self, pieces: Sequence[Reg]) -> list[Reg]:
        count = self.lanes // (self.lanes & -self.lanes)
        return [joined(pieces[i : i + count]) for i in range(0, len(pieces), count)]

    def _type(self, dtype: torch.dtype) -> Type:
        return Type(ELEMENTS[dtype], self.lanes)

    def _values(self, call: Arguments, cursors: Sequence[Strided], lane: Int) -> list[Reg]:
        def load(i: int, kind: Type) -> Reg:
            if self.is_tiled[i]:
                return cursors[i].pointer.at(lane * kind.itemsize).load(kind)
            return cursors[i].pointer.load(Type(kind.element)).splat(self.lanes)

        names = (*VECTOR_FUNCTIONS, *SCALAR_FUNCTIONS)
        library = {name: partial(_library, call.processor, name) for name in names}
        return evaluate(call.code, self.terms, self.lanes, load, FUNCTIONS | library)


def _library(processor: Processor, name: str, *arguments: Reg) -> Reg:
    """A call of SLEEF inside PyTorch or, where that is absent, of the C library for each lane."""
    code, kind = arguments[0].code, arguments[0].type
    lanes = processor.lanes(kind.itemsize)
    if processor.has_vector_library and name in VECTOR_FUNCTIONS and kind.lanes % lanes == 0:
        function = vector_symbol(name, kind.element, processor.vector_bytes)
        pieces = zip(*(argument.pieces(lanes) for argument in arguments), strict=True)
        return joined([code.call(piece[0].type, function, piece) for piece in pieces])
    number, function = Type(kind.element), scalar_symbol(name, kind.element)

    def one_lane(lane: Reg, result: Reg) -> list[Reg]:
        value = code.call(number, function, [a.lane(lane) for a in arguments])
        return [result.with_lane(lane, value)]

    return code.loop(kind.lanes, one_lane, arguments[:1])[0]


def _add_rows(pointer: Reg, value: Reg, lanes: int) -> None:
    """Add to one vector of float64 sums, so that a million rows lose no digits."""
    total = cast(reduce(add, value.pieces(lanes)), Type("double", lanes))
    pointer.store(pointer.load(total.type) + total)
