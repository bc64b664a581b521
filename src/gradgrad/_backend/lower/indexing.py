"""Rules for operators that pick elements by an index, or add to them."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import FLOATS, source_view
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import joined, narrowed
from gradgrad._ir.primitives import STILL, Given, Number, Unsupported

# Each thread sums into a table of its own, which pays only while few rows of it stay empty.
_SMALL_TABLE = 1 << 18
# Along an axis of at most this length, each pick of a known position is a slice of its own.
_SHORT = 32
_MOST_CLASSES = 128  # Their one-hot rows are picked from an identity matrix.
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


def _gather(table: Array, index: Array) -> Array:
    if table.dtype not in FLOATS or index.dtype != torch.int64 or not table.rank:
        raise Unsupported
    return table.seen(table.builder.gather(table.view, index.view))


def _scatter(result: Result, values: Array, index: Array) -> Array:
    if result.dtype not in FLOATS or index.dtype != torch.int64 or not result.shape:
        raise Unsupported
    view = values.to(result.dtype).view.expand((*index.shape, *result.shape[1:]))
    size = result.builder.estimate
    if size(*result.shape) > max(_SMALL_TABLE, size(*view.shape)):
        raise Unsupported
    return values.seen(result.builder.scatter(view, index.view, result.shape[0]))


def _only_index(x: Array, indices: Sequence[Array | None]) -> Array:
    """The index of `x[index]`, counted from the front."""
    index, *others = indices
    if index is None or index.dtype != torch.int64 or any(others):
        raise Unsupported
    return where(index < 0, index + x.shape[0], index)


lowers("embedding")(lambda result, table, index, *_: _gather(table, index))


@lowers("index")
def _index(result: Result, table: Array, indices: Sequence[Array | None]) -> Array:
    if listed := _listed(table, indices):
        return _picked(result, table, *listed)
    return _gather(table, _only_index(table, indices))


@lowers("index_select")
def _index_select(result: Result, table: Array, dim: int, index: Array) -> Array:
    if table.axis(dim) != 0:
        raise Unsupported
    return _gather(table, index)


@lowers("index_add")
def _index_add(
    result: Result, x: Array, dim: int, index: Array, values: Array, alpha: Any
) -> Array:
    if x.axis(dim) != 0 or index.rank != 1:
        raise Unsupported
    return x + _scatter(result, values * alpha, index)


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
    index = _only_index(x, indices)
    if not accumulate or values.rank > index.rank + x.rank - 1:
        raise Unsupported
    return x + _scatter(result, values, index)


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


lowers("gather")(lambda result, x, dim, index, _: _gather(x, _whole_rows(x, dim, index)))


@lowers("scatter_add")
def _scatter_add(result: Result, x: Array, dim: int, index: Array, values: Array) -> Array:
    if values.shape != index.shape or values.dtype != x.dtype:
        raise Unsupported
    return x + _scatter(result, values, _whole_rows(x, dim, index))


def _identity(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.eye(size, dtype=dtype, device="cpu")


def _targets(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Array, Array]:
    """Which rows of `x` count, and which entry of each is its target's."""
    if x.rank != 2 or weight is not None or target.shape != x.shape[:1]:
        raise Unsupported
    if not isinstance(classes := x.shape[1], int) or classes > _MOST_CLASSES:
        raise Unsupported
    counts = target.ne(ignored)
    hot = _gather(x.seen(x.builder.table(_identity, classes, x.dtype)), where(counts, target, 0))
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
