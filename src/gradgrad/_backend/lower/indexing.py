"""Rules for operators that pick elements by an index, or add to them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import FLOATS, INTEGERS, source_view
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import identity, joined, narrowed
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import STILL, Given, Number, Unsupported
from gradgrad._ir.sizes import product

# Each thread sums into a table of its own, which pays only while few rows of it stay empty.
_SMALL_TABLE = 1 << 18
# Along an axis of at most this length, each pick of a known position is a slice of its own.
_SHORT = 32
_MOST_CLASSES = 128  # Their one-hot rows are picked from an identity matrix.
_MOST_PAIRS = 8192  # Of an entry and a pick, where a mask picks along an inner axis.
_NO_REDUCTION, _MEAN = 0, 1


def _known(x: Array, axis: int, index: Array) -> list[int] | None:
    """The positions in a short list that the program spells out, as in `x[:, [0, 2]]`."""
    base, length = index.view.base, x.shape[axis]
    if index.dtype != torch.int64 or index.rank != 1 or not isinstance(length, int):
        return None
    if not isinstance(index.shape[0], int) or max(length, index.shape[0]) > _SHORT:
        return None
    if isinstance(base, Number):
        positions = [int(base.value)] * index.shape[0]
    elif isinstance(base, Given) and base in x.builder.constants:
        if index.view != source_view(base):
            return None
        positions = x.builder.constants[base].tolist()
    else:
        return None
    return (
        [n % length for n in positions] if all(-length <= n < length for n in positions) else None
    )


def _listed(x: Array, indices: Sequence[Array | None]) -> tuple[int, list[int]] | None:
    """The axis and the positions of `x[indices]`, if those are one such list."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    positions = _known(x, *given[0]) if len(given) == 1 else None
    return (given[0][0], positions) if positions else None


def _picked(result: Result, x: Array, axis: int, positions: Sequence[int]) -> Array:
    return joined(result, [narrowed(x, axis, position, 1) for position in positions], axis)


def _placed(result: Result, values: Array, axis: int, positions: Sequence[int]) -> Array:
    """Zeros, with each slice of `values` added at its position."""
    shape = result.shape
    values = values.seen(values.view.expand((*shape[:axis], len(positions), *shape[axis + 1 :])))
    zero = narrowed(result.full(0), axis, 0, 1)
    shares = [[zero] for _ in range(int(shape[axis]))]
    for place, position in enumerate(positions):
        shares[position].append(narrowed(values.to(result.dtype), axis, place, 1))
    return joined(result, [reduce(add, share) for share in shares], axis)


@lowers("flip")
def _flip(result: Result, x: Array, dims: Sequence[int]) -> Array:
    for axis in map(x.axis, dims if x.rank else ()):
        if not isinstance(length := x.shape[axis], int) or length > _SHORT:
            raise Unsupported
        x = _picked(result, x, axis, range(length)[::-1])
    return x


def gathered(table: Array, index: Array) -> Array:
    if table.dtype not in FLOATS or index.dtype not in INTEGERS or not table.rank:
        raise Unsupported
    return table.seen(table.builder.gather(table.view, index.to(torch.int64).view))


def _scatter(result: Result, values: Array, index: Array) -> Array:
    if result.dtype not in FLOATS or index.dtype not in INTEGERS or not result.shape:
        raise Unsupported
    view = values.to(result.dtype).view.expand((*index.shape, *result.shape[1:]))
    size = result.builder.estimate
    if size(*result.shape) > max(_SMALL_TABLE, size(*view.shape)):
        raise Unsupported
    return values.seen(result.builder.scatter(view, index.to(torch.int64).view, result.shape[0]))


def _hot(like: Array, index: Array, entries: Size, rest: int) -> Array:
    """For each of `index`, a mask of its entry, followed by `rest` axes of length one."""
    if not isinstance(entries, int) or entries > _MOST_CLASSES:
        raise Unsupported
    if like.builder.estimate(entries, *index.shape) > _MOST_PAIRS:
        raise Unsupported
    hot = gathered(like.seen(like.builder.table(identity, entries, like.dtype)), index).ne(0)
    return hot.seen(hot.view.reshape((*hot.shape, *[1] * rest)))


def _taken(table: Array, axis: int, index: Array) -> Array:
    """The entries of `table` at `index` along `axis`.

    A gather would end the region that makes its table. Along an inner axis, a sum of one entry and
    zeros keeps each row in its tile.
    """
    if axis == 0:
        return gathered(table, index)
    before, (entries, *after) = table.shape[:axis], table.shape[axis:]
    spread = table.seen(table.view.reshape((*before, *[1] * index.rank, entries, *after)))
    terms = where(_hot(table, index, entries, len(after)), spread, 0)
    return terms.reduce("add", [axis + index.rank])


def _spread(result: Result, values: Array, axis: int, index: Array) -> Array:
    """Zeros, with `values` added at `index` along `axis`: the transpose of `_taken`."""
    if axis == 0:
        return _scatter(result, values, index)
    before, (entries, *after) = result.shape[:axis], result.shape[axis:]
    values = values.to(result.dtype)
    view = values.view.expand((*before, *index.shape, *after)).insert(axis + index.rank)
    terms = where(_hot(values, index, entries, len(after)), values.seen(view), 0)
    total = terms.reduce("add", range(axis, axis + index.rank))
    return total.seen(total.view.reshape(result.shape))


