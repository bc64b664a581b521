"""The driver that shares tiles among threads, and the kernels that steer it.

A list of instructions is their count, then for each its kernel's address, its length in bytes
and its fields. A launch is a count of regions, each a `HEADER` and then three lists: what every
thread runs first, what it runs for each tile, and what adds up the threads' sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from gradgrad._backend.codegen.code import INT, POINTER, VOID, Emitter, Int, Reg, Type
from gradgrad._backend.codegen.maths import cast
from gradgrad._backend.cpu.machine.kernel import Arguments, Kernel, Register, Strided
from gradgrad._backend.cpu.processor import Processor

HEADER = (
    *("length", "groups", "rows", "tile", "grain"),
    *("worker_bytes", "sum_bytes", "tiles_at", "last_at"),
)
_JOB = ("call", "region", "workers", "adds")
_WORTH_A_TEAM = 512 << 10  # bytes of all threads' sums, from which they share the adding up
# What the caller passes, followed by the addresses of its tensors.
CALL = ("regions", "workspace", "scratch", "threads", "parallel", "thread", "team", "tensors")
# Intel's OpenMP runtime wants to be told the place in the source that starts a team.
_PLACE, _NOWHERE = "{i32, i32, i32, i32, ptr}", ";unknown;unknown;0;0;;"


def _run(instructions: Reg, registers: Reg) -> None:
    def one(_: Int, at: Reg) -> list[Reg]:
        at.code.call(VOID, at.load(POINTER), [registers, at.at(16)])
        return [at.at(at.at(8).load(INT))]

    instructions.code.loop(instructions.load(INT), one, [instructions.at(8)])


@dataclass(frozen=True)
class Repeat(Kernel):
    """Runs the list after its fields once for each time step."""

    fixes_extents: ClassVar[bool] = False

    reverse: bool

    def emit(self, call: Arguments) -> None:
        def step(time: Int) -> None:
            time = call.extents[0] - 1 - time if self.reverse else time
            call.register(Register.TIME).store(call.code.integer(time))
            _run(call.fields, call.registers)

        call.code.loop(call.extents[0], step)


@dataclass(frozen=True)
class Locate(Kernel):
    """Sets a register to its operand, moved by one digit of a counter.

    Extents: the register, the stride, then the digit's place and base if it is not the whole.
    """

    fixes_extents: ClassVar[bool] = False

    counter: Register

    def emit(self, call: Arguments) -> None:
        register, stride, *digit = call.extents
        count = call.read(self.counter)
        if digit:
            count = count // digit[0] % digit[1]
        call.register(register).store(call.operands[0].pointer.at(count * stride))


@dataclass(frozen=True)
class Zero(Kernel):
    """Its extent is in bytes."""

    fixes_extents: ClassVar[bool] = False

    def emit(self, call: Arguments) -> None:
        code = call.code
        zero, volatile = code.constant(0, Type("i8")), code.constant(0, Type("i1"))
        arguments = [call.operands[0].pointer, zero, code.integer(call.extents[0]), volatile]
        code.call(VOID, "llvm.memset.p0.i64", arguments)


@dataclass(frozen=True)
class AddThreads(Kernel):
    """Adds up the threads' accumulators in a fixed order, each adder a stretch of them.

    Operands: the result, and this thread's accumulator.
    """

    fixes_extents: ClassVar[bool] = False

    element: str
    has_lanes: bool  # each sum is a vector of float64, not yet one number

    def emit(self, call: Arguments) -> None:
        code, number = call.code, Type(self.element)
        workers, apart = call.read(Register.WORKERS), call.read(Register.WORKER_BYTES)
        adder, adders = call.read(Register.WORKER), call.read(Register.ADDERS)
        start, end = (call.extents[0] * i // adders for i in (adder, adder + 1))
        result, own = (operand.moved(0, start) for operand in call.operands)
        first = own._replace(pointer=own.pointer.at(-adder * apart))
        call = replace(call, extents=[end - start], operands=[result, first])

        def total(pointer: Reg, kind: Type) -> Reg:
            def add(worker: Int, so_far: Reg) -> list[Reg]:
                return [so_far + pointer.at(apart * worker).load(kind)]

            return code.loop(workers, add, [code.constant(0, kind)])[0]

        def numbers(at: Sequence[Strided], count: int) -> None:
            at[0].pointer.store(total(at[1].pointer, Type(self.element, count)))

        def lanes(at: Sequence[Strided]) -> None:
            sums = total(at[1].pointer, Type("double", call.processor.lanes(8)))
            while sums.type.lanes > 1:
                low, high = sums.pieces(sums.type.lanes // 2)
                sums = low + high
            at[0].pointer.store(cast(sums.lane(0), number))

        if self.has_lanes:
            call.nest([0], call.operands, lanes)
        else:
            call.blocks(0, call.processor.lanes(number.itemsize), call.operands, numbers)


class _Record:
    def __init__(self, pointer: Reg, names: Sequence[str]) -> None:
        self.pointer, self.names = pointer, names
        self.end = pointer.at(8 * len(names))

    def place(self, name: str) -> Reg:
        return self.pointer.at(8 * self.names.index(name))

    def __call__(self, name: str, kind: Type = INT) -> Reg:
        return self.place(name).load(kind)


@dataclass(frozen=True)
class Driver:
    """`void launch(int64 *call)`. The workspace's first word becomes 1 after a bad index."""

    def module(self, name: str, processor: Processor) -> Emitter:
        code = Emitter()
        if processor.is_windows:
            code.line(f'@text = private constant [23 x i8] c"{_NOWHERE}\\00"')
            code.line(f"@place = private global {_PLACE} {{i32 0, i32 2, i32 0, i32 0, ptr @text}}")
        # Intel's runtime first passes two pointers to the thread's numbers.
        parameters = [POINTER] * (3 if processor.is_windows else 1)
        with code.function(f"{name}_team", *parameters) as (*_, shared):
            job = _Record(shared, _JOB)
            call = _Record(job("call", POINTER), CALL)
            thread, team = (
                code.call(Type("i32"), call(f, POINTER), []).convert("zext", INT)
                for f in ("thread", "team")
            )
            # OpenMP may grant fewer threads than asked. The shares, and so the bits, stay the same.
            turns = (job("workers") - thread + team - 1) // team
            region, workers = job("region", POINTER), job("workers")
            with code.when(job("adds").eq(0)):
                code.loop(turns, lambda i: _work(call, region, thread + team * i, workers))
            with code.when(job("adds").ne(0)):
                code.loop(turns, lambda i: _add_up(call, region, thread + team * i, workers))
        with code.function(name, POINTER) as (arguments,):
            call = _Record(arguments, CALL)
            shared = code.value(POINTER, f"alloca [{len(_JOB)} x i64]")
            regions = call("regions", POINTER)
            call("workspace", POINTER).store(code.integer(0))
            team = Reg(code, POINTER, f"@{name}_team")
            code.loop(
                regions.load(INT),
                lambda _, at: [_region(call, at, team, shared, processor)],
                [regions.at(8)],
            )
        return code


