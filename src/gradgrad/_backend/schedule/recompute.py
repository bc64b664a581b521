"""Does cheap elementwise work again in a later region, where its tile would go through memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradgrad._backend.schedule.fusion import CHEAP
from gradgrad._backend.schedule.regions import Region
from gradgrad._backend.schedule.tiling import Tiling, follows_rows, stays_in_tile
from gradgrad._ir.primitives import Map, Op, Read

_MOST_OPS = 8
_WRITE = 2  # in reads: a line is fetched before it is written, and later written back


def recompute_cheap_ops(
    regions: Sequence[Region], users: Mapping[Op, list[Op]], tilings: dict[Op, Tiling]
) -> bool:
    """Rewrite in place, and give whether anything changed. It may leave ops that nothing needs."""
    place = {op: region for region in regions for op in region.ops}
    readers = {op: _later_readers(op, users, place, tilings) for op in place}
    # For each op that could be done again: how many ops that takes, and the tiles that they read.
    recipes: dict[Op, tuple[int, set[Op]]] = {}
    chosen: set[Op] = set()
    for op, *in_loop in (unit for region in regions for unit in region.units):
        if in_loop or not (isinstance(op, Map) and op.function in CHEAP and tilings[op].rows):
            continue
        reads = [read for read in op.reads if follows_rows(read, tilings[op])]
        if not all(stays_in_tile(op, read, tilings) for read in reads):
            continue
        bases = [read.base for read in reads]
        parts = [(0, {b}) if readers[b] and b not in chosen else recipes.get(b) for b in bases]
        if None in parts or (count := 1 + sum(part[0] for part in parts if part)) > _MOST_OPS:
            continue
        recipes[op] = count, set().union(*(part[1] for part in parts if part))
        more = [(tile, readers[op] - readers[tile]) for tile in recipes[op][1]]
        if readers[op] and sum(len(new) for _, new in more) < _WRITE + len(readers[op]):
            chosen.add(op)
            for tile, new in more:
                readers[tile] |= new
    again = {op for op in recipes if op in chosen or not readers[op]}
    # From the last on, so that each copy is made of an op that has not been redirected yet.
    for region in reversed(regions):
        _copy_into(region, chosen, again, tilings)
    return bool(chosen)


def _later_readers(
    op: Op, users: Mapping[Op, list[Op]], place: Mapping[Op, Region], tilings: Mapping[Op, Tiling]
) -> set[Region]:
    """The other regions that read the tiles of `op`."""
    return {
        place[user]
        for user in users[op]
        if place.get(user, place[op]) is not place[op]
        and any(read.base is op and stays_in_tile(user, read, tilings) for read in user.reads)
    }


def _copy_into(region: Region, chosen: set[Op], again: set[Op], tilings: dict[Op, Tiling]) -> None:
    inside, copies = set(region.ops), dict[Op, Op]()

    def redirected(op: Op, read: Read, among: set[Op]) -> Read:
        base = read.base
        if base in inside or base not in among or not stays_in_tile(op, read, tilings):
            return read
        if base not in copies:
            reads = tuple(redirected(base, each, again) for each in base.reads)
            copies[base] = replace(base, reads=reads)
            tilings[copies[base]] = tilings[base]
        return read._replace(base=copies[base])

    for op in region.ops:
        op.reads = tuple(redirected(op, read, chosen) for read in op.reads)
    region.units[:0] = [(copy,) for copy in copies.values()]
