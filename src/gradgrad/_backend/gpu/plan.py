"""A schedule as one Python function, which launches kernels with PyTorch's calls between them."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._backend.codegen.storage import allocate
from gradgrad._backend.codegen.writer import PlanWriter
from gradgrad._backend.gpu.assemble.launches import Task, arrange
from gradgrad._backend.gpu.assemble.region import RegionAssembler
from gradgrad._backend.gpu.driver import load_kernel
from gradgrad._backend.gpu.instructions import WIDEST_LOAD, Chain, Job, Uncovered
from gradgrad._backend.gpu.machine import kernel
from gradgrad._backend.gpu.machine.code import BAD_INDEX, LARGEST_COUNT
from gradgrad._backend.gpu.target import GpuTarget
from gradgrad._backend.program import BadIndex
from gradgrad._backend.replay import Replay
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.source import Code, Source
from gradgrad._ir.graph import Graph, Size
from gradgrad._ir.primitives import Given
from gradgrad._ir.sizes import canonical, product
from gradgrad._torch.sizes import at_most, ceil_div

_MOST_PARAMETERS = 4096 // 8  # The driver takes 4 kB of them.
# Each block has sums and spilled values of its own. A region takes fewer blocks to stay in these.
_MOST_SUM_BYTES, _MOST_RECORD_BYTES = 128 << 20, 1 << 30
_FEWEST_BLOCKS = 32


class KernelText(NamedTuple):
    ptx: str
    shared_bytes: int
    layout: str  # Of its parameters, for `struct`: tensors, then the CPU's scalars, then sizes.


class GpuListing(NamedTuple):
    """A plan before its kernels are loaded."""

    run: Source
    measure: Source  # From the graph's sizes to the fields of `Measured`, and what they must obey.
    kernels: list[KernelText]


class Measured(NamedTuple):
    """A plan at one set of sizes."""

    workspace_bytes: int
    blocks: list[int]  # for each kernel
    sizes: list[list[int]]  # for each kernel


class GpuPlan:
    def __init__(self, listing: GpuListing, device: torch.device) -> None:
        self._device, self.kernels = device, listing.kernels
        self._loaded = [
            load_kernel(text.ptx, kernel.KERNEL_NAME, text.shared_bytes, device.index)
            for text in listing.kernels
        ]
        self._run = listing.run.function("inputs, sizes, launch, workspace")
        self._measure = listing.measure.function("sizes")

    def measure(self, sizes: tuple[int, ...]) -> Measured | None:
        """None if the sizes leave an array empty, a slice out of bounds, or a loop too long."""
        try:
            nonnegative, *fields = self._measure(sizes)
        except ZeroDivisionError:
            return None
        return None if any(size < 0 for size in nonnegative) else Measured(*fields)

    def run(
        self, inputs: Sequence[Tensor], sizes: tuple[int, ...], measured: Measured
    ) -> Sequence[Tensor]:
        stream = torch.cuda.current_stream(self._device).cuda_stream

        def launch(i: int, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
            words = *map(Tensor.data_ptr, tensors), *scalars, *measured.sizes[i]
            arguments = struct.pack(self.kernels[i].layout, *words)
            self._loaded[i].launch(measured.blocks[i], stream, arguments)

        # PyTorch's allocator gives this memory to later work only in the order of the stream, and
        # inside a capture it takes it from the graph's own pool.
        workspace = torch.empty(measured.workspace_bytes, dtype=torch.uint8, device=self._device)
        return self._run(inputs, sizes, launch, workspace)


def _aligned(tensor: Tensor) -> Tensor:
    """A view, such as a parameter inside a flat buffer, may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % WIDEST_LOAD else tensor


def _check_indices(bad_index: Tensor) -> None:
    """A kernel that meets a bad index uses entry 0, and reports the length of its table."""
    if torch.cuda.is_current_stream_capturing():
        # A graph cannot raise. It asserts on the device, as PyTorch's own kernels do.
        torch.ops.aten._assert_async.msg(bad_index == 0, "an index is out of bounds")
    elif entries := bad_index.item():
        raise BadIndex(f"an index is out of bounds for a dimension of size {entries}")


def gpu_listing(graph: Graph, schedule: Schedule, target: GpuTarget) -> GpuListing:
    writer, measure = _GpuWriter(graph, schedule, target), Source(graph.sizes)
    nonnegative = [*schedule.lowered.nonnegative, *(LARGEST_COUNT - n for n in writer.counts)]
    fields = nonnegative, writer.workspace_bytes, writer.blocks, writer.sizes
    measure.lines.append(f"return {measure.text(fields)}")
    return GpuListing(writer.source, measure, writer.kernels)


