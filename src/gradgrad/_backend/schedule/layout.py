"""The whole schedule of a graph: its regions with their steps and tile sizes, and its calls."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gradgrad._backend.lower.lowering import Lowered, lower
from gradgrad._backend.lower.sums import gather_sums
from gradgrad._backend.schedule.boundaries import (
    insert_loads,
    is_matrix_product,
    share_accumulators,
)
from gradgrad._backend.schedule.cycles import find_cycles
from gradgrad._backend.schedule.fusion import fuse
from gradgrad._backend.schedule.packing import pack_weights
from gradgrad._backend.schedule.printer import regions_text
from gradgrad._backend.schedule.recompute import recompute_cheap_ops
from gradgrad._backend.schedule.regions import Region, find_regions
from gradgrad._backend.schedule.steps import Step, lifetimes
from gradgrad._backend.schedule.tiling import (
    WORTH_A_THREAD,
    NeedsPythonLoop,
    Tiling,
    accumulates,
    choose_tilings,
    follows_rows,
    stays_in_tile,
    work_of,
)
from gradgrad._backend.target import CACHE_LINE, Target
from gradgrad._ir.dump import dump
from gradgrad._ir.graph import Graph, Node, Size
from gradgrad._ir.primitives import Call, Carry, Op, Read, live_ops, users_of
from gradgrad._ir.printer import primitives_text
from gradgrad._ir.sizes import Estimate

_FIRST_CACHE = 24 << 10  # what a tile without products may fill of the fastest cache
_TILE_OVERHEAD = 1.0  # in vectors of rows: weights loaded, sums added up, kernels called
_CACHE_MISSES = 3.0  # the slowdown of elementwise work on a tile that outgrows the cache
_PRODUCT_VECTORS = {32: 4, 16: 3}  # of rows that a product holds at once, by register count


@dataclass(eq=False)
class Stage:
    groups: Size
    rows: Size
    ops: list[Op]
    steps: list[Step]
    into: Mapping[Op, Read]  # sums that add to another's accumulator
    arrays: Collection[Op]  # results that are read as whole arrays
    spilled: Collection[Op]  # results whose tiles a later region reads
    tile: int = 1
    lanes: int = 1
    grain: int = 1  # the fewest tiles that are worth a thread


@dataclass
class Schedule:
    lowered: Lowered
    stages: list[Stage | Call]
    tilings: dict[Op, Tiling]
    estimate: Estimate


def make_schedule(graph: Graph, estimate: Estimate, target: Target, threads: int) -> Schedule:
    python_loops: set[Node] = set()
    while True:
        lowered = lower(graph, estimate, python_loops)
        outputs = {view.base for view in lowered.outputs}
        roots = [*outputs, *lowered.effects]
        gather_sums(live_ops(roots), outputs)
        users = users_of(live_ops(roots))
        cycles = find_cycles(users)
        try:
            tilings = choose_tilings(users, cycles, estimate, target, threads)
            break
        except NeedsPythonLoop as refusal:
            python_loops.add(refusal.loop)

    if pack_weights([*users], tilings, estimate):
        users = users_of(live_ops(roots))
    dump("primitives", primitives_text, [*users], [view.base for view in lowered.outputs])
    regions = find_regions(users, cycles.values(), tilings, estimate)
    native = [region for region in regions if isinstance(region, Region)]
    if recompute_cheap_ops(native, users, tilings):
        users = users_of(live_ops(roots))
        for each in native:
            each.units = [unit for unit in each.units if unit[0] in users]
        regions = [region for region in regions if isinstance(region, Call) or region.units]
    exports = {region: _exports(region, users, tilings, outputs) for region in native}
    into = {region: share_accumulators(region, users, tilings, outputs) for region in native}
    stages: list[Stage | Call] = []
    alike: dict[tuple[Size, Size], list[Stage]] = defaultdict(list)
    for region in regions:
        if isinstance(region, Call):
            stages.append(region)
            continue
        arrays, spilled = exports[region]
        arrays -= into[region].keys()
        insert_loads(region, tilings)
        stored = {op for op in arrays if tilings[op].rows and not accumulates(op, tilings[op])}
        steps = fuse(region, tilings, into[region], arrays | spilled, stored)
        stage = Stage(region.groups, region.rows, region.ops, steps, into[region], arrays, spilled)
        stages.append(stage)
        alike[region.groups, region.rows].append(stage)
    schedule = Schedule(lowered, stages, tilings, estimate)
    for (_, rows), sharing in alike.items():
        if rows != 1:
            _choose_tile(sharing, schedule, target, threads)
    dump("regions", regions_text, stages, [*users])
    return schedule


def _exports(
    region: Region,
    users: Mapping[Op, list[Op]],
    tilings: Mapping[Op, Tiling],
    outputs: Collection[Op],
) -> tuple[set[Op], set[Op]]:
    inside = set(region.ops)
    arrays, spilled = inside.intersection(outputs), set[Op]()
    for op in inside:
        for user in users[op]:
            stays = [stays_in_tile(user, read, tilings) for read in user.reads if read.base is op]
            if isinstance(user, Call) or not all(stays):
                arrays.add(op)
            if any(stays) and user not in inside:
                (spilled if tilings[op].rows else arrays).add(op)
    return arrays, spilled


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
    ops: Sequence[Op], products: Sequence[Op], least_bytes: int, schedule: Schedule, target: Target
) -> bool:
    """Whether a time loop's history outgrows the cache while its weights stay there.

    A wider tile then saves few loads of weights, and sends the history further from the core.
    """
    if least_bytes <= target.cache_bytes or not any(isinstance(op, Carry) for op in ops):
        return False
    return all(
        schedule.estimate(*read.base.shape) * op.dtype.itemsize <= target.cache_bytes // 4
        for op in products
        for read in op.reads
        if not follows_rows(read, schedule.tilings[op])
    )


def _choose_tile(stages: Sequence[Stage], schedule: Schedule, target: Target, threads: int) -> None:
    """Regions over the same rows share a tile size, so that they can hand tiles on."""
    estimate = schedule.estimate
    groups, rows = estimate(stages[0].groups), estimate(stages[0].rows)
    ops = [op for stage in stages for op in stage.ops]
    products = [op for op in ops if is_matrix_product(op, schedule.tilings[op])]
    lanes = target.lanes(
        min((op.dtype.itemsize for op in ops if op.dtype.is_floating_point), default=4)
    )
    work = sum(work_of(op, estimate) for op in ops)
    elementwise = 1 - sum(work_of(op, estimate) for op in products) / work
    footprint = max(_bytes_for_each_row(stage, schedule) for stage in stages)
    if products:
        widest = (
            target.lanes(max(op.dtype.itemsize for op in products))
            * _PRODUCT_VECTORS[target.registers]
        )
        if _stores_more_than_it_reuses(ops, products, footprint * lanes, schedule, target):
            widest = lanes * CACHE_LINE // target.vector_bytes
        tiles = list(range(lanes, widest + 1, lanes))
    else:
        tiles = [lanes << i for i in range(7) if i < 3 or footprint * (lanes << i) <= _FIRST_CACHE]

    def cost(tile: int) -> float:
        count = groups * -(-rows // tile)
        turns = -(-count // (threads if work > 2 * WORTH_A_THREAD else 1))
        missed = max(0.0, 1 - target.cache_bytes / max(footprint * tile, 1))
        return turns * (tile + _TILE_OVERHEAD * lanes) * (1 + elementwise * missed * _CACHE_MISSES)

    tile = min(tiles, key=cost)
    for stage in stages:
        each = sum(work_of(op, estimate) for op in stage.ops) / (groups * -(-rows // tile))
        stage.tile, stage.lanes, stage.grain = tile, lanes, int(WORTH_A_THREAD / each) + 1
