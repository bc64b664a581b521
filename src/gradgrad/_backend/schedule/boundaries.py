"""What enters and leaves a region: loads into its tiles, and sums that share an accumulator."""

from collections.abc import Collection, Mapping

from gradgrad._backend.schedule.regions import Region
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows, stays_in_tile
from gradgrad._ir.primitives import Load, Map, Op, Read, Reduce, Scatter, whole


def insert_loads(region: Region, tilings: dict[Op, Tiling]) -> None:
    """After this, a read that follows the rows is of a tile, and any other is of memory."""
    loads: dict[object, Load] = {}
    for op in region.ops:
        tiling, reads = tilings[op], list(op.reads)
        for i, read in enumerate(reads):
            # A scatter takes its values from a tile, broadcast or not.
            wanted = follows_rows(read, tiling) or (isinstance(op, Scatter) and bool(tiling.rows))
            if not wanted or stays_in_tile(op, read, tilings):
                continue
            extents = op.space + getattr(op, "parts", [()] * len(reads))[i]
            features = [a for a in range(len(extents)) if a not in tiling.axes and read.moves(a)]
            features.sort(key=lambda axis: read.steps[axis].along or 0)
            axes = [*tiling.axes, *features]
            shape, source = tuple(extents[axis] for axis in axes), read.over(axes)
            key = (shape, source, len(tiling.groups), len(tiling.rows))
            if key not in loads:
                loads[key] = Load(shape=shape, dtype=read.base.dtype, reads=(source,))
                order = tuple(range(len(tiling.axes)))
                tilings[loads[key]] = Tiling(
                    order[: len(tiling.groups)], order[len(tiling.groups) :]
                )
            reads[i] = whole(
                loads[key], [axes.index(a) if a in axes else None for a in range(len(extents))]
            )
        op.reads = tuple(reads)
    region.units[:0] = [(load,) for load in loads.values()]


def is_matrix_product(op: Op, tiling: Tiling) -> bool:
    """Whether each element that it loads serves several results. Other sums run in fused loops."""
    if not (isinstance(op, Reduce) and op.is_product and tiling.rows):
        return False
    features = [axis for axis in range(len(op.shape)) if axis not in tiling.axes]
    tiled = [read for read in op.reads if follows_rows(read, tiling)]
    if len(tiled) != (2 if accumulates(op, tiling) else 1):
        return False
    return not any(all(map(read.moves, features)) for read in tiled)


def share_accumulators(
    region: Region,
    users: Mapping[Op, list[Op]],
    tilings: Mapping[Op, Tiling],
    exported: Collection[Op],
) -> dict[Op, Read]:
    """Terms of one total add to the same accumulator. Gives where each such term adds."""
    leaders: dict[object, Read] = {}
    into: dict[Op, Read] = {}
    for op in region.ops:
        if not (isinstance(op, Reduce) and accumulates(op, tilings[op])) or op in exported:
            continue
        total = users[op][0]
        if len(users[op]) > 1 or not (isinstance(total, Map) and total.function == "add"):
            continue
        term = next(read for read in total.reads if read.base is op)
        if term.is_permutation(total.shape):
            leader = leaders.setdefault((total, is_matrix_product(op, tilings[op])), term)
            if leader is not term:
                into[op] = leader.over(
                    sorted(range(len(op.shape)), key=lambda a: term.steps[a].along or 0)
                )
                total.reads = tuple(read for read in total.reads if read is not term)
    return into
