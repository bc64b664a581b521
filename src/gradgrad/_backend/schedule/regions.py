"""Orders the ops into regions, each one pass over its tiles, and calls to PyTorch between them."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradgrad._backend.schedule.cycles import Unit
from gradgrad._backend.schedule.tiling import Tiling, counts, is_native, stays_in_tile
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Call, Given, Map, Op
from gradgrad._ir.sizes import Estimate


@dataclass(eq=False)
class Region:
    groups: Size
    rows: Size
    units: list[Unit]

    @property
    def ops(self) -> list[Op]:
        return [op for unit in self.units for op in unit]


def find_regions(
    users: Mapping[Op, list[Op]],
    cycles: Iterable[Unit],
    tilings: Mapping[Op, Tiling],
    estimate: Estimate,
) -> list[Region | Call]:
    unit_of: dict[Op, Unit] = {op: (op,) for op in users if is_native(op) or isinstance(op, Call)}
    for cycle in cycles:
        unit_of.update(dict.fromkeys(cycle, cycle))
    stages = _staged(unit_of, tilings, estimate)
    _sink(stages, users, tilings)
    return [stage for stage in stages if isinstance(stage, Call) or stage.units]


def _staged(
    unit_of: Mapping[Op, Unit], tilings: Mapping[Op, Tiling], estimate: Estimate
) -> list[Region | Call]:
    # A unit goes by its first op. `soon` followers may join its region; `later` ones may not.
    kind: dict[Op, Any] = {}
    work: Counter[Any] = Counter()
    waiting: Counter[Op] = Counter()
    soon: dict[Op, list[Op]] = defaultdict(list)
    later: dict[Op, list[Op]] = defaultdict(list)
    for op, unit in unit_of.items():
        head = unit[0]
        kind[head] = None if isinstance(op, Call) else counts(op, tilings[op])
        work[kind[head]] += 0 if isinstance(op, Call) else estimate(*op.space)
        apart = [read.base for read in op.reads if not stays_in_tile(op, read, tilings)]
        for needed in op.needs():
            maker = needed.call if isinstance(needed, Given) else needed
            if maker is not None and maker in unit_of and unit_of[maker] is not unit:
                waiting[head] += 1
                followers = later if needed in apart or isinstance(op, Call) else soon
                followers[unit_of[maker][0]].append(head)

    ready: dict[Any, list[tuple[int, int, Op]]] = defaultdict(list)
    position = {head: i for i, head in enumerate(kind)}

    def release(heads: Iterable[Op]) -> None:
        for head in heads:
            waiting[head] -= 1
            if waiting[head] <= 0:
                heapq.heappush(ready[kind[head]], (head.rank, position[head], head))

    release([head for head in kind if not waiting[head]])
    stages: list[Region | Call] = []
    while open_kinds := [key for key, heads in ready.items() if heads]:
        # The costliest rows wait for everything else, so that their region is cut least often.
        key = min(open_kinds, key=work.__getitem__)
        heads: list[Op] = []
        while ready[key] and (key is not None or not heads):
            heads.append(heapq.heappop(ready[key])[-1])
            release(soon[heads[-1]])
        first = heads[0]
        stages.append(
            first
            if isinstance(first, Call)
            else Region(key[0], key[1], [unit_of[h] for h in heads])
        )
        release([follower for head in heads for follower in later[head]])
    return stages


def _sink(
    stages: Sequence[Region | Call], users: Mapping[Op, list[Op]], tilings: Mapping[Op, Tiling]
) -> None:
    """Move elementwise ops to the region that first reads them, where less is kept that way."""
    regions = {i: stage for i, stage in enumerate(stages) if isinstance(stage, Region)}
    place = {op: i for i, region in regions.items() for op in region.ops}

    def is_kept(op: Op) -> bool:
        return any(place.get(user) != place[op] for user in users[op])

    for i in reversed(regions):
        staying = []
        for unit in reversed(regions[i].units):
            op = unit[0]
            first = min((place.get(user, i) for user in users[op]), default=i)
            if isinstance(op, Map) and first > i and tilings[op].rows:
                uses = [(u, read) for u in users[op] for read in u.reads if read.base is op]
                operands = {read.base for read in op.reads if stays_in_tile(op, read, tilings)}
                newly_kept = [base for base in operands if not is_kept(base)]
                if len(newly_kept) <= 1 and all(stays_in_tile(*use, tilings) for use in uses):
                    place[op] = first
                    regions[first].units.insert(0, unit)
                    continue
            staying.append(unit)
        regions[i].units = staying[::-1]
