"""A schedule as one Python function: launches of native regions, with PyTorch's calls between."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from gradgrad._backend.cpu.assemble.addressing import Addressing, tile_layout
from gradgrad._backend.cpu.assemble.instructions import Table
from gradgrad._backend.cpu.assemble.region import write_region
from gradgrad._backend.cpu.assemble.storage import Buffer, Home, allocate, laid_out, whole_lines
from gradgrad._backend.cpu.assemble.tensors import Held, Tensors, UnexpectedInput, held_for
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.machine.control import CALL, Driver
from gradgrad._backend.cpu.machine.kernel import Specialised
from gradgrad._backend.program import Fresh, Program
from gradgrad._backend.replay import call_line
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import touched
from gradgrad._backend.source import Code, Source
from gradgrad._backend.target import CACHE_LINE, Target, openmp
from gradgrad._ir.graph import Graph, Size
from gradgrad._ir.primitives import Call, Gather, Given, Number, Op, Scatter
from gradgrad._ir.sizes import canonical
from gradgrad._torch.sizes import ceil_div


class Bound(NamedTuple):
    """A plan at one set of sizes."""

    table: "array[int]"
    address: int
    shared_bytes: int
    worker_bytes: int


def _check_indices(workspace: int) -> None:
    if ctypes.c_int64.from_address(workspace).value:
        raise UnexpectedInput


def _launcher(target: Target) -> Callable[[bytes], None]:
    code = jit.load([Driver()], target)
    # A function of this type runs without the interpreter's lock.
    launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(*code.values())
    vars(launch)["code"] = code  # Its machine code is freed with `code`.
    return launch


class Listing(NamedTuple):
    """A plan, less all that belongs to one process: the addresses of kernels and of OpenMP."""

    run: Source
    measure: Source  # It gives the sizes that the words lack, among others.
    words: list[int | Specialised]
    gaps: list[list[int]]  # For each of those sizes, the words that it belongs in.


def listing_of(
    graph: Graph, schedule: Schedule, target: Target, build: Callable[[Graph], Program]
) -> Listing:
    writer, measure = _PlanWriter(graph, schedule, target, build), Source(graph.sizes)
    words, gaps = writer.table.without_sizes()
    lists = list(schedule.lowered.nonnegative), writer.worker_bytes, list(gaps)
    measure.lines.append(f"return {measure.text((*lists, writer.shared_bytes))}")
    return Listing(writer.source, measure, words, list(gaps.values()))


class Plan:
    """`run(inputs, sizes, table, workspace, scratch, threads)` gives the graph's outputs."""

    def __init__(self, listing: Listing, target: Target) -> None:
        self.kernels = [*dict.fromkeys(w for w in listing.words if isinstance(w, Specialised))]
        self._code = jit.load(self.kernels, target)
        words = (self._code[w] if isinstance(w, Specialised) else w for w in listing.words)
        self._table, self._gaps = array("q", words), listing.gaps
        links: dict[str, Any] = dict(zip(("parallel", "thread", "team"), openmp(), strict=True))
        links |= {"launch": _launcher(target)} if listing.words else {}
        self.run = listing.run.function("inputs, sizes, table, workspace, scratch, threads", links)
        self._measure = listing.measure.function("sizes")

    def bind(self, sizes: tuple[int, ...]) -> Bound | None:
        """None if the sizes leave an array empty, or a slice out of bounds."""
        try:
            nonnegative, worker_bytes, values, shared_bytes = self._measure(sizes)
        except ZeroDivisionError:
            return None
        if any(size < 0 for size in nonnegative):
            return None
        table = self._table[:]
        for value, positions in zip(values, self._gaps, strict=True):
            for position in positions:
                table[position] = value
        return Bound(table, table.buffer_info()[0], shared_bytes, max(worker_bytes, default=0))


