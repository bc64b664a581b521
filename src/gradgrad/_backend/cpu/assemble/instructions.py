"""Instructions, and their encoding as a table of integers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy

from gradgrad._backend.codegen.storage import Buffer
from gradgrad._backend.cpu.machine.kernel import Kernel, Known, Specialised
from gradgrad._ir.graph import Size


class Operand(NamedTuple):
    register: int
    buffer: Buffer | None
    offset: Size
    strides: tuple[Size, ...] = ()


@dataclass
class Instruction:
    kernel: Kernel
    extents: Sequence[Size]
    operands: Sequence[Operand]
    extras: Sequence[Size] = ()
    body: list["Instruction"] | None = None


def _known(sizes: Sequence[Size]) -> Known:
    return tuple(size if isinstance(size, int) else None for size in sizes)


@dataclass
class Table:
    """Words that are numbers, sizes to work out at each new shape, or kernels' addresses."""

    words: list[Any] = field(default_factory=list)

    @property
    def end(self) -> int:
        return 8 * len(self.words)

    def write(self, instructions: Sequence[Instruction]) -> None:
        self.words.append(len(instructions))
        for instruction in instructions:
            self._write_one(instruction)

    def _write_one(self, instruction: Instruction) -> None:
        kernel, extents, operands = instruction.kernel, instruction.extents, instruction.operands
        special = Specialised(
            kernel,
            _known(extents) if kernel.fixes_extents else (None,) * len(extents),
            tuple(_known(operand.strides) for operand in operands),
            _known(instruction.extras),
        )
        start = len(self.words)
        self.words += [special, 0]
        self._unknown(extents, special.extents)
        for operand, known in zip(operands, special.strides, strict=True):
            base = operand.buffer.offset if operand.buffer else 0
            self.words += [operand.register, base + operand.offset]
            self._unknown(operand.strides, known)
        self._unknown(instruction.extras, special.extras)
        if instruction.body is not None:
            self.write(instruction.body)
        self.words[start + 1] = self.end - 8 * start

    def _unknown(self, sizes: Sequence[Size], known: Known) -> None:
        self.words += [size for size, number in zip(sizes, known, strict=True) if number is None]

    def without_sizes(self) -> tuple[list[int | Specialised], dict[sympy.Expr, list[int]]]:
        """The words with zeros for the sizes, and where each size belongs."""
        words, gaps = [*self.words], {}  # type: ignore[var-annotated]
        for i, word in enumerate(words):
            if isinstance(word, sympy.Expr):
                gaps.setdefault(word, []).append(i)
                words[i] = 0
        return words, gaps
