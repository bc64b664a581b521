"""LLVM IR for one kernel: its parameters, its threads, and the addresses of its operands.

Indices have 32 bits, which is what a GPU computes fastest. Offsets that may be large have 64.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from gradgrad._backend.codegen.code import ELEMENTS, INT, VOID, Emitter, Int, Reg, Type
from gradgrad._backend.codegen.maths import cast
from gradgrad._backend.codegen.storage import Buffer
from gradgrad._backend.gpu.instructions import (
    THREADS,
    WARP,
    WIDEST_LOAD,
    Access,
    Job,
    Local,
    Lookup,
    Uncovered,
)
from gradgrad._backend.lower.lowering import is_host_scalar
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Given, Op
from gradgrad._ir.sizes import canonical, product

INDEX = Type("i32")
GLOBAL, SHARED = Type("ptr addrspace(1)"), Type("ptr addrspace(3)")
LARGEST_COUNT = 2**31 - 2 * THREADS
# Two tensors that belong to a call, and not to an op.
WORKSPACE, BAD_INDEX = "workspace", "bad_index"

_NOT_UNROLLED = ", !llvm.loop !1"


class KernelCode(Emitter):
    """The parameters are collected on the way, so `module` writes the kernel's heading last."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[Op | str, Reg] = {}
        self.scalars: dict[Op, Reg] = {}  # Tensors on the CPU, which are passed by value.
        self.sizes: dict[sympy.Expr, Reg] = {}
        self.counts: set[sympy.Expr] = set()  # Sizes that must be at most `LARGEST_COUNT`.
        self.aligned: set[Op] = set()  # Tensors that wide loads read.
        self.define("shared", f"external addrspace(3) global [0 x i8], align {WIDEST_LOAD}")
        self._start(self._fresh())
        self.block = self.call(INDEX, "llvm.nvvm.read.ptx.sreg.ctaid.x", [])

    def module(self, name: str, side_by_side: int) -> str:
        """`side_by_side` blocks will share a processor, and so its registers."""
        parameters = [*self.tensors.values(), *self.scalars.values(), *self.sizes.values()]
        return "\n".join(
            [
                *self._declared.values(),
                f"define ptx_kernel void @{name}({', '.join(map(str, parameters))}) nounwind {{",
                *self._lines,
                "ret void\n}",
                "!nvvm.annotations = !{!0, !3}",
                f'!0 = !{{ptr @{name}, !"maxntidx", i32 {THREADS}}}',
                f'!3 = !{{ptr @{name}, !"minctasm", i32 {side_by_side}}}',
                "!1 = distinct !{!1, !2}",
                '!2 = !{!"llvm.loop.unroll.disable"}',
            ]
        )

    def define(self, name: str, definition: str) -> None:
        self._declared[name] = f"@{name} = {definition}"

    def _parameter(self, table: dict[Any, Reg], key: Any, kind: Type) -> Reg:
        return table.setdefault(key, Reg(self, kind, f"%{self._fresh()}"))

    def tensor(self, key: Op | str) -> Reg:
        return self._parameter(self.tensors, key, GLOBAL)

    def scalar(self, op: Op) -> Reg:
        kind = Type(ELEMENTS[op.dtype])
        given = self._parameter(self.scalars, op, Type("double") if kind.is_float else INT)
        return cast(given, kind) if kind.is_float else given.convert("trunc", kind)

    def size(self, size: Size) -> Int:
        """A size in 64 bits."""
        size = canonical(size)
        return size if isinstance(size, int) else self._parameter(self.sizes, size, INT)

    def count(self, size: Size) -> Int:
        """A size as an index."""
        if isinstance(wide := self.size(size), Reg):
            self.counts.add(canonical(size))
            return wide.convert("trunc", INDEX)
        if wide > LARGEST_COUNT:
            raise Uncovered(f"one of its loops has {wide:,} points")
        return wide

    def integer(self, number: Int) -> Reg:
        if isinstance(number, Reg):
            return number
        return self.constant(number, INDEX if abs(number) < 2**31 else INT)

    def thread(self) -> Reg:
        """This thread's number, read anew.

        Otherwise LLVM keeps all that it has once derived from the number, in registers that the
        instructions in between need.
        """
        return self.value(INDEX, 'call i32 asm sideeffect "mov.u32 $0, %tid.x;", "=r"()')

    def copy_of(self, pointer: Reg) -> Reg:
        """The same pointer, from which LLVM cannot compute addresses ahead of time either."""
        return self.value(
            GLOBAL, f'call {GLOBAL} asm sideeffect "mov.b64 $0, $1;", "=l,l"({pointer})'
        )

    def barrier(self) -> None:
        self.call(VOID, "llvm.nvvm.barrier0", [])

    def from_lane(self, value: Reg, distance: int) -> Reg:
        """The value of the thread whose number differs by these bits. A whole warp must call it."""
        if value.type.itemsize == 8:
            halves = value.convert("bitcast", Type("i32", 2))
            for i in range(2):
                halves = halves.with_lane(i, self.from_lane(halves.lane(i), distance))
            return halves.convert("bitcast", value.type)
        every_lane, apart, last_lane = map(self.integer, (-1, distance, WARP - 1))
        arguments = [every_lane, value.convert("bitcast", INDEX), apart, last_lane]
        moved = self.call(INDEX, "llvm.nvvm.shfl.sync.bfly.i32", arguments)
        return moved.convert("bitcast", value.type)

    def rolled_loop(
        self, count: Int, body: Callable[..., Sequence[Reg] | None], carried: Sequence[Reg] = ()
    ) -> list[Reg]:
        """A loop that the driver will not unroll. Unrolling a large one only costs compile time."""
        return self.loop(count, body, carried, _NOT_UNROLLED)

    def either(
        self, condition: Reg, body: Callable[[], Sequence[Reg]], otherwise: Sequence[Reg]
    ) -> list[Reg]:
        """What `body` gives where `condition` holds. It runs only there."""
        before = self._block
        with self.when(condition):
            results, last = body(), self._block
        return [
            self.value(a.type, f"phi {a.type} [{a.name}, %{last}], [{b.name}, %{before}]")
            for a, b in zip(results, otherwise, strict=True)
        ]

    def digits(self, number: Int, extents: Sequence[Size]) -> list[Int]:
        """The indices of point `number` of a space, whose last axis is the fastest."""
        indices: list[Int] = []
        for axis in reversed(range(len(extents))):
            if extents[axis] == 1 or all(extent == 1 for extent in extents[:axis]):
                indices.append(0 if extents[axis] == 1 else number)
                continue
            extent = self.count(extents[axis])
            indices.append(number % extent)
            number = number // extent
        return indices[::-1]