def _tiles_in_group(header: _Record) -> Reg:
    return (header("rows") + header("tile") - 1) // header("tile")


def _region(call: _Record, at: Reg, team: Reg, shared: Reg, processor: Processor) -> Reg:
    code, header = at.code, _Record(at, HEADER)
    tiles = header("groups") * _tiles_in_group(header)
    workers = (tiles // header("grain")).intrinsic("smin", call("threads")).intrinsic("smax", 1)
    is_parallel = (workers > 1) & call("parallel").ne(0)

    def fork(adds: int) -> None:
        for i, value in enumerate((call.pointer, at, workers, code.integer(adds))):
            shared.at(8 * i).store(value)
        if processor.is_windows:
            # It is variadic, but there pointers are passed alike either way.
            arguments = [Reg(code, POINTER, "@place"), code.constant(1, Type("i32")), team, shared]
        else:
            # A team of another size than PyTorch's would make OpenMP end and start threads.
            size = call("threads").convert("trunc", Type("i32"))
            arguments = [team, shared, size, code.constant(0, Type("i32"))]
        code.call(VOID, call("parallel", POINTER), arguments)

    with code.when(is_parallel):
        fork(0)
    with code.when(is_parallel ^ 1):
        code.loop(workers, lambda worker: _work(call, at, worker, workers))
    adds_together = is_parallel & (header("sum_bytes") * workers >= _WORTH_A_TEAM)
    with code.when(adds_together):
        fork(1)
    with code.when(adds_together ^ 1):
        _add_up(call, at, 0, 1)
    return at.at(header("length"))


def _add_up(call: _Record, at: Reg, worker: Int, adders: Int) -> None:
    header = _Record(at, HEADER)
    registers = call("scratch", POINTER).at(header("worker_bytes") * worker)
    registers.at(Register.ADDERS * 8).store(at.code.integer(adders))
    _run(at.at(header("last_at")), registers)


def _work(call: _Record, at: Reg, worker: Int, workers: Reg) -> None:
    code, header = at.code, _Record(at, HEADER)
    registers = call("scratch", POINTER).at(header("worker_bytes") * worker)

    def put(index: Int, value: Int) -> None:
        registers.at(index * 8).store(code.integer(value))

    put(Register.SCRATCH, registers)
    put(Register.WORKSPACE, call("workspace"))
    put(Register.WORKER, worker)
    put(Register.WORKERS, workers)
    put(Register.WORKER_BYTES, header("worker_bytes"))
    put(Register.BAD_INDEX, 0)
    code.loop(call("tensors"), lambda i: put(len(Register) + i, call.end.at(i * 8).load(INT)))
    _run(header.end, registers)
    in_group = _tiles_in_group(header)
    tiles = header("groups") * in_group
    first = tiles * worker // workers

    def tile(i: Int) -> None:
        number = first + i
        row = number % in_group * header("tile")
        put(Register.TILE, number)
        put(Register.GROUP, number // in_group)
        put(Register.FIRST_ROW, row)
        put(Register.ROWS, (header("rows") - row).intrinsic("smin", header("tile")))
        _run(at.at(header("tiles_at")), registers)

    code.loop(tiles * (worker + 1) // workers - first, tile)
    with code.when(registers.at(Register.BAD_INDEX * 8).load(INT).ne(0)):
        call("workspace", POINTER).store(code.integer(1))
