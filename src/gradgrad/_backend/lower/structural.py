"""Rules for operators that only make, move or pick elements."""

from collections.abc import Sequence
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import FLOATS
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Unsupported
from gradgrad._ir.sizes import canonical

# Each thread sums into a table of its own, which pays only while few rows of it stay empty.
_SMALL_TABLE = 1 << 18

lowers("zeros zeros_like new_zeros zero _efficientzerotensor")(lambda result, *_: result.full(0))
lowers("empty.memory_format empty_like new_empty empty_strided new_empty_strided")(
    lambda result, *_: result.full(0)
)
lowers("ones ones_like new_ones")(lambda result, *_: result.full(1))
lowers("scalar_tensor")(lambda result, value, *_: result.full(value))
lowers("full full_like fill.Scalar")(lambda result, _, value, *__: result.full(value))
lowers("new_full")(lambda result, _, __, value, *___: result.full(value))
lowers("alias detach clone lift_fresh lift_fresh_copy _to_copy")(lambda result, x, *_: x)
lowers("view _unsafe_view reshape _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims")(
    lambda result, x, *_: x
)
lowers("expand")(lambda result, x, *_: x.seen(x.view.expand(result.shape)))
lowers("copy fill.Tensor")(lambda result, _, x, *__: x.seen(x.view.expand(result.shape)))
lowers("permute")(lambda result, x, dims: x.permute(dims))
lowers("t")(lambda result, x: x.permute(range(x.rank)[::-1]))


@lowers("transpose.int")
def _transpose(result: Result, x: Array, first: int, second: int) -> Array:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _start(x: Array, axis: int, start: Size | None) -> Size:
    if start is None:
        return 0
    if x.builder.estimate(start) >= 0:
        return canonical(start)
    start = canonical(start + x.shape[axis])
    return max(start, 0) if isinstance(start, int) else start


def _narrow(x: Array, axis: int, start: Size, length: Size, stride: int = 1) -> Array:
    return x.seen(x.builder.narrow(x.view, axis, canonical(start), canonical(length), stride))


@lowers("slice")
def _slice(result: Result, x: Array, dim: int, start: Size | None, _: Any, step: int) -> Array:
    axis = x.axis(dim)
    return _narrow(x, axis, _start(x, axis, start), result.shape[axis], step)


@lowers("select.int")
def _select(result: Result, x: Array, dim: int, index: Size) -> Array:
    return _narrow(x, x.axis(dim), _start(x, x.axis(dim), index), 1)


@lowers("unbind.int")
def _unbind(result: Result, x: Array, dim: int) -> list[Array]:
    return [_narrow(x, x.axis(dim), index, 1) for index in range(len(result.shapes))]


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(result: Result, x: Array, _: Any, dim: int) -> list[Array]:
    lengths = [shape[dim] for shape in result.shapes]
    return [_narrow(x, x.axis(dim), sum(lengths[:i]), n) for i, n in enumerate(lengths)]


@lowers("cat")
def _cat(result: Result, parts: Sequence[Array], dim: int) -> Array:
    views = [part.to(result.dtype).view for part in parts]
    return parts[0].seen(result.builder.join(views, dim % len(result.shape)))


@lowers("stack")
def _stack(result: Result, parts: Sequence[Array], dim: int) -> Array:
    axis = dim % len(result.shape)
    return _cat(result, [part.seen(part.view.insert(axis)) for part in parts], axis)


@lowers("slice_scatter")
def _slice_scatter(
    result: Result,
    x: Array,
    part: Array,
    dim: int,
    start: Size | None,
    _: Any = None,
    step: int = 1,
) -> Array:
    axis = x.axis(dim)
    if step != 1:
        raise Unsupported
    start = _start(x, axis, start)
    end = canonical(start + part.shape[axis])
    before = [_narrow(x, axis, 0, start)] if start != 0 else []
    after = [_narrow(x, axis, end, x.shape[axis] - end)] if end != x.shape[axis] else []
    for piece in before + after:
        result.builder.assume_nonnegative(piece.shape[axis] - 1)
    return _cat(result, [*before, part, *after], axis)


@lowers("select_scatter")
def _select_scatter(result: Result, x: Array, part: Array, dim: int, index: Size) -> Array:
    return _slice_scatter(result, x, part.seen(part.view.insert(x.axis(dim))), dim, index)


@lowers("slice_backward")
def _slice_backward(result: Result, grad: Array, _: Any, *place: Any) -> Array:
    return _slice_scatter(result, result.full(0), grad, *place)


@lowers("select_backward")
def _select_backward(result: Result, grad: Array, _: Any, dim: int, index: Size) -> Array:
    return _select_scatter(result, result.full(0), grad, dim, index)


def padded(x: Array, axis: int, before: int, length: Size, value: Any = 0) -> Array:
    """`length` elements of `x` from index `-before` on, with `value` where it has none."""
    builder, view = x.builder, x.view
    if before < 0:
        view, before = builder.narrow(view, axis, -before, canonical(x.shape[axis] + before)), 0
    after = canonical(length - before - view.shape[axis])
    if builder.estimate(after) < 0:
        view, after = builder.narrow(view, axis, 0, canonical(length - before)), 0
    builder.assume_nonnegative(after)
    builder.assume_nonnegative(view.shape[axis] - 1)
    fill = builder.number(value, x.dtype)
    pads = [
        [fill.expand((*x.shape[:axis], n, *x.shape[axis + 1 :]))] * (n != 0)
        for n in (before, after)
    ]
    return x.seen(builder.join([*pads[0], view, *pads[1]], axis))


@lowers("constant_pad_nd")
def _pad(result: Result, x: Array, ends: Sequence[Size], value: Any) -> Array:
    for axis, before in zip(reversed(range(x.rank)), ends[::2], strict=False):
        if not isinstance(before, int):
            raise Unsupported
        x = padded(x, axis, before, result.shape[axis], value)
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
lowers("index")(lambda result, table, indices: _gather(table, _only_index(table, indices)))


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
