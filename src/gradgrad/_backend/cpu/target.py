"""The CPU's answers to the scheduler: a vector lane is a row, and a tile fits in the cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from gradgrad._backend.codegen.storage import CACHE_LINE
from gradgrad._backend.cpu.processor import Processor
from gradgrad._backend.lower.builder import Limits
from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import lifetimes
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows, work_of
from gradgrad._ir.primitives import Carry, Op, Read
from gradgrad._ir.sizes import Estimate, row_major

# A product whose smallest matrix has more elements than this is left to the BLAS library, which
# packs and blocks for the caches. Next to it, the elementwise work that tiles save is negligible.
_WIDE = 640 * 640
_WORTH_A_THREAD = 150_000
_FIRST_CACHE = 24 << 10  # what a tile without products may fill of the fastest cache
_TILE_OVERHEAD = 1.0  # in vectors of rows: weights loaded, sums added up, kernels called
_CACHE_MISSES = 3.0  # the slowdown of elementwise work on a tile that outgrows the cache
_PRODUCT_VECTORS = {32: 4, 16: 3}  # of rows that a product holds at once, by register count

_FAR = 1024  # bytes between the rows of a matrix
_SMALLEST = 32 << 10  # bytes of a matrix that the fastest cache would not hold anyway
_FEWEST_ROWS = 256  # that repay a copy


class CpuTarget(NamedTuple):
    processor: Processor
    threads: int

    @property
    def limits(self) -> Limits:
        return Limits(torch.device("cpu"), _WIDE)

    def cost_without_rows(self, op: Op, estimate: Estimate) -> float:
        return self.processor.lanes(max(op.dtype.itemsize, 4)) * estimate(*op.space)

    def cost_in_tiles(self, cost: float, groups: int, rows: int, itemsize: int) -> float:
        lanes = self.processor.lanes(max(itemsize, 4))
        vectors = -(-rows // lanes)
        cost *= vectors * lanes / rows
        if cost > 2 * _WORTH_A_THREAD:
            cost *= self.threads / min(groups * vectors, self.threads)
        return cost

    def weight_order(
        self, op: Op, tiling: Tiling, weight: Read, estimate: Estimate
    ) -> list[int] | None:
        return _better_order(op, tiling, weight, estimate)

    def choose_tile(self, stages: Sequence[Stage], schedule: Schedule) -> None:
        _choose_tile(stages, schedule, self.processor, self.threads)


def _better_order(op: Op, tiling: Tiling, weight: Read, size: Estimate) -> list[int] | None:
    """The axes of `op` in the order in which to copy `weight`, if that pays.

    Rows of a matrix that lie a large power of two apart compete for a few sets of the cache. That
    happens to the columns of a wide layer, and to one head's keys among those of all heads.
    """
    space, itemsize = op.space, op.dtype.itemsize
    moving = [axis for axis in range(len(space)) if weight.moves(axis)]
    groups, matrix = ([a for a in moving if (a in tiling.groups) == inside] for inside in (1, 0))
    if len(matrix) != 2 or not matrix[0] < len(op.shape) <= matrix[1]:
        return None
    rows = size(*(space[axis] for axis in range(len(space)) if axis not in moving))
    if rows < _FEWEST_ROWS or size(*(space[axis] for axis in matrix)) * itemsize < _SMALLEST:
        return None
    strides = row_major(weight.base.shape, itemsize)
    apart = {a: abs(size(strides[weight.steps[a].along or 0], weight.steps[a].by)) for a in matrix}
    outer, inner = sorted(matrix, key=apart.__getitem__, reverse=True)
    dense = size(space[inner]) * itemsize
    if apart[outer] < _FAR or (inner == matrix[1] and apart[outer] <= max(dense, _FAR)):
        return None
    return [*groups, outer, inner] if dense < _FAR else [*groups, *matrix]


def _bytes_for_each_row(stage: Stage, schedule: Schedule) -> int:
    """The most that is alive at once."""
    changes = [0] * (len(stage.steps) + 1)
    inside = set(stage.ops)
    for op, (first, last) in lifetimes(stage.steps).items():
        if op in inside and not accumulates(op, tiling := schedule.tilings[op]):
            features = (extent for axis, extent in enumerate(op.shape) if axis not in tiling.axes)
            size = schedule.estimate(*features) * op.dtype.itemsize
            changes[first] += size
            changes[last + 1] -= size
    return max(accumulate(changes))


def _stores_more_than_it_reuses(
    ops: Sequence[Op],
    products: Sequence[Op],
    least_bytes: int,
    schedule: Schedule,
    processor: Processor,
) -> bool:
    """Whether a time loop's history outgrows the cache while its weights stay there.

    A wider tile then saves few loads of weights, and sends the history further from the core.
    """
    if least_bytes <= processor.cache_bytes or not any(isinstance(op, Carry) for op in ops):
        return False
    return all(
        schedule.estimate(*read.base.shape) * op.dtype.itemsize <= processor.cache_bytes // 4
        for op in products
        for read in op.reads
        if not follows_rows(read, schedule.tilings[op])
    )


def _choose_tile(
    stages: Sequence[Stage], schedule: Schedule, processor: Processor, threads: int
) -> None:
    estimate = schedule.estimate
    groups, rows = estimate(stages[0].groups), estimate(stages[0].rows)
    ops = [op for stage in stages for op in stage.ops]
    products = [op for op in ops if is_matrix_product(op, schedule.tilings[op])]
    lanes = processor.lanes(
        min((op.dtype.itemsize for op in ops if op.dtype.is_floating_point), default=4)
    )
    work = sum(work_of(op, estimate) for op in ops)
    elementwise = 1 - sum(work_of(op, estimate) for op in products) / work
    footprint = max(_bytes_for_each_row(stage, schedule) for stage in stages)
    if products:
        widest = (
            processor.lanes(max(op.dtype.itemsize for op in products))
            * _PRODUCT_VECTORS[processor.registers]
        )
        if _stores_more_than_it_reuses(ops, products, footprint * lanes, schedule, processor):
            widest = lanes * CACHE_LINE // processor.vector_bytes
        tiles = list(range(lanes, widest + 1, lanes))
    else:
        tiles = [lanes << i for i in range(7) if i < 3 or footprint * (lanes << i) <= _FIRST_CACHE]

    def cost(tile: int) -> float:
        count = groups * -(-rows // tile)
        turns = -(-count // (threads if work > 2 * _WORTH_A_THREAD else 1))
        missed = max(0.0, 1 - processor.cache_bytes / max(footprint * tile, 1))
        return turns * (tile + _TILE_OVERHEAD * lanes) * (1 + elementwise * missed * _CACHE_MISSES)

    tile = min(tiles, key=cost)
    for stage in stages:
        each = sum(work_of(op, estimate) for op in stage.ops) / (groups * -(-rows // tile))
        stage.tile, stage.lanes, stage.grain = tile, lanes, int(_WORTH_A_THREAD / each) + 1
