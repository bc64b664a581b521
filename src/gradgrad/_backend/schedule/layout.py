"""The whole schedule of a graph: its regions with their steps and tile sizes, and its calls."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gradgrad._backend.lower.lowering import Lowered, lower
from gradgrad._backend.lower.sums import gather_sums
from gradgrad._backend.schedule.boundaries import (
    insert_loads,
    share_accumulators,
)
from gradgrad._backend.schedule.cycles import find_cycles
from gradgrad._backend.schedule.fusion import fuse
from gradgrad._backend.schedule.packing import pack_weights
from gradgrad._backend.schedule.printer import regions_text
from gradgrad._backend.schedule.recompute import recompute_cheap_ops
from gradgrad._backend.schedule.regions import Region, find_regions
from gradgrad._backend.schedule.steps import Step
from gradgrad._backend.schedule.tiling import (
    NeedsPythonLoop,
    Tiling,
    accumulates,
    choose_tilings,
    stays_in_tile,
)
from gradgrad._backend.target import Target
from gradgrad._ir.dump import dump
from gradgrad._ir.graph import Graph, Node, Size
from gradgrad._ir.primitives import Call, Op, Read, live_ops, users_of
from gradgrad._ir.printer import primitives_text
from gradgrad._ir.sizes import Estimate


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
    lanes: int = 1  # On the CPU: the rows in one vector.
    grain: int = 1  # On the CPU: the fewest tiles that are worth a thread.


@dataclass
class Schedule:
    lowered: Lowered
    stages: list[Stage | Call]
    tilings: dict[Op, Tiling]
    estimate: Estimate


def make_schedule(graph: Graph, estimate: Estimate, target: Target) -> Schedule:
    python_loops: set[Node] = set()
    while True:
        lowered = lower(graph, estimate, target.limits, python_loops)
        outputs = {view.base for view in lowered.outputs}
        roots = [*outputs, *lowered.effects]
        gather_sums(live_ops(roots), outputs)
        users = users_of(live_ops(roots))
        cycles = find_cycles(users)
        try:
            tilings = choose_tilings(users, cycles, estimate, target)
            break
        except NeedsPythonLoop as refusal:
            python_loops.add(refusal.loop)

    if pack_weights([*users], tilings, estimate, target):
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
            target.choose_tile(sharing, schedule)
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
