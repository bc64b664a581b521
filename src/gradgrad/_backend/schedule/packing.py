"""Copies a weight that a product would read from scattered places into one dense array."""

from collections.abc import Sequence

from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows
from gradgrad._backend.target import Target
from gradgrad._ir.primitives import Map, Op, whole
from gradgrad._ir.sizes import Estimate


def pack_weights(
    ops: Sequence[Op], tilings: dict[Op, Tiling], estimate: Estimate, target: Target
) -> bool:
    """Rewrite the products among `ops` in place. Gives whether there are new ops."""
    copies: dict[object, Op] = {}
    for op in ops:
        tiling = tilings.get(op)
        if tiling is None or not is_matrix_product(op, tiling) or accumulates(op, tiling):
            continue
        tile, weight = sorted(op.reads, key=lambda read: not follows_rows(read, tiling))
        if axes := target.weight_order(op, tiling, weight, estimate):
            shape, read = tuple(op.space[axis] for axis in axes), weight.over(axes)
            made = Map(shape=shape, dtype=op.dtype, reads=(read,), function="add", rank=op.rank)
            copy = copies.setdefault((shape, read), made)
            tilings[copy] = Tiling(tuple(range(len(axes) - 2)), (len(axes) - 1,))
            places = [axes.index(a) if a in axes else None for a in range(len(op.space))]
            op.reads = tile, whole(copy, places)
    return bool(copies)
