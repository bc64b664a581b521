"""Rules for batches of small matrices: LU factors, and the solutions and inverses from them.

Each step of the elimination works on whole matrices under a constant mask. So a factorisation takes
a few primitives for each column, all steps share their kernels, and no step branches on the data.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import FLOATS
from gradgrad._backend.lower.indexing import gathered
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._backend.lower.structural import identity, joined, narrowed, positions
from gradgrad._ir.primitives import Unsupported

# LAPACK is quicker on larger matrices, and on so few that they cannot fill a vector's lanes.
_LARGEST, _ALWAYS, _FEWEST = 16, 3, 8


class _Factors(NamedTuple):
    """LAPACK's form. `swaps` has, for each row, the later row that it was exchanged with."""

    lu: Array
    swaps: list[Array]


def _order(matrices: Array, *others: Array) -> int:
    """How many rows each of `matrices` has, if they are square and worth native code."""
    builder, size = matrices.builder, matrices.shape[-1]
    # On a GPU these steps would be a chain of barriers, and cuSOLVER has batched kernels.
    if builder.limits.device.type != "cpu":
        raise Unsupported
    if matrices.dtype not in FLOATS or any(x.dtype != matrices.dtype for x in others):
        raise Unsupported
    if not isinstance(size, int) or size != matrices.shape[-2] or size > _LARGEST:
        raise Unsupported
    if size > _ALWAYS and builder.estimate(builder.length, *matrices.shape[:-2]) < _FEWEST:
        raise Unsupported
    return size


def _row(x: Array, k: int) -> Array:
    return narrowed(x, x.rank - 2, k, 1)


def _column(x: Array, k: int) -> Array:
    return narrowed(x, x.rank - 1, k, 1)


def _transposed(x: Array) -> Array:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _mask(size: int, compare: Callable[[Any, int], Any], k: int) -> torch.Tensor:
    return compare(torch.arange(size, device="cpu"), k)[:, None]


def _rows(x: Array, compare: Callable[[Any, int], Any], k: int) -> Array:
    """A column that tells which rows of `x` compare so with row `k`."""
    return x.seen(x.builder.table(_mask, x.shape[-2], compare, k))


def _numbers(x: Array) -> Array:
    """A column of the number of each row of `x`."""
    return x.seen(x.builder.table(positions, x.shape[-2], x.dtype).insert(1))


def _exchanged(x: Array, k: int, other: Array) -> tuple[Array, Array]:
    """`x` with the rows `k` and `other` exchanged, and its new row `k`."""
    is_other = _numbers(x).eq(other)
    chosen = where(is_other, x, 0)
    chosen = chosen.reduce("add", [chosen.rank - 2])
    return where(_rows(x, operator.eq, k), chosen, where(is_other, _row(x, k), x)), chosen


def _factorised(x: Array) -> _Factors:
    """By elimination with partial pivoting. As in LAPACK, a zero pivot divides nothing."""
    last, down, swaps = _order(x) - 1, [x.rank - 2], []
    for k in range(last):
        column, below = _column(x, k), _rows(x, operator.gt, k)
        sizes = where(_rows(x, operator.ge, k), column.apply("abs"), -1)
        is_largest = sizes.eq(sizes.reduce("maximum", down))
        swaps.append(where(is_largest, _numbers(x), last).reduce("minimum", down))
        column = where(_numbers(x).eq(swaps[-1]), _row(column, k), column)
        x, top = _exchanged(x, k, swaps[-1])
        pivot = _column(top, k)
        factors = column / where(pivot.eq(0), 1, pivot)
        rest = where(_transposed(below), x - factors * top, x)
        x = where(below, where(_transposed(_rows(x, operator.eq, k)), factors, rest), x)
    return _Factors(x, swaps)


def _substituted(triangle: Array, b: Array, *, down: bool, divides: bool) -> Array:
    """The solution for one triangle of `triangle`. Without `divides`, its diagonal is ones."""
    rows = range(int(triangle.shape[-1]))[:: 1 if down else -1]
    for k in rows if divides else rows[:-1]:
        column, known = _column(triangle, k), _row(b, k)
        if divides:
            known = known / _row(column, k)
            b = where(_rows(b, operator.eq, k), known, b)
        if k != rows[-1]:
            b = where(_rows(b, operator.gt if down else operator.lt, k), b - column * known, b)
    return b