class _GpuWriter(PlanWriter):
    def __init__(self, graph: Graph, schedule: Schedule, target: GpuTarget) -> None:
        super().__init__(graph, schedule, target.device, Replay)
        self._target = target
        self.kernels: list[KernelText] = []
        self.blocks: list[Size] = []
        self.sizes: list[list[Size]] = []
        self.counts: set[Size] = set()
        self._has_flag = False
        self._tasks, times = arrange(schedule, target.resident_blocks(target.shared_bytes))
        buffers = self.place(times)
        self._jobs = self._assembled()
        buffers += [job.records for job in self._jobs.values() if job.record_bytes != 0]
        self.workspace_bytes = allocate(buffers, 0)
        self.write()

    def _assembled(self) -> dict[Task, Job]:
        jobs: dict[Task, Job] = {}
        regions: dict[Stage, RegionAssembler] = {}
        for task in self._tasks:
            stage = task.stage
            if task.finishes is None:
                homes = self.arrays, self.spills
                regions[stage] = RegionAssembler(stage, self.schedule, *homes, self._target)
                job = regions[stage].job
            else:
                job = regions[stage].finishing_job(task.finishes)
                records = regions[stage].job.records
                records.last = max(records.last, task.time)
                if (buffer := self.arrays[task.finishes].buffer) is not None:
                    buffer.last = max(buffer.last, task.time)
            job.blocks = 1 if len(task.chain) > 1 else self._blocks_for(job)
            job.records.size = product([job.blocks, job.record_bytes])
            job.records.first = job.records.last = task.time
            jobs[task] = job
        return jobs

    def _blocks_for(self, job: Job) -> Size:
        estimate, tiles = (
            self.schedule.estimate,
            product([job.groups, ceil_div(job.rows, job.tile)]),
        )
        most = _MOST_SUM_BYTES // max(1, estimate(job.sum_bytes))
        if most < min(_FEWEST_BLOCKS, estimate(tiles)):
            megabytes = estimate(job.sum_bytes) >> 20
            raise Uncovered(f"each block would need {megabytes} MB of sums for itself")
        # What spills is no reason to refuse: a long loop's history takes as much on any back end.
        fitting = _MOST_RECORD_BYTES // max(1, estimate(job.record_bytes))
        most = min(most, max(fitting, _FEWEST_BLOCKS))
        return canonical(at_most(tiles, min(most, self._target.resident_blocks(job.shared_bytes))))

    def launch(self, stages: Sequence[Stage]) -> None:
        by_time: dict[int, list[Chain]] = defaultdict(list)
        for task in self._tasks:
            if task.stage in stages and task is task.chain[0]:
                by_time[task.time].append([self._jobs[each] for each in task.chain])
        may_meet_a_bad_index = [self._launch_chains(by_time[time]) for time in sorted(by_time)]
        if any(may_meet_a_bad_index):
            self.source.lines.append(self.source.call(_check_indices, [Code(BAD_INDEX)], {}))

    def _launch_chains(self, chains: Sequence[Chain]) -> bool:
        """Gives whether the kernel looks anything up by an index."""
        source, (code, blocks) = self.source, kernel.emit_kernel(chains)
        layout = "Q" * len(code.tensors)
        layout += "".join("d" if op.dtype.is_floating_point else "q" for op in code.scalars)
        layout += "q" * len(code.sizes)
        if len(layout) > _MOST_PARAMETERS:
            raise Uncovered(f"one kernel would take {len(layout)} tensors and sizes")
        if BAD_INDEX in code.tensors and not self._has_flag:
            options = {"dtype": torch.int64, "device": self._target.device}
            source.lines.append(f"{BAD_INDEX} = {source.call(torch.zeros, [()], options)}")
            self._has_flag = True
        tensors = []
        for op in code.tensors:
            name = Code(op) if isinstance(op, str) else self.tensors.memory(op)
            is_checked = isinstance(op, Given) and op in code.aligned
            tensors.append(source.call(_aligned, [name], {}) if is_checked else name)
        scalars = [Code(f"{self.tensors.memory(op)}.item()") for op in code.scalars]
        source.lines.append(f"launch{source.text((len(self.kernels), tensors, scalars))}")
        shared_bytes = max(job.shared_bytes for chain in chains for job in chain)
        turns = -(-self.schedule.estimate(blocks) // self._target.card.processors)
        side_by_side = min(turns, self._target.side_by_side(shared_bytes))
        ptx = kernel.ptx_of(code.module(kernel.KERNEL_NAME, side_by_side))
        self.kernels.append(KernelText(ptx, shared_bytes, f"<{layout}"))
        self.blocks.append(blocks)
        self.sizes.append([*code.sizes])
        self.counts |= code.counts
        return BAD_INDEX in code.tensors
