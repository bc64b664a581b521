"""A GPU's answers to the scheduler: a block of threads owns a tile, which lies in shared memory.

The constants here come from counting cycles and bytes. None has been tuned on a real GPU.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch

from gradgrad._backend.gpu.driver import Card
from gradgrad._backend.gpu.instructions import THREADS
from gradgrad._backend.lower.builder import Limits
from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import Pass, Single, Step, TimeLoop, lifetimes, touched
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows, work_of
from gradgrad._ir.primitives import Op, Read, Reduce
from gradgrad._ir.sizes import Estimate

# A product whose smallest matrix has more elements than this is left to cuBLAS.
_WIDE = 256 * 256
# Most cards allow no more. On those that do, two such blocks share a processor and hide each
# other's barriers.
_MOST_SHARED_BYTES = 99 << 10
_RESERVED_BYTES = 1 << 10  # of shared memory, by the driver, for each block
_MOST_RESIDENT = 2  # Blocks on one processor. Each of their threads can have 128 registers.

# Costs are in elementwise operations on one element, of which a processor does about 32 a cycle.
_BARRIER = 4000  # With the latency of the loads after it.
_BYTE = 1  # It moves between a processor and the second-level cache.
_UNCACHED_BYTE = 3  # It moves between that cache and memory.
_SPILL_ACCESSES = 3  # A spilled value is written once, and read about twice.
_WORTH_ALL_PROCESSORS = 1 << 20
_TILES = [1 << i for i in range(11)]
_SMALLEST_PACKED = 1024  # elements of a weight


class GpuTarget(NamedTuple):
    card: Card
    device: torch.device

    @property
    def limits(self) -> Limits:
        return Limits(self.device, _WIDE)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block may use."""
        return min(self.card.block_shared_bytes, _MOST_SHARED_BYTES)

    def side_by_side(self, shared_bytes: int) -> int:
        """How many blocks with this much shared memory are to share one processor."""
        each = self.card.processor_shared_bytes // (shared_bytes + _RESERVED_BYTES)
        return max(1, min(each, _MOST_RESIDENT))

    def resident_blocks(self, shared_bytes: int) -> int:
        return self.card.processors * self.side_by_side(shared_bytes)

    def cost_without_rows(self, op: Op, estimate: Estimate) -> float:
        """One block does it all, and the other processors wait."""
        points = estimate(*op.space)
        return points * max(1, min(self.card.processors, points / _BARRIER))

    def cost_in_tiles(self, cost: float, groups: int, rows: int, itemsize: int) -> float:
        if cost < _WORTH_ALL_PROCESSORS:
            return cost
        return cost * max(1, self.card.processors / (groups * rows)) ** 0.5

    def weight_order(
        self, op: Op, tiling: Tiling, weight: Read, estimate: Estimate
    ) -> list[int] | None:
        """With few rows in a tile, neighbouring threads make neighbouring features of the result.

        Their weights should then be neighbours too, so that one request serves a whole warp.
        """
        space = op.space
        matrix = [axis for axis in range(len(space)) if weight.moves(axis)]
        if tiling.groups or len(matrix) != 2 or not matrix[0] < len(op.shape) <= matrix[1]:
            return None
        has_few_rows = estimate(*(space[a] for a in tiling.rows)) <= 4 * self.card.processors
        is_large = estimate(*(space[axis] for axis in matrix)) >= _SMALLEST_PACKED
        is_in_order = weight.steps[matrix[0]] == (len(weight.base.shape) - 1, 1)
        return matrix[::-1] if has_few_rows and is_large and not is_in_order else None

    def choose_tile(self, stages: Sequence[Stage], schedule: Schedule) -> None:
        """A large tile spills, and may leave processors idle. A small one leaves threads idle, and
        pays for barriers, weights and sums more often.
        """
        estimate = schedule.estimate
        groups, rows = estimate(stages[0].groups), estimate(stages[0].rows)
        demands = [_demands(stage, schedule) for stage in stages]

        def cost(tile: int, each: _Demands) -> float:
            turns = -(-groups * -(-rows // tile) // self.card.processors)
            # Blocks that share a processor wait at the same time.
            waits = -(-turns // self.side_by_side(self.shared_bytes))
            work = sum(row * max(tile, THREADS / width) for width, row in each.work.items())
            spilled = max(0, tile * each.row_bytes - self.shared_bytes)
            uncached = max(0, spilled - self.card.cache_bytes // (2 * self.card.processors))
            traffic = _BYTE * each.tile_bytes
            traffic += _SPILL_ACCESSES * (_BYTE * spilled + _UNCACHED_BYTE * uncached)
            return waits * _BARRIER * each.barriers + turns * (work + traffic)

        tile = min(_TILES, key=lambda tile: sum(cost(tile, each) for each in demands))
        for stage in stages:
            stage.tile = tile


class _Demands(NamedTuple):
    """What one tile of a region takes."""

    barriers: int
    tile_bytes: int  # The weights and the sums that it moves, whatever its size.
    work: Mapping[int, float]  # For one row, by the number of results that threads can share.
    row_bytes: int  # The most that is alive at once for one row.


def _phases(steps: Sequence[Step], estimate: Estimate) -> Iterator[tuple[int, list[Op]]]:
    """Roughly the phases: how often each runs, and its ops that have their own instruction."""
    for kind, run in groupby(steps, type):
        if kind is Single:
            yield 1, [op for step in run if isinstance(step, Single) for op in step.ops]
            continue
        for step in run:
            if isinstance(step, TimeLoop):
                yield from ((estimate(step.length), ops) for _, ops in _phases(step.body, estimate))
            else:
                yield 1, []


def _demands(stage: Stage, schedule: Schedule) -> _Demands:
    estimate, tilings = schedule.estimate, schedule.tilings
    steps = with_early_sums(stage.steps, tilings)

    def features(op: Op) -> int:
        return estimate(*(n for axis, n in enumerate(op.shape) if axis not in tilings[op].axes))

    barriers = tile_bytes = 0
    for times, ops in _phases(steps, estimate):
        sums = {stage.into[op].base if op in stage.into else op for op in ops}
        sums = {op for op in sums if accumulates(op, tilings[op]) and isinstance(op, Reduce)}
        products = [op for op in ops if is_matrix_product(op, tilings[op])]
        reads = ((op, read) for op in products for read in op.reads)
        weights = {read.base for op, read in reads if not follows_rows(read, tilings[op])}
        moved = sum(estimate(*op.shape) * op.dtype.itemsize for op in (*weights, *sums, *sums))
        barriers += times
        tile_bytes += times * moved // estimate(stage.groups)
    work: dict[int, float] = defaultdict(float)
    for op in stage.ops:
        work[features(op)] += work_of(op, estimate) / estimate(stage.groups, stage.rows)
    changes, inside = [0] * (len(steps) + 1), set(stage.ops)
    for op, (first, last) in lifetimes(steps).items():
        if op in inside and not accumulates(op, tilings[op]):
            changes[first] += features(op) * op.dtype.itemsize
            changes[last + 1] -= features(op) * op.dtype.itemsize
    return _Demands(barriers, tile_bytes, work, max(accumulate(changes)))


def with_early_sums(steps: Sequence[Step], tilings: Mapping[Op, Tiling]) -> list[Step]:
    """The steps, with each sum of products over the rows as soon as its operands are ready.

    A weight's gradient then frees its operands early, and runs beside the product that takes the
    same gradient back through the layer.
    """
    ready: dict[Op, int] = {}
    places = []
    for position, step in enumerate(steps):
        if isinstance(step, Single) and accumulates(step.ops[0], tilings[step.ops[0]]):
            needed = (ready.get(each, -1) for op in step.ops for each in op.needs())
            places.append((max(needed), 1))
            continue
        places.append((position, 0))
        ready.update(dict.fromkeys(_written(step), position))
    return [steps[i] for i in sorted(range(len(steps)), key=places.__getitem__)]


def _written(step: Step) -> Sequence[Op]:
    if isinstance(step, Single):
        return step.ops
    if isinstance(step, Pass):
        return [output.place.base for output in step.outputs]
    return touched(step)
