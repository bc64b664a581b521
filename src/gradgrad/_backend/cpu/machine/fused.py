"""The kernel for a loop of elementwise operations and the sums that end it."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar

import torch

from gradgrad._backend.cpu.machine.code import ELEMENTS, Int, Reg, Type, joined
from gradgrad._backend.cpu.machine.kernel import Arguments, Cursor, Kernel, Register
from gradgrad._backend.cpu.machine.maths import FUNCTIONS, cast

_NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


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
        reductions = [i for i, (_, combine) in enumerate(self.outputs) if combine in _NEUTRAL]

        def point(cursors: Sequence[Cursor], lane: Int, totals: Sequence[Reg]) -> list[Reg]:
            values = self._values(call, cursors, lane)
            running = dict(zip(reductions, totals, strict=True))
            for i, (term, combine) in enumerate(self.outputs):
                value, pointer = values[term], cursors[inputs + i].pointer
                if combine == "store":
                    pointer.at(lane * value.type.itemsize).store(value)
                elif combine == "rows":
                    _add_rows(pointer, code.first_lanes(rows - lane, self.lanes).select(value, 0))
                else:
                    running[i] = FUNCTIONS[combine](running[i], value)
            return list(running.values())

        def lanes_at(cursors: Sequence[Cursor], lane: Int) -> None:
            starts = [
                code.constant(_NEUTRAL[combine], self._type(self.terms[term][1]))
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

    def _values(self, call: Arguments, cursors: Sequence[Cursor], lane: Int) -> list[Reg]:
        values: list[Reg] = []
        for function, dtype, *arguments in self.terms:
            kind = self._type(dtype)
            if function == "number":
                parse = float if kind.is_float else ast.literal_eval
                value = call.code.constant(parse(arguments[0]), kind)
            elif function == "input" and self.is_tiled[arguments[0]]:
                value = cursors[arguments[0]].pointer.at(lane * kind.itemsize).load(kind)
            elif function == "input":
                value = cursors[arguments[0]].pointer.load(Type(kind.element)).splat(self.lanes)
            elif function == "cast":
                value = cast(values[arguments[0]], kind)
            else:
                value = FUNCTIONS[function](*(values[i] for i in arguments))
            values.append(value)
        return values


def _add_rows(pointer: Reg, value: Reg) -> None:
    """Add to one vector of float64 sums, so that a million rows lose no digits."""
    lanes = value.code.target.lanes(8)
    total = cast(reduce(add, value.pieces(lanes)), Type("double", lanes))
    pointer.store(pointer.load(total.type) + total)