def _permuted(b: Array, factors: _Factors, *, back: bool) -> Array:
    """The rows of `b` in the order of the factors' rows, or `back` from that order."""
    if not factors.swaps:
        return b
    origins = _numbers(factors.lu)
    for k, other in enumerate(factors.swaps):
        origins = _exchanged(origins, k, other)[0]
    moves = origins.eq(_transposed(_numbers(factors.lu)))
    moves = _transposed(moves) if back else moves
    moves, rows = moves.seen(moves.view.insert(moves.rank)), b.seen(b.view.insert(b.rank - 2))
    terms = where(moves, rows, 0)
    total = terms.reduce("add", [terms.rank - 2])
    return total.seen(total.view.reshape((*total.shape[:-2], total.shape[-1])))


def _solved(factors: _Factors, b: Array, *, left: bool = True, adjoint: bool = False) -> Array:
    if not left:
        return _transposed(_solved(factors, _transposed(b), adjoint=not adjoint))
    if b.shape[-2] != factors.lu.shape[-1]:
        raise Unsupported
    triangles = _transposed(factors.lu) if adjoint else factors.lu
    b = b if adjoint else _permuted(b, factors, back=False)
    b = _substituted(triangles, b, down=True, divides=adjoint)
    b = _substituted(triangles, b, down=False, divides=not adjoint)
    return _permuted(b, factors, back=True) if adjoint else b


def _integers(x: Array) -> Array:
    return x.seen(x.builder.map("cast", [x.view], torch.int32))


def _pivots(result: Result, factors: _Factors) -> Array:
    """As LAPACK gives them, counted from one."""
    lu = factors.lu
    last = lu.seen(lu.like(len(factors.swaps)).view.expand((*lu.shape[:-2], 1, 1)))
    swaps = [swap.seen(swap.view.expand(last.shape)) for swap in (*factors.swaps, last)]
    together = joined(Result(result.builder, [lu.shape], lu.dtype), swaps, -1)
    return _integers(together + 1)


def _info(factors: _Factors) -> Array:
    """The first zero on the diagonal, counted from one, or 0 if there is none."""
    lu, size = factors.lu, factors.lu.shape[-1]
    is_pivot = lu.seen(lu.builder.table(identity, size, torch.bool))
    first = where(is_pivot & lu.eq(0), _numbers(lu) + 1, size + 1)
    first = first.reduce("minimum", [lu.rank - 2, lu.rank - 1])
    return _integers(where(first > size, 0, first))


@lowers("linalg_lu_factor_ex")
def _lu_factor(result: Result, x: Array, pivots: bool, checks: bool) -> list[Array]:
    if checks or not pivots:
        raise Unsupported
    factors = _factorised(x)
    return [factors.lu, _pivots(result, factors), _info(factors)]


@lowers("linalg_lu_solve")
def _lu_solve(
    result: Result, lu: Array, pivots: Array, b: Array, left: bool, adjoint: bool
) -> Array:
    size = _order(lu, b)
    if size == 1 or pivots.dtype != torch.int32 or pivots.shape != lu.shape[:-1]:
        raise Unsupported
    # A gather reports a pivot that is out of range, and PyTorch then raises its error.
    numbers = lu.seen(lu.builder.table(positions, size, lu.dtype))
    rows = gathered(numbers, pivots.to(torch.int64) - 1)
    rows = rows.seen(rows.view.insert(rows.rank))
    return _solved(
        _Factors(lu, [_row(rows, k) for k in range(size)]), b, left=left, adjoint=adjoint
    )


@lowers("_linalg_solve_ex")
def _solve(result: Result, x: Array, b: Array, left: bool, checks: bool) -> list[Array]:
    _order(x, b)
    is_vector = b.rank == 1 or b.shape == x.shape[:-1]
    if checks or (is_vector and not left):
        raise Unsupported
    factors = _factorised(x)
    solution = _solved(factors, b.seen(b.view.insert(b.rank)) if is_vector else b, left=left)
    return [solution, factors.lu, _pivots(result, factors), _info(factors)]


@lowers("linalg_inv_ex")
def _inverse(result: Result, x: Array, checks: bool) -> list[Array]:
    if checks:
        raise Unsupported
    factors = _factorised(x)
    ones = x.seen(x.builder.table(identity, x.shape[-1], x.dtype))
    return [_solved(factors, ones), _info(factors)]
