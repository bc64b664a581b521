"""Copies a weight that a product would read from scattered places into one dense array.

Rows of a matrix that lie a large power of two apart compete for a few sets of the cache. That
happens to the columns of a wide layer, and to one head's keys among those of all heads.
"""

from collections.abc import Sequence

from gradgrad._backend.schedule.boundaries import is_matrix_product
from gradgrad._backend.schedule.tiling import Tiling, accumulates, follows_rows
from gradgrad._ir.primitives import Map, Op, Read, whole
from gradgrad._ir.sizes import Estimate, row_major

_FAR = 1024  # bytes between the rows of a matrix
_SMALLEST = 32 << 10  # bytes of a matrix that the fastest cache would not hold anyway
_FEWEST_ROWS = 256  # that repay a copy


def pack_weights(ops: Sequence[Op], tilings: dict[Op, Tiling], estimate: Estimate) -> bool:
    """Rewrite the products among `ops` in place. Gives whether there are new ops."""
    copies: dict[object, Op] = {}
    for op in ops:
        tiling = tilings.get(op)
        if tiling is None or not is_matrix_product(op, tiling) or accumulates(op, tiling):
            continue
        tile, weight = sorted(op.reads, key=lambda read: not follows_rows(read, tiling))
        if axes := _better_order(op, tiling, weight, estimate):
            shape, read = tuple(op.space[axis] for axis in axes), weight.over(axes)
            made = Map(shape=shape, dtype=op.dtype, reads=(read,), function="add", rank=op.rank)
            copy = copies.setdefault((shape, read), made)
            tilings[copy] = Tiling(tuple(range(len(axes) - 2)), (len(axes) - 1,))
            places = [axes.index(a) if a in axes else None for a in range(len(op.space))]
            op.reads = tile, whole(copy, places)
    return bool(copies)


def _better_order(op: Op, tiling: Tiling, weight: Read, size: Estimate) -> list[int] | None:
    """The axes of `op` in the order in which to copy `weight`, if that pays."""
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