def _total(terms: Sequence[Int]) -> Int:
    moving = [term for term in terms if isinstance(term, Reg) or term]
    return sum(moving[1:], moving[0]) if moving else 0


def _wide(index: Int) -> Int:
    return index.convert("zext", INT) if isinstance(index, Reg) else index


def _divisor(size: Size) -> int:
    """A number that divides `size`, whatever its symbols are."""
    content = size if isinstance(size, int) else size.as_content_primitive()[0]
    return int(content) if content == int(content) else 1


@dataclass
class TilePosition:
    """Where a block is in its job."""

    code: KernelCode
    job: Job
    record: Reg | None  # The block's own part of the workspace.
    counters: dict[str, Int] = field(default_factory=dict)
    first_row: Int = 0
    rows: Int = 1  # Those of the tile that are used.
    # The instructions of a phase start at different warps, so that short ones run side by side.
    first_thread: int = 0

    def at_time(self, time: Int) -> "TilePosition":
        return replace(self, counters=self.counters | {"time": time})

    @property
    def is_always_full(self) -> bool:
        return isinstance(self.rows, int) and self.rows == self.job.tile

    def is_used(self, row: Int) -> Reg:
        return self.code.integer(row) < self.rows

    def each(
        self, count: Size, body: Callable[[Reg], None], from_thread_zero: bool = False
    ) -> None:
        """`body(i)` for each `i` below `count`, shared among the threads."""
        code, thread = self.code, self.code.thread()
        if self.first_thread and not from_thread_zero:
            thread = (thread - self.first_thread) & (THREADS - 1)
        if isinstance(count, int):
            self.first_thread = (self.first_thread - (-count // WARP) * WARP) % THREADS
        if isinstance(count, int) and count <= THREADS:
            with code.when(thread < count):
                body(thread)
        else:
            turns = (code.count(count) - thread + (THREADS - 1)) // THREADS
            code.rolled_loop(turns, lambda turn: body(thread + turn * THREADS))

    def checked_entry(self, index: Reg, lookup: Lookup, counts: Reg) -> Reg:
        """`index`, or 0 if it is out of range. Where `counts`, that is reported to the host."""
        code = self.code
        entries = index.like(code.size(lookup.entries))
        is_bad = (index < 0) | (index >= entries)
        with code.when(is_bad & counts):
            code.tensor(BAD_INDEX).store(entries)
        return is_bad.select(0, index)


class Element:
    """One point of an instruction's space. Operands that move alike share their arithmetic."""

    def __init__(
        self, tile: TilePosition, extents: Sequence[Size], indices: Sequence[Int], row: Int = 0
    ) -> None:
        self._tile, self._code = tile, tile.code
        self._extents, self._indices, self._row = extents, indices, row
        self._moved: dict[object, Reg] = {}

    def load(self, access: Access) -> Reg:
        if isinstance(access.memory, Given) and is_host_scalar(access.memory.value):
            return self._code.scalar(access.memory)
        return self.address(access).load(Type(ELEMENTS[access.dtype]))

    def address(self, access: Access) -> Reg:
        memory, code = access.memory, self._code
        if isinstance(memory, Local):
            base = Reg(code, SHARED, "@shared") if memory.is_shared else self._tile.record
        else:
            base = code.tensor(WORKSPACE if isinstance(memory, Buffer) else memory)
        assert base is not None
        if (key := (base.name, access.digits, access.strides)) not in self._moved:
            base = base if base.type == SHARED else code.copy_of(base)
            self._moved[key] = base.at(self._by_counters(access)).at(self._by_indices(access))
        start = memory.offset if isinstance(memory, Buffer) else 0
        return self._moved[key].at(code.size(start + access.offset))

    def _by_counters(self, access: Access) -> Int:
        code, tile, terms = self._code, self._tile, []
        for counter, stride, place, extent in access.digits:
            if counter != "row":
                digit = tile.counters[counter]
            elif tile.is_always_full:
                digit = tile.first_row + self._row
            else:
                # An unused row reads the last used one.
                digit = code.integer(self._row).intrinsic("smin", tile.rows - 1) + tile.first_row
            digit = digit if place == 1 else digit // code.count(place)
            digit = digit if extent is None else digit % code.count(extent)
            terms.append(_wide(digit) * code.size(stride))
        return _total(terms)

    def _by_indices(self, access: Access) -> Int:
        axes = zip(self._indices, access.strides, self._extents, strict=True)
        moving = [(index, stride, extent) for index, stride, extent in axes if stride != 0]
        reach = [product([stride, extent]) for _, stride, extent in moving]
        if all(isinstance(each, int) for each in reach) and sum(map(abs, reach)) < 2**31:
            return _total([index * stride for index, stride, _ in moving])
        return _total([_wide(index) * self._code.size(stride) for index, stride, _ in moving])


def alignment(access: Access, steps: Sequence[Size]) -> int:
    """The bytes to which the address is aligned, if its indices move by multiples of `steps`.

    Every buffer starts at a multiple of the widest load, and so does a tensor in `aligned`.
    """
    moves = [product(pair) for pair in zip(access.strides, steps, strict=True)]
    sizes = access.offset, *moves, *(digit.stride for digit in access.digits)
    return max(math.gcd(WIDEST_LOAD, *map(_divisor, sizes)), access.dtype.itemsize)
