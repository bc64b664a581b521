"""Turns a read over a frame into an operand, for one region."""

from collections.abc import Mapping, Sequence

from gradgrad._backend.codegen.storage import Buffer, Home, tile_layout
from gradgrad._backend.cpu.assemble.instructions import Instruction, Operand
from gradgrad._backend.cpu.machine.control import Locate
from gradgrad._backend.cpu.machine.kernel import Register
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import Frame, State, TimeLoop, lifetimes
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Op, Read
from gradgrad._ir.sizes import row_major


class Addressing:
    def __init__(
        self,
        stage: Stage,
        schedule: Schedule,
        arrays: Mapping[Op, Home],
        spills: Mapping[Op, Home],
        tensors: Mapping[Op, int],
    ) -> None:
        self.stage, self.schedule = stage, schedule
        self.arrays, self.spills, self.tensors = arrays, spills, tensors
        self.registers = len(Register) + len(tensors)
        self.buffers: list[Buffer] = []
        self.each_tile: list[Instruction] = []
        self.each_time: list[Instruction] = []
        self._located: dict[object, int] = {}
        self._tiles: dict[Op, Home] = {}
        self._lifetimes = lifetimes(stage.steps)

    def scratch(self, size: Size) -> Buffer:
        """A buffer that lasts as long as the region."""
        self.buffers.append(Buffer(size, 0, len(self.stage.steps)))
        return self.buffers[-1]

    def start_time_loop(self) -> None:
        self.each_time = []
        self._located = {key: r for key, r in self._located.items() if key[1] != Register.TIME}  # type: ignore[index]

    def tile_home(self, op: Op) -> Home:
        if op in self.spills:
            return self.spills[op]
        if op not in self._tiles:
            first, last = self._lifetimes[op]
            in_one_loop = first == last and isinstance(self.stage.steps[first], TimeLoop)
            is_momentary = in_one_loop or isinstance(op, State)
            size, strides = tile_layout(op, self.schedule, self.stage.tile, is_momentary)
            self.buffers.append(Buffer(size, first, last))
            self._tiles[op] = Home(self.buffers[-1], strides)
        return self._tiles[op]

    def is_tiled(self, read: Read, frame: Frame) -> bool:
        return any(map(read.moves, range(frame.groups, frame.groups + frame.rows)))

    def value(self, read: Read, frame: Frame) -> Operand:
        """A tile if the read follows the rows, otherwise the whole array."""
        if self.is_tiled(read, frame) or read.base not in self.arrays:
            return self.operand(self.tile_home(read.base), read, frame)
        return self.array(read, frame)

    def array(self, read: Read, frame: Frame) -> Operand:
        return self.operand(self.arrays[read.base], read, frame)

    def operand(self, home: Home, read: Read, frame: Frame) -> Operand:
        """Its address follows the tile, the group and the time; its strides are the features'."""
        strides = home.strides_of(read)
        register = self.start(home, read.base).register
        register = self._moved(register, Register.TILE, home.tile_bytes)
        groups = frame.extents[: frame.groups]
        for stride, place, extent in zip(strides, row_major(groups), groups, strict=False):
            register = self._moved(register, Register.GROUP, stride, (place, extent))
        if frame.timed:
            register = self._moved(register, Register.TIME, strides[frame.first_feature - 1])
        offset = sum(
            start * stride for start, stride in zip(read.starts, home.strides, strict=True)
        )
        return Operand(register, home.buffer, offset, tuple(strides[frame.first_feature :]))

    def start(self, home: Home, op: Op) -> Operand:
        if home.buffer is None:
            return Operand(len(Register) + self.tensors[op], None, 0)
        return Operand(Register.WORKSPACE if home.is_shared else Register.SCRATCH, home.buffer, 0)

    def _moved(
        self, register: int, counter: Register, stride: Size, digit: Sequence[Size] = ()
    ) -> int:
        if stride == 0:
            return register
        key = (register, counter, stride, *digit)
        if key not in self._located:
            self._located[key] = self.registers
            locate = Instruction(
                Locate(counter), [self.registers, stride, *digit], [Operand(register, None, 0)]
            )
            (self.each_time if counter == Register.TIME else self.each_tile).append(locate)
            self.registers += 1
        return self._located[key]
