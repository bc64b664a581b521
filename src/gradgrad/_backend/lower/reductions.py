"""Rules for products and reductions."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import add, mul
from typing import Any

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import narrowed
from gradgrad._backend.lower.views import Factor
from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import STILL, AxisStep, Join, Unsupported
from gradgrad._ir.sizes import product

_SHORT = 16  # A product along an axis of at most this length is written out.
# A product with a join is taken part by part if that leaves at most this share of the work. Adding
# up a part's result costs as much as a few more of its columns.
_WORTH_SPLITTING, _ADDITION, _MOST_PARTS = 0.75, 4, 8


def _contract(a: Array, b: Array) -> Array:
    """The sum of `a * b` over the last axis."""
    for still, other in ((a, b), (b, a)):
        if all(factor.step == STILL for factor in still.view.dims[-1]):
            first = still.seen(still.view._replace(dims=(*still.view.dims[:-1], ())))
            return first * other.reduce("add", [other.rank - 1])
    return a.reduce("add", [max(a.rank, b.rank) - 1], times=b)


def _shared_parts(a: Array) -> list[tuple[Size, Size]] | None:
    """The start and length of each part of `a`, if it joins columns and many rows share them.

    Pooled features and a condition are joined so. Their products need not be taken for each row.
    """
    join, size = a.view.base, a.builder.estimate
    if not isinstance(join, Join) or len(join.parts) > _MOST_PARTS:
        return None
    if a.view.dims[-1] != (Factor(join.shape[join.axis], AxisStep(join.axis)),):
        return None
    lengths, work = [*map(product, join.parts)], 0
    for read, length in zip(join.reads, lengths, strict=True):
        rows = size(*(n for axis, n in enumerate(join.shape) if read.moves(axis)))
        work += rows * (size(length) + _ADDITION)
    if work > _WORTH_SPLITTING * size(*join.shape):
        return None
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


@lowers("mm bmm")
def _matmul(result: Result, a: Array, b: Array) -> Array:
    if (parts := _shared_parts(a)) is None:
        return _whole_product(result, a, b)
    pairs = ((narrowed(a, a.rank - 1, *part), narrowed(b, b.rank - 2, *part)) for part in parts)
    terms = [_whole_product(result, *pair) for pair in pairs]
    return reduce(
        add, sorted(terms, key=lambda term: result.builder.estimate(*term.view.base.shape))
    )


def _whole_product(result: Result, a: Array, b: Array) -> Array:
    sides = sorted(map(result.builder.estimate, (*a.shape[-2:], b.shape[-1])))
    if sides[0] * sides[1] > result.builder.limits.widest_product:
        raise Unsupported
    *batch, rows, columns = range(a.rank)
    left = a.view.insert(columns)
    right = b.view.permute([*batch, columns, rows]).insert(rows)
    total = _contract(a.seen(left), b.seen(right))
    return total.seen(total.view.reshape(result.shape))


lowers("mv dot")(lambda result, a, b: _contract(a, b))


@lowers("addmm baddbmm")
def _addmm(result: Result, bias: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    total = _matmul(result, a, b) * alpha
    return total if beta == 0 else total + bias * beta


def _axes(x: Array, dims: int | Sequence[int] | None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return [x.axis(dim) for dim in dims] if dims and x.rank else list(range(x.rank))


def _count(x: Array, axes: Sequence[int]) -> Size:
    return product(x.shape[axis] for axis in axes)


def _total(x: Array, dims: Any = None) -> Array:
    return x.reduce("add", _axes(x, dims))


def _mean(x: Array, dims: Any = None) -> Array:
    return _total(x, dims) / _count(x, _axes(x, dims))


lowers("sum")(lambda result, x, _: _total(x.to(result.dtype)))
lowers("sum.dim_IntList")(lambda result, x, dims, *_: _total(x.to(result.dtype), dims))
lowers("mean")(lambda result, x, _: _mean(x.to(result.dtype)))
lowers("mean.dim")(lambda result, x, dims, *_: _mean(x.to(result.dtype), dims))
lowers("amax")(lambda result, x, dims, _: x.reduce("maximum", _axes(x, dims)))
lowers("amin")(lambda result, x, dims, _: x.reduce("minimum", _axes(x, dims)))


@lowers("prod.dim_int")
def _product(result: Result, x: Array, dim: int, *_: Any) -> Array:
    length = x.shape[dim] if x.rank else None
    if not isinstance(length, int) or length > _SHORT:
        raise Unsupported
    x = x.to(result.dtype)
    return reduce(mul, (narrowed(x, x.axis(dim), i, 1) for i in range(length)))


@lowers("var.correction")
def _variance(result: Result, x: Array, dims: Any, correction: Any, _: bool) -> Array:
    freedom = _count(x, _axes(x, dims)) - (1 if correction is None else correction)
    result.builder.assume_nonnegative(freedom - 1)
    centred = x - _mean(x, dims)
    return _total(centred * centred, dims) / freedom


lowers("std.correction")(lambda *arguments: _variance(*arguments).apply("sqrt"))


@lowers("linalg_vector_norm")
def _norm(result: Result, x: Array, order: Any, dims: Any, *_: Any) -> Array:
    x = x.to(result.dtype)
    if order == 1 or (order == 2 and _count(x, _axes(x, dims)) == 1):
        return _total(x.apply("abs"), dims)
    if order == 2:
        return _total(x * x, dims).apply("sqrt")
    raise Unsupported


def _peak(x: Array, dims: Any) -> Array:
    return x.reduce("maximum", _axes(x, dims))


@lowers("_softmax")
def _softmax(result: Result, x: Array, dim: int, *_: Any) -> Array:
    weights = (x - _peak(x, dim)).apply("exp")
    return weights * (1 / _total(weights, dim))


@lowers("_safe_softmax")
def _safe_softmax(result: Result, x: Array, dim: int, *_: Any) -> Array:
    x = x.to(result.dtype)
    return where(_peak(x, dim).eq(-math.inf), 0, _softmax(result, x, dim))


@lowers("_log_softmax")
def _log_softmax(result: Result, x: Array, dim: int, _: bool) -> Array:
    shifted = x - _peak(x, dim)
    return shifted - _total(shifted.apply("exp"), dim).apply("log")


@lowers("logsumexp")
def _logsumexp(result: Result, x: Array, dims: Any, _: bool) -> Array:
    peak = _peak(x, dims)
    peak = where(peak.apply("abs").eq(math.inf), 0, peak)
    return _total((x - peak).apply("exp"), dims).apply("log") + peak


lowers("_softmax_backward_data")(lambda result, g, y, dim, _: y * (g - _total(g * y, dim)))
lowers("_log_softmax_backward_data")(
    lambda result, g, y, dim, _: g - y.apply("exp") * _total(g, dim)
)

_NO_REDUCTION, _MEAN = 0, 1


@lowers("mse_loss")
def _mse_loss(result: Result, x: Array, target: Array, reduction: int) -> Array:
    error = x.to(result.dtype) - target
    if reduction == _NO_REDUCTION:
        return error * error
    return (_mean if reduction == _MEAN else _total)(error * error)


@lowers("mse_loss_backward")
def _mse_backward(result: Result, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    scale = result.full(2) / (product(x.shape) if reduction == _MEAN else 1)
    return scale * (x.to(result.dtype) - target) * grad