def _one_index(x: Array, indices: Sequence[Array | None]) -> tuple[tuple[Size, ...], int, Array]:
    """`x[indices]` as one index into one axis: the shape of `x` for that, the axis, the index."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, last = min(given, default=0), max(given, default=0)
    if len(given) != last - first + 1 or any(i.dtype not in INTEGERS for i in given.values()):
        raise Unsupported
    flat = None
    for axis, index in given.items():
        index, length = index.to(torch.int64), x.shape[axis]
        index = where(index < 0, index + length, index)
        if first < last:
            # One that is out of range must not land in the next row.
            inside = (index >= 0) & (index < length)
            if flat is not None:
                inside, index = inside & (flat >= 0), flat * length + index
            index = where(inside, index, -1)
        flat = index
    assert flat is not None
    return (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]), first, flat


lowers("embedding")(lambda result, table, index, *_: gathered(table, index))


@lowers("index")
def _index(result: Result, table: Array, indices: Sequence[Array | None]) -> Array:
    if listed := _listed(table, indices):
        return _picked(result, table, *listed)
    shape, axis, index = _one_index(table, indices)
    return _taken(_reshaped(table, shape), axis, index)


def _reshaped(x: Array, shape: tuple[Size, ...]) -> Array:
    return x if x.shape == shape else x.seen(x.view.reshape(shape))


@lowers("index_select")
def _index_select(result: Result, table: Array, dim: int, index: Array) -> Array:
    return _taken(table, table.axis(dim), index)


@lowers("index_add")
def _index_add(
    result: Result, x: Array, dim: int, index: Array, values: Array, alpha: Any
) -> Array:
    if index.rank != 1:
        raise Unsupported
    return x + _spread(result, values * alpha, x.axis(dim), index)


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    result: Result,
    x: Array,
    indices: Sequence[Array | None],
    values: Array,
    accumulate: bool,
    *_: Any,
) -> Array:
    if accumulate and values.rank <= x.rank and (listed := _listed(x, indices)):
        return x + _placed(result, values, *listed)
    shape, axis, index = _one_index(x, indices)
    if not accumulate or values.rank > index.rank + len(shape) - 1:
        raise Unsupported
    return x + _reshaped(_spread(replace(result, shapes=[shape]), values, axis, index), x.shape)


@lowers("embedding_dense_backward")
def _embedding_backward(
    result: Result, grad: Array, index: Array, _: Any, padding: int, by_frequency: bool
) -> Array:
    if by_frequency:
        raise Unsupported
    if padding != -1:
        grad = where(index.seen(index.view.insert(index.rank)).eq(padding), 0, grad)
    return _scatter(result, grad, index)


def _whole_rows(x: Array, dim: int, index: Array) -> Array:
    """The vector that `index` repeats over each row of `x`, as graph networks spell a pick."""
    if not x.rank or index.rank != x.rank or x.axis(dim) != 0 or index.shape[1:] != x.shape[1:]:
        raise Unsupported
    first, *others = index.view.dims
    if any(factor.step != STILL for other in others for factor in other):
        raise Unsupported
    return index.seen(index.view._replace(dims=(first,)))


lowers("gather")(lambda result, x, dim, index, _: gathered(x, _whole_rows(x, dim, index)))


@lowers("scatter_add")
def _scatter_add(result: Result, x: Array, dim: int, index: Array, values: Array) -> Array:
    if values.shape != index.shape or values.dtype != x.dtype:
        raise Unsupported
    return x + _scatter(result, values, _whole_rows(x, dim, index))


def _targets(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Array, Array]:
    """Which rows of `x` count, and which entry of each is its target's."""
    if x.rank != 2 or weight is not None or target.shape != x.shape[:1]:
        raise Unsupported
    if not isinstance(classes := x.shape[1], int) or classes > _MOST_CLASSES:
        raise Unsupported
    counts = target.ne(ignored)
    hot = gathered(x.seen(x.builder.table(identity, classes, x.dtype)), where(counts, target, 0))
    counts = counts.seen(counts.view.insert(1))
    return counts, hot.ne(0) & counts


@lowers("nll_loss_forward")
def _nll_loss(
    result: Result, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> list[Array]:
    counts, hot = _targets(x, target, weight, ignored)
    losses = where(hot, -x, 0).reduce("add", [1])
    if reduction == _NO_REDUCTION:
        return [losses, x.like(0)]
    total, count = losses.reduce("add", [0]), counts.to(x.dtype).reduce("add", [0])
    return [total / count if reduction == _MEAN else total, count]


@lowers("nll_loss_backward")
def _nll_loss_backward(
    result: Result, grad: Array, x: Array, target: Array, weight: Array | None, *options: Any
) -> Array:
    reduction, ignored, count = options
    _, hot = _targets(x, target, weight, ignored)
    if reduction == _NO_REDUCTION:
        grad = grad.seen(grad.view.insert(1))
    return where(hot, -(grad / count if reduction == _MEAN else grad), 0)
