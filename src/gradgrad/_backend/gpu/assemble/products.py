"""Chooses the block of a matrix product that each thread holds in registers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradgrad._backend.codegen.storage import coalesced
from gradgrad._backend.gpu.assemble.sweeps import one_sweep
from gradgrad._backend.gpu.instructions import (
    THREADS,
    WARP,
    WIDEST_LOAD,
    Access,
    Blocking,
    MatrixProducts,
    Sweep,
    Written,
)
from gradgrad._ir.graph import Size
from gradgrad._ir.sizes import Estimate

_MOST_STACKED = 12  # products in one instruction
_REGISTERS = 96  # Of a thread's 128, for the running sums and the operands of one product.
_LONGEST_SIDE = 8
_BLOCKED_AXES = 3
# A processor issues four warps' instructions in a cycle, but loads only about two words for each
# lane of one warp. A load takes some thirty cycles, and serves four steps of the sum.
_ISSUED, _WORDS_LOADED, _LATENCY = 4, 2, 8


class PlainProduct(NamedTuple):
    """One product, before it is blocked. The last axis is the tile's rows."""

    extents: tuple[Size, ...]
    operands: tuple[Access, Access, Access]  # A tile, the other factor, and the result.
    over_rows: bool

    def stacks_on(self, stack: Sequence["PlainProduct"]) -> bool:
        """Whether it can join these, as the channels of a Taylor expansion do.

        They must share a weight or a sum, and it must not read any of their results.
        """
        first, shared = stack[0], 2 if self.over_rows else 1
        pairs = zip(self.operands, first.operands, strict=True)
        return (
            len(stack) < _MOST_STACKED
            and (self.extents, self.over_rows) == (first.extents, first.over_rows)
            and self.operands[shared] == first.operands[shared]
            and all(ours.strides == theirs.strides for ours, theirs in pairs)
            and all(self.operands[0].memory is not each.operands[2].memory for each in stack)
        )


def matrix_products(stack: Sequence[PlainProduct], estimate: Estimate) -> MatrixProducts:
    extents, (*_, result), over_rows = stack[0]
    row = len(extents) - 1
    # Neighbouring threads make neighbouring results.
    kept = [axis for axis in range(row) if result.strides[axis] != 0]
    kept.sort(key=lambda axis: -abs(estimate(result.strides[axis])))
    summed = [axis for axis in range(row) if axis not in kept]
    rows = [row] if over_rows or extents[row] != 1 else []
    runs = (kept, [], summed, rows) if over_rows else (kept, rows, summed, [])
    merged, flat, counts = coalesced(extents, [o for each in stack for o in each.operands], *runs)
    products = [(flat[i], flat[i + 1], flat[i + 2]) for i in range(0, len(flat), 3)]
    blockings = _best_blockings(merged, sum(counts[:2]), products, estimate)
    clears = _clears(stack, estimate) if over_rows and extents[row] != 1 else []
    return MatrixProducts(blockings, sum(counts[:2]), products, over_rows, clears)


def _clears(stack: Sequence[PlainProduct], estimate: Estimate) -> list[Sweep]:
    """Unused rows hold anything, even NaN, so both factors must be zero there."""
    extents = stack[0].extents
    by_shape: dict[tuple[Size, ...], list[Written]] = defaultdict(list)
    for tile in dict.fromkeys(tile for each in stack for tile in each.operands[:2]):
        moving = [axis for axis, stride in enumerate(tile.strides) if stride != 0]
        own = tile._replace(strides=tuple(tile.strides[axis] for axis in moving))
        by_shape[tuple(extents[axis] for axis in moving)].append(Written(own, 0, "clear"))
    zero = [("number", stack[0].operands[0].dtype, "0.0")]
    return [one_sweep(shape, (), zero, [], own, estimate) for shape, own in by_shape.items()]


def _options(extent: Size, axis: int, product: Sequence[Access]) -> Iterator[Blocking]:
    """The ways to cut an axis that is not summed."""
    yield Blocking(extent, 1, (0,))
    strides, itemsize = [access.strides[axis] for access in product], product[0].dtype.itemsize
    if not isinstance(extent, int) or not all(isinstance(stride, int) for stride in strides):
        return
    if 0 not in strides[:2]:
        return  # Both factors move, so a block would use nothing twice.
    for size in range(2, min(extent, _LONGEST_SIDE) + 1):
        count = -(-extent // size)
        if itemsize in strides[:2] and extent % size == 0 and size in (2, 4, 8):
            # Neighbours in memory come with one wide load.
            yield Blocking(count, size, tuple(range(size)))
        elif (size - 1) * count < extent:
            # Otherwise the points interleave, so that neighbouring threads use different banks.
            yield Blocking(count, 1, (*range(0, (size - 1) * count, count), extent - count))


def _summed_blocking(extent: Size, axis: int, product: Sequence[Access]) -> Blocking:
    """The innermost sum takes as many values at a time as one load can bring."""
    size = WIDEST_LOAD // product[0].dtype.itemsize
    if isinstance(extent, int) and all(isinstance(a.strides[axis], int) for a in product):
        size = math.gcd(size, extent)
        return Blocking(extent // size, size, tuple(range(size)))
    return Blocking(extent, 1, (0,))


def _best_blockings(
    extents: Sequence[Size],
    kept: int,
    products: Sequence[tuple[Access, Access, Access]],
    estimate: Estimate,
) -> list[Blocking]:
    product, words = products[0], products[0][0].dtype.itemsize // 4
    distinct = [len(set(column)) for column in zip(*products, strict=True)]
    innermost = _summed_blocking(extents[-1], len(extents) - 1, product)

    def held(blockings: Sequence[Blocking], role: int) -> int:
        """The words of one kind of operand that a thread needs for one step of the sum."""
        strides = product[role].strides
        points = math.prod(len(b.offsets) for b, s in zip(blockings, strides, strict=False) if s)
        return points * distinct[role] * words

    def cycles(blockings: Sequence[Blocking]) -> float:
        operands = sum(held(blockings, role) // distinct[role] for role in range(2))
        if held(blockings, 2) + operands * len(innermost.offsets) > _REGISTERS:
            return math.inf
        warps = -(-estimate(*(blocking.pieces for blocking in blockings)) // WARP)
        loads = held(blockings, 0) + held(blockings, 1)
        issued = len(products) * math.prod(len(b.offsets) for b in blockings) * words + loads / 2
        return max(
            warps * loads / _WORDS_LOADED,
            -(-warps // _ISSUED) * issued,
            -(-warps * WARP // THREADS) * (_LATENCY + issued),
        )

    choices = [[*_options(extents[axis], axis, product)] for axis in range(kept)]
    choices[:-_BLOCKED_AXES] = [options[:1] for options in choices[:-_BLOCKED_AXES]]
    blockings = [*min(itertools.product(*choices), key=cycles)]
    blockings += [Blocking(extent, 1, (0,)) for extent in extents[kept:-1]]
    return [*blockings, innermost]
