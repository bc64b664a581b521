"""Emits matrix products. Each thread keeps a block of the results in registers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from gradgrad._backend.codegen.code import ELEMENTS, Int, Reg, Type
from gradgrad._backend.gpu.instructions import WARP, Access, Blocking, MatrixProducts
from gradgrad._backend.gpu.machine.code import Element, KernelCode, TilePosition, alignment
from gradgrad._backend.gpu.machine.sweeps import emit_sweep
from gradgrad._ir.primitives import Op
from gradgrad._ir.sizes import product

Offsets = tuple[int, ...]  # A point of a thread's block, from its first.

_FEW_PRODUCTS = 32  # A step of the sum with no more is left for the driver to unroll.


def emit_products(tile: TilePosition, work: MatrixProducts) -> None:
    code, blockings, kept = tile.code, work.blockings, work.kept
    if work.clears and not tile.is_always_full:
        with code.when(code.integer(tile.rows) < tile.job.tile):
            for clear in work.clears:
                emit_sweep(tile, clear)
            code.barrier()
    counts = [blocking.pieces for blocking in blockings]
    extents = [product([blocking.pieces, blocking.step]) for blocking in blockings]
    steps = [0 if blocking.pieces == 1 else blocking.step for blocking in blockings]
    block = [*itertools.product(*(blocking.offsets for blocking in blockings[:kept]))]
    depth = [*itertools.product(*(blocking.offsets for blocking in blockings[kept:]))]
    results = [*dict.fromkeys(result for *_, result in work.products)]
    sums = [(result, point) for result in results for point in block]
    kind = Type(ELEMENTS[results[0].dtype])

    def element_at(indices: Sequence[Int]) -> Element:
        return Element(tile, extents, [i * s for i, s in zip(indices, steps, strict=True)])

    def one_block(number: Reg) -> None:
        outer = code.digits(number, counts[:kept])

        def step(turn: Int, *before: Reg) -> list[Reg]:
            inner = code.digits(turn, counts[kept:])
            if work.over_rows:
                inner[-1] = _staggered(inner[-1], number, blockings[-1], kind)
            element, totals = element_at([*outer, *inner]), dict(zip(sums, before, strict=True))
            points = [point + deeper for deeper in depth for point in block]
            loaded: dict[Access, dict[int, Reg]] = {}
            for *factors, result in work.products:
                for factor in factors:
                    if factor not in loaded:
                        wanted = {_bytes(factor, point) for point in points}
                        loaded[factor] = _load(code, element, factor, steps, wanted)
                for point in points:
                    a, b = (loaded[factor][_bytes(factor, point)] for factor in factors)
                    totals[result, point[:kept]] = a.fma(b, totals[result, point[:kept]])
            return [*totals.values()]

        is_small = len(work.products) * len(block) * len(depth) <= _FEW_PRODUCTS
        loop = code.loop if is_small else code.rolled_loop
        turns = code.count(product(counts[kept:]))
        totals = loop(turns, step, [code.constant(0, kind)] * len(sums))
        element = element_at([*outer, *[0] * len(counts[kept:])])
        addresses = {result: element.address(result) for result in results}
        # Where blocks overlap, only one of them may write the points that they share.
        by_guard: dict[tuple[int, ...], dict[Access, dict[int, Reg]]] = defaultdict(dict)
        for (result, point), total in zip(sums, totals, strict=True):
            last = (a for a, b in enumerate(blockings[:kept]) if point[a] == b.offsets[-1])
            axes = tuple(axis for axis in last if blockings[axis].overlap)
            by_guard[axes].setdefault(result, {})[_bytes(result, point)] = total
        for axes, values in by_guard.items():
            guard = None
            for axis in axes:
                owns = code.integer(outer[axis]) >= blockings[axis].overlap
                guard = owns if guard is None else guard & owns
            with nullcontext() if guard is None else code.when(guard):
                for result, own in values.items():
                    _store(addresses[result], own, alignment(result, steps), work.over_rows)

    tile.each(product(counts[:kept]), one_block)


def _staggered(turn: Int, number: Reg, rows: Blocking, kind: Type) -> Int:
    """Which rows a thread adds at this turn. Threads start at different ones.

    The same rows of different features lie in the same banks of shared memory, where threads that
    all read them at once would have to queue.
    """
    if rows.pieces == 1:
        return turn
    tile_bytes = int(rows.pieces) * rows.step * kind.itemsize
    return (number // max(1, 4 * WARP // tile_bytes) + turn) & (int(rows.pieces) - 1)


def _bytes(access: Access, point: Offsets) -> int:
    return sum(int(stride) * i for stride, i in zip(access.strides, point, strict=False) if i)


def _runs(offsets: Iterable[int], itemsize: int, aligned_to: int) -> list[tuple[int, int]]:
    """The start and length of each stretch of `offsets` that one aligned access can cover."""
    left, runs = set(offsets), []
    for start in sorted(left):
        if start in left:
            width = aligned_to
            while start % width or not left.issuperset(range(start, start + width, itemsize)):
                width //= 2
            left.difference_update(range(start, start + width, itemsize))
            runs.append((start, width // itemsize))
    return runs


def _load_run(address: Reg, kind: Type, length: int) -> list[Reg]:
    if length == 1:
        return [address.load(kind)]
    vector = Type(kind.element, length)
    loaded = address.code.value(vector, f"load {vector}, {address}, align {length * kind.itemsize}")
    return [loaded.lane(i) for i in range(length)]


def _load(
    code: KernelCode, element: Element, access: Access, steps: Sequence[int], offsets: set[int]
) -> dict[int, Reg]:
    address, kind = element.address(access), Type(ELEMENTS[access.dtype])
    values = {}
    for start, length in _runs(offsets, kind.itemsize, alignment(access, steps)):
        if length > 1 and isinstance(access.memory, Op):
            code.aligned.add(access.memory)
        for i, value in enumerate(_load_run(address.at(start), kind, length)):
            values[start + i * kind.itemsize] = value
    return values


def _store(address: Reg, values: dict[int, Reg], aligned_to: int, adds: bool) -> None:
    code, kind = address.code, next(iter(values.values())).type
    runs = _runs(values, kind.itemsize, aligned_to)
    # All loads come first, so that they wait for memory together.
    earlier = [_load_run(address.at(start), kind, length) if adds else [] for start, length in runs]
    for (start, length), old in zip(runs, earlier, strict=True):
        new = [values[start + i * kind.itemsize] for i in range(length)]
        new = [a + b for a, b in zip(old, new, strict=True)] if adds else new
        if length == 1:
            address.at(start).store(new[0])
            continue
        vector = code.constant(0, Type(kind.element, length))
        for i, value in enumerate(new):
            vector = vector.with_lane(i, value)
        code.line(f"store {vector}, {address.at(start)}, align {length * kind.itemsize}")
