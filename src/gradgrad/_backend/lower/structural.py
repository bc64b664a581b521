"""Rules for operators that only make or move elements."""

from collections.abc import Sequence
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.views import broadcast_dim
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import Unsupported
from gradgrad._ir.sizes import canonical

_SHORT = 32  # A diagonal of at most this length is picked by a mask.
_SMALL_TABLE = 4096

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


def narrowed(x: Array, axis: int, start: Size, length: Size, stride: int = 1) -> Array:
    return x.seen(x.builder.narrow(x.view, axis, canonical(start), canonical(length), stride))


@lowers("slice")
def _slice(result: Result, x: Array, dim: int, start: Size | None, _: Any, step: int) -> Array:
    axis = x.axis(dim)
    return narrowed(x, axis, _start(x, axis, start), result.shape[axis], step)


@lowers("select.int")
def _select(result: Result, x: Array, dim: int, index: Size) -> Array:
    return narrowed(x, x.axis(dim), _start(x, x.axis(dim), index), 1)


@lowers("unbind.int")
def _unbind(result: Result, x: Array, dim: int) -> list[Array]:
    return [narrowed(x, x.axis(dim), index, 1) for index in range(len(result.shapes))]


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(result: Result, x: Array, _: Any, dim: int) -> list[Array]:
    lengths = [shape[dim] for shape in result.shapes]
    return [narrowed(x, x.axis(dim), sum(lengths[:i]), n) for i, n in enumerate(lengths)]


@lowers("cat")
def joined(result: Result, parts: Sequence[Array], dim: int) -> Array:
    views = [part.to(result.dtype).view for part in parts]
    return parts[0].seen(result.builder.join(views, dim % len(result.shape)))


@lowers("stack")
def _stack(result: Result, parts: Sequence[Array], dim: int) -> Array:
    axis = dim % len(result.shape)
    return joined(result, [part.seen(part.view.insert(axis)) for part in parts], axis)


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
    before = [narrowed(x, axis, 0, start)] if start != 0 else []
    after = [narrowed(x, axis, end, x.shape[axis] - end)] if end != x.shape[axis] else []
    for piece in before + after:
        result.builder.assume_nonnegative(piece.shape[axis] - 1)
    return joined(result, [*before, part, *after], axis)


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


@lowers("repeat")
def _repeat(result: Result, x: Array, counts: Sequence[Size]) -> Array:
    dims = ((),) * (len(counts) - x.rank) + x.view.dims
    repeated = (broadcast_dim(canonical(n)) + dim for n, dim in zip(counts, dims, strict=True))
    return x.seen(x.view._replace(dims=tuple(repeated)))


@lowers("roll")
def _roll(result: Result, x: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    if len(dims) != len(shifts) or not x.rank:
        raise Unsupported
    for shift, axis in zip(shifts, map(x.axis, dims), strict=True):
        length = x.shape[axis]
        if not (isinstance(shift, int) and isinstance(length, int)):
            raise Unsupported
        if cut := -shift % length:
            parts = narrowed(x, axis, cut, length - cut), narrowed(x, axis, 0, cut)
            x = joined(result, parts, axis)
    return x


def identity(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.eye(size, dtype=dtype, device="cpu")


def positions(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(size, dtype=dtype, device="cpu")


def _steps(start: int, end: int, step: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(start, end, step, dtype=dtype, device="cpu")


@lowers("arange.start_step")
def _arange(result: Result, start: Any, end: Any, step: Any, *_: Any) -> Array:
    if any(type(n) is not int for n in (start, end, step)) or result.shape[0] > _SMALL_TABLE:
        raise Unsupported
    return Array(result.builder, result.builder.table(_steps, start, end, step, result.dtype))


lowers("arange")(lambda result, end, *_: _arange(result, 0, end, 1))
lowers("arange.start")(lambda result, start, end, *_: _arange(result, start, end, 1))


def _on_diagonal(x: Array, size: Size, offset: int) -> Array:
    if offset or not isinstance(size, int) or size > _SHORT:
        raise Unsupported
    return x.seen(x.builder.table(identity, size, torch.bool))


def _with_last(rank: int, first: int, second: int) -> list[int]:
    """The axes in order, but for these two, which come last."""
    last = [first % rank, second % rank]
    return [*(axis for axis in range(rank) if axis not in last), *last]


@lowers("diagonal")
def _diagonal(result: Result, x: Array, offset: int, first: int, second: int) -> Array:
    x = x.permute(_with_last(x.rank, first, second))
    if x.shape[-1] != x.shape[-2]:
        raise Unsupported
    return where(_on_diagonal(x, x.shape[-1], offset), x, 0).reduce("add", [x.rank - 1])


@lowers("diag_embed")
def _diag_embed(result: Result, x: Array, offset: int, first: int, second: int) -> Array:
    order = _with_last(x.rank + 1, first, second)
    if result.shape[first] != result.shape[second]:
        raise Unsupported
    square = where(_on_diagonal(x, x.shape[-1], offset), x.seen(x.view.insert(x.rank)), 0)
    return square.permute([order.index(axis) for axis in range(len(order))])


lowers("diagonal_backward")(lambda result, grad, _, *place: _diag_embed(result, grad, *place))
