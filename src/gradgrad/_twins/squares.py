"""The square of each operator that is a square root, written without the root.

Each function takes its operator's arguments. It gives None if the call is no Euclidean norm, and
otherwise a function that computes the square. `_autodiff/roots.py` says when that is needed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgrad._autodiff.roots import AT_A_KINK, SQUARES, Lazy
from gradgrad._torch import kernels
from gradgrad._twins.precision import widened

Square = TypeVar("Square", bound=Callable[..., Lazy | None])

_aten = torch.ops.aten


def _square_of(*ops: Any) -> Callable[[Square], Square]:
    def declare(square: Square) -> Square:
        for op in ops:
            overloads = [getattr(op, name) for name in getattr(op, "overloads", tuple)()]
            SQUARES.update(dict.fromkeys((op, *overloads), square))
        return square

    return declare


def _squared(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else widened(x) * widened(x)


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _squared(x).sum(None if dim in ((), []) else dim, keepdim=keepdim)


_ABS = torch.abs, Tensor.abs, Tensor.__abs__, torch.absolute, Tensor.absolute, _aten.abs


def _complex_absolute(input: Tensor, out: None = None) -> Tensor | None:
    """At a complex zero the kernel has a curvature of 0, as at a real one, but NaN from order 3."""
    if not input.is_complex():
        return None
    flat = input == 0
    return input.masked_fill(flat, 1).abs().masked_fill(flat, 0)


AT_A_KINK.update(dict.fromkeys(_ABS, _complex_absolute))


@_square_of(*_ABS)
def _absolute(input: Tensor, out: None = None) -> Lazy:
    return lambda: _squared(input)


@_square_of(torch.linalg.vector_norm, _aten.linalg_vector_norm)
def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Lazy | None:
    dim, keepdim = options.get("axis", dim), options.get("keepdims", keepdim)
    is_euclidean = isinstance(ord, int | float) and ord == 2
    return (lambda: _sum(x, dim, keepdim)) if is_euclidean else None


@_square_of(torch.norm, Tensor.norm)
def _norm(input: Tensor, p: Any = "fro", *args: Any, **options: Any) -> Lazy | None:
    return _vector_norm(input, 2 if p is None or p == "fro" else p, *args[:2], **options)


@_square_of(torch.linalg.matrix_norm)
def _matrix_norm(
    input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **options: Any
) -> Lazy | None:
    return _vector_norm(input, 2, dim, keepdim, **options) if ord == "fro" else None


@_square_of(torch.linalg.norm)
def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Lazy | None:
    dim = options.pop("axis", dim)
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    if ord is None or ord == "fro":
        return _vector_norm(input, 2, dim, keepdim, **options)
    return _vector_norm(input, ord, dim, keepdim, **options) if axes == 1 else None


@_square_of(torch.dist, Tensor.dist)
def _dist(input: Tensor, other: Tensor, p: float = 2) -> Lazy | None:
    return (lambda: _sum(input - other)) if p == 2 else None


@_square_of(torch.pairwise_distance)
def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Lazy | None:
    return (lambda: _sum(x1 - x2 + eps, -1, keepdim)) if p == 2 else None


@_square_of(torch.cdist, kernels.cdist)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Lazy | None:
    def square() -> Tensor:
        # Only its derivatives are used, so the rounding of this sum does no harm.
        a, b = widened(x1), widened(x2)
        return _sum(a, -1).unsqueeze(-1) + _sum(b, -1).unsqueeze(-2) - 2 * a @ b.mT

    return square if p == 2 else None


@_square_of(torch.pdist)
def _pdist(input: Tensor, p: float = 2) -> Lazy | None:
    def square() -> Tensor:
        first, second = torch.triu_indices(input.shape[0], input.shape[0], 1, device=input.device)
        return _sum(input.index_select(0, first) - input.index_select(0, second), -1)

    return square if p == 2 else None


@_square_of(torch.std, Tensor.std, torch.std_mean, _aten.std)
def _std(*args: Any, **kwargs: Any) -> Lazy:
    return lambda: torch.var(*args, **kwargs)
