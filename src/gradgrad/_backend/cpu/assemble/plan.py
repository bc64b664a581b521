"""A schedule as one Python function: launches of native regions, with PyTorch's calls between."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradgrad._backend.codegen.storage import CACHE_LINE, allocate
from gradgrad._backend.codegen.tensors import UnexpectedInput
from gradgrad._backend.codegen.writer import PlanWriter
from gradgrad._backend.cpu.assemble.addressing import Addressing
from gradgrad._backend.cpu.assemble.instructions import Table
from gradgrad._backend.cpu.assemble.region import write_region
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.machine.control import CALL, Driver
from gradgrad._backend.cpu.machine.kernel import Specialised
from gradgrad._backend.cpu.processor import Processor, openmp
from gradgrad._backend.program import Program
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.source import Code, Source
from gradgrad._ir.graph import Graph, Size
from gradgrad._ir.primitives import Gather, Scatter


class Bound(NamedTuple):
    """A plan at one set of sizes."""

    table: "array[int]"
    address: int
    shared_bytes: int
    worker_bytes: int


def _check_indices(workspace: int) -> None:
    if ctypes.c_int64.from_address(workspace).value:
        raise UnexpectedInput


def _launcher(processor: Processor) -> Callable[[bytes], None]:
    code = jit.load([Driver()], processor)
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
    graph: Graph, schedule: Schedule, processor: Processor, build: Callable[[Graph], Program]
) -> Listing:
    writer, measure = _CpuWriter(graph, schedule, processor, build), Source(graph.sizes)
    words, gaps = writer.table.without_sizes()
    lists = list(schedule.lowered.nonnegative), writer.worker_bytes, list(gaps)
    measure.lines.append(f"return {measure.text((*lists, writer.shared_bytes))}")
    return Listing(writer.source, measure, words, list(gaps.values()))


class Plan:
    """`run(inputs, sizes, table, workspace, scratch, threads, are_dense)` gives the outputs."""

    def __init__(self, listing: Listing, processor: Processor) -> None:
        self.kernels = [*dict.fromkeys(w for w in listing.words if isinstance(w, Specialised))]
        self._code = jit.load(self.kernels, processor)
        words = (self._code[w] if isinstance(w, Specialised) else w for w in listing.words)
        self._table, self._gaps = array("q", words), listing.gaps
        links: dict[str, Any] = dict(zip(("parallel", "thread", "team"), openmp(), strict=True))
        links |= {"launch": _launcher(processor)} if listing.words else {}
        parameters = "inputs, sizes, table, workspace, scratch, threads, are_dense"
        self.run = listing.run.function(parameters, links)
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


class _CpuWriter(PlanWriter):
    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        processor: Processor,
        build: Callable[[Graph], Program],
    ) -> None:
        super().__init__(graph, schedule, torch.device("cpu"), build)
        self.processor, self.table = processor, Table()
        self.worker_bytes: list[Size] = []
        buffers = self.place(range(len(schedule.stages)))
        self.shared_bytes = allocate(buffers, CACHE_LINE)  # The first line reports a bad index.
        self.tensors.vouched = {view.base for view in schedule.lowered.inputs}
        self.write()

    def launch(self, stages: Sequence[Stage]) -> None:
        source = self.source
        ops = dict.fromkeys(op for stage in stages for op in self.uses[stage])
        tensors = [op for op in ops if op in self.arrays and self.arrays[op].buffer is None]
        numbers = {op: i for i, op in enumerate(tensors)}
        fields = {"regions": Code(f"table + {self.table.end}"), "tensors": len(tensors)}
        self.table.words.append(len(stages))
        for stage in stages:
            addressing = Addressing(stage, self.schedule, self.arrays, self.spills, numbers)
            self.worker_bytes.append(write_region(self.table, addressing, self.processor))
        words = [fields.get(name, Code(name)) for name in CALL]
        words += [Code(f"{self.tensors.memory(op)}.data_ptr()") for op in tensors]
        record = source.call(struct.pack, [f"{len(words)}q", *words], {})
        source.lines.append(f"launch({record})")
        if any(isinstance(op, Gather | Scatter) for op in ops):
            source.lines.append(source.call(_check_indices, [Code("workspace")], {}))