class _PlanWriter:
    def __init__(
        self, graph: Graph, schedule: Schedule, target: Target, build: Callable[[Graph], Program]
    ) -> None:
        self.schedule, self.target, self.build = schedule, target, build
        self.source, self.table = Source(graph.sizes), Table()
        self.worker_bytes: list[Size] = []
        lowered = schedule.lowered
        outputs = list(zip(lowered.outputs, graph.outputs, strict=True))
        calls = [stage for stage in schedule.stages if isinstance(stage, Call)]
        held: dict[Op, Held] = {}
        for view, value in outputs + [(v, value) for c in calls for value, v in c.operands.items()]:
            if not isinstance(view.base, Given | Number):
                held.setdefault(view.base, held_for(view, value))
        self.tensors = Tensors(self.source, held)
        self.tensors.names.update(
            {op: self.source.name_of(t) for op, t in lowered.constants.items()}
        )
        self.uses = [_uses(stage) for stage in schedule.stages]
        self.last_use = {op: i for i, ops in enumerate(self.uses) for op in ops}
        self.arrays: dict[Op, Home] = {}
        self.spills: dict[Op, Home] = {}
        self.shared_bytes = self._place()

        inputs = [view.base for view in lowered.inputs]
        self.source.lines.append(
            f"{self.source.text(list(map(self.tensors.name, inputs)))} = inputs"
        )
        for op in filter(self.arrays.__contains__, inputs):
            self.tensors.memory(op)
        returned = {view.base for view in lowered.outputs}
        for is_native, run in groupby(
            enumerate(schedule.stages), lambda pair: isinstance(pair[1], Stage)
        ):
            numbered: list[tuple[int, Any]] = list(run)
            for part in [numbered] if is_native else [[pair] for pair in numbered]:
                (self._launch if is_native else self._call)(*(stage for _, stage in part))
                for i, _ in part:
                    for op in self.uses[i]:
                        if self.last_use[op] == i and op not in returned:
                            self.tensors.release(op)
        results = [self.tensors.shown(view, value, in_order=True) for view, value in outputs]
        made = {self.tensors.name(op) for op in held}
        is_fresh = made.issuperset(results) and len(set(results)) == len(results)
        text = self.source.call(Fresh, [results], {}) if is_fresh else self.source.text(results)
        self.source.lines.append(f"return {text}")

    def _place(self) -> Size:
        """Find a home for all that outlives its region. Gives the size of the workspace."""
        buffers = []

        def shared(size: Size, op: Op, first: int) -> Buffer:
            buffers.append(Buffer(size, first, self.last_use[op]))
            return buffers[-1]

        for i, stage in enumerate(self.schedule.stages):
            if isinstance(stage, Call):
                continue
            for op in self.uses[i]:
                if op not in self.arrays and (isinstance(op, Given) or op in stage.arrays):
                    held = self.tensors.held.get(op)
                    layout = held.layout if held else range(len(op.shape))
                    size, strides = laid_out(op.shape, layout, op.dtype.itemsize)
                    buffer = None if held or isinstance(op, Given) else shared(size, op, i)
                    self.arrays[op] = Home(buffer, strides, is_shared=True)
                if op in stage.spilled:
                    size, strides = tile_layout(op, self.schedule, stage.tile)
                    size, tiles = whole_lines(size), stage.groups * ceil_div(stage.rows, stage.tile)
                    self.spills[op] = Home(
                        shared(canonical(size * tiles), op, i), strides, True, size
                    )
        return allocate(buffers, CACHE_LINE)  # the first line holds the report of a bad index

    def _call(self, call: Call) -> None:
        # A view of memory, such as one in another dtype, depends on its operand's strides.
        in_order = getattr(call.node.op, "is_view", False)
        operands = {v: self.tensors.shown(view, v, in_order) for v, view in call.operands.items()}
        targets = [self.tensors.name(op) if op else Code("_") for op in call.results]
        self.source.lines.append(
            call_line(self.source, call.node, operands.__getitem__, targets, self.build)
        )

    def _launch(self, *stages: Stage) -> None:
        source = self.source
        ops = dict.fromkeys(op for stage in stages for op in _uses(stage))
        tensors = [op for op in ops if op in self.arrays and self.arrays[op].buffer is None]
        numbers = {op: i for i, op in enumerate(tensors)}
        fields = {"regions": Code(f"table + {self.table.end}"), "tensors": len(tensors)}
        self.table.words.append(len(stages))
        for stage in stages:
            addressing = Addressing(stage, self.schedule, self.arrays, self.spills, numbers)
            self.worker_bytes.append(write_region(self.table, addressing, self.target))
        words = [fields.get(name, Code(name)) for name in CALL]
        words += [Code(f"{self.tensors.memory(op)}.data_ptr()") for op in tensors]
        record = source.call(struct.pack, [f"{len(words)}q", *words], {})
        source.lines.append(f"launch({record})")
        if any(isinstance(op, Gather | Scatter) for op in ops):
            source.lines.append(source.call(_check_indices, [Code("workspace")], {}))


def _uses(stage: Stage | Call) -> Sequence[Op]:
    if isinstance(stage, Call):
        return list(dict.fromkeys(view.base for view in stage.operands.values()))
    return list(dict.fromkeys(op for step in stage.steps for op in touched(step)))
