"""Emits the kernel of one launch, and compiles it to PTX."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch

from gradgrad._backend.codegen.code import INT, Int, Reg
from gradgrad._backend.gpu.instructions import (
    Access,
    AddByIndex,
    Chain,
    Job,
    Local,
    MatrixProducts,
    OverTime,
    Phase,
    Sweep,
)
from gradgrad._backend.gpu.machine.code import WORKSPACE, Element, KernelCode, TilePosition
from gradgrad._backend.gpu.machine.products import emit_products
from gradgrad._backend.gpu.machine.sweeps import emit_add_by_index, emit_sweep
from gradgrad._ir.graph import Size
from gradgrad._ir.sizes import canonical, product, quotient
from gradgrad._torch.sizes import ceil_div

KERNEL_NAME = "gradgrad_regions"
# The driver compiles PTX for the card that it finds, if that is no older than this.
OLDEST_CARD = 7, 0
_TRIPLE = "nvptx64-nvidia-cuda"


def emit_kernel(chains: Sequence[Chain]) -> tuple[KernelCode, Size]:
    """Each chain gets a stretch of the grid. Gives the code, and the number of blocks in all."""
    code = KernelCode()
    start: Size = 0
    for chain in chains:
        block = code.block - code.count(start)
        with code.when((block >= 0) & (block < code.count(chain[0].blocks))):
            for job in chain:
                _emit_job(code, job, 0 if job.blocks == 1 else block)
        start = canonical(start + chain[0].blocks)
    return code, start


def _emit_job(code: KernelCode, job: Job, block: Int) -> None:
    record = None
    if job.record_bytes != 0:
        record = code.tensor(WORKSPACE).at(code.size(job.records.offset))
        if isinstance(block, Reg):
            record = record.at(block.convert("zext", INT) * code.size(job.record_bytes))
    if job.sum_bytes != 0:
        _zero_sums(TilePosition(code, job, record))
    in_a_group = ceil_div(job.rows, job.tile)
    tiles, blocks = product([job.groups, in_a_group]), code.count(job.blocks)

    def one_tile(turn: Int) -> None:
        number = block + turn * blocks
        group, first = code.digits(number, [job.groups, in_a_group])
        first, rows = first * job.tile, job.tile
        if quotient(job.rows, job.tile) is None:
            rows = code.integer(code.count(job.rows) - first).intrinsic("smin", job.tile)  # type: ignore[assignment]
        counters = {"tile": number, "group": group}
        _emit_phases(TilePosition(code, job, record, counters, first, rows), job.phases)

    turns = 1 if tiles == job.blocks else (code.count(tiles) - block + blocks - 1) // blocks
    code.rolled_loop(turns, one_tile)


def _zero_sums(tile: TilePosition) -> None:
    code, words = tile.code, canonical(tile.job.sum_bytes // 8)
    sums = Access(Local(tile.job.sum_bytes, 0, 0), torch.int64, 0, (8,))
    zero = code.constant(0, INT)
    tile.each(words, lambda i: Element(tile, [words], [i]).address(sums).store(zero))
    code.barrier()


def _emit_phases(tile: TilePosition, phases: Sequence[Phase]) -> None:
    for phase in phases:
        tile.first_thread = 0
        for work in phase:
            match work:
                case Sweep():
                    emit_sweep(tile, work)
                case MatrixProducts():
                    emit_products(tile, work)
                case AddByIndex():
                    emit_add_by_index(tile, work)
                case OverTime():
                    _emit_time_loop(tile, work)
        if not isinstance(phase[0], OverTime):
            tile.code.barrier()


def _emit_time_loop(tile: TilePosition, loop: OverTime) -> None:
    length = tile.code.count(loop.length)

    def step(turn: Int) -> None:
        _emit_phases(tile.at_time(length - 1 - turn if loop.reverse else turn), loop.phases)

    tile.code.rolled_loop(length, step)


@cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    card = "sm_{}{}".format(*OLDEST_CARD)
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=card, opt=2)


def ptx_of(text: str) -> str:
    """Division and square roots round correctly, and subnormal numbers are kept."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = _TRIPLE, str(_machine().target_data)
    module.verify()
    return _machine().emit_assembly(module)
