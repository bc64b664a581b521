"""Vector norms and distances.

A norm has a kink at zero. Its slope there is zero, by PyTorch's convention. Its curvature is NaN
in a direction that leaves zero, and zero in one that does not, as on the diagonal of `cdist(x, x)`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import KINKED, twin_of
from gradgrad._autodiff.reverse import is_pushing_forward
from gradgrad._autodiff.rules import through_reverse
from gradgrad._torch import kernels
from gradgrad._torch.interception import carries_tangents
from gradgrad._twins.criteria import reduced
from gradgrad._twins.kinks import kink
from gradgrad._twins.precision import autocasts, cast, undifferentiated, widened
from gradgrad._twins.spectral import decomposed

# Past this many coordinates, the differences of many points take too much memory.
_MOST_COORDINATES = 16
# `cdist` multiplies matrices past this many rows, and that route has higher derivatives.
_MOST_ROWS = 25
# The matrix norms that are functions of the singular values.
_SPECTRAL = ("nuc", 2, -2)

KINKED.add(torch.linalg.vector_norm)


def _is_forward() -> bool:
    return carries_tangents() or is_pushing_forward()


def _norm(x: Tensor, p: float, dim: Any, keepdim: bool = False) -> Tensor:
    if p == 0:
        return (x != 0).sum(dim, keepdim=keepdim) + 0 * x.sum(dim, keepdim=keepdim)
    if p == 1:
        return x.abs().sum(dim, keepdim=keepdim)
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dim, keepdim)
    if p % 2 == 0 and p > 0:
        powers = x * x if p == 2 else x**p
    else:
        # The slope in a zero entry counts as zero, where the power's own might be infinite.
        flat = (x == 0) & (p < 1)
        powers = (x.abs().masked_fill(flat, 1) ** p).masked_fill(flat, 0 if p > 0 else math.inf)
    total = powers.sum(dim, keepdim=True)
    kinked = (total == 0) | (total.isinf() & (p < 0))
    away = total.masked_fill(kinked, 1) ** (1 / p)
    norm = kink(x, kinked).sum(dim, keepdim=True).where(kinked, away)
    return norm if keepdim else norm.squeeze(dim)


@twin_of(torch.linalg.vector_norm, forward_only=True)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """The forward rule gives a curvature of zero at the kink, and breaks its own graph."""
    if not x.is_floating_point() or x.numel() == 0 or not isinstance(ord, int | float):
        return NotImplemented
    reference = undifferentiated(torch.linalg.vector_norm, x, ord, dim, keepdim, dtype=dtype)
    dim = tuple(range(x.dim())) if dim in (None, (), []) else dim
    return cast(_norm(widened(cast(x, reference.dtype)), ord, dim, keepdim), reference.dtype)


@twin_of(torch.linalg.matrix_norm)
def matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    if ord in _SPECTRAL:
        return decomposed(torch.linalg.matrix_norm, input, ord, dim, keepdim, dtype=dtype)
    if not _is_forward():
        return NotImplemented
    if ord in (1, -1, math.inf, -math.inf):
        if not carries_tangents():
            return NotImplemented
        return through_reverse(torch.linalg.matrix_norm, input, ord, dim, keepdim, dtype=dtype)
    if ord != "fro" or len(dim) != 2:
        return NotImplemented
    return vector_norm(input, 2, dim, keepdim, dtype=dtype)


@twin_of(torch.linalg.norm)
def norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    dim, keepdim = options.pop("axis", dim), options.pop("keepdims", keepdim)
    axes = input.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    if not _is_forward() and not (axes == 2 and ord in _SPECTRAL):
        return NotImplemented
    if ord is None and (dim is None or axes <= 2):
        return vector_norm(input, 2, dim, keepdim, **options)
    if axes == 2:
        return matrix_norm(input, ord, dim or (-2, -1), keepdim, **options)
    return vector_norm(input, ord, dim, keepdim, **options) if axes == 1 else NotImplemented


@twin_of(torch.dist, Tensor.dist)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Any:
    return vector_norm(input - other, p)


@twin_of(torch.pairwise_distance, forward_only=True)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@twin_of(torch.cosine_similarity, forward_only=True)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    dtype = undifferentiated(torch.cosine_similarity, x1, x2, dim, eps).dtype
    pair = torch.broadcast_tensors(widened(cast(x1, dtype)), widened(cast(x2, dtype)))
    first, second = (x / _norm(x, 2, dim, keepdim=True).clamp_min(eps) for x in pair)
    return cast((first * second).sum(dim), dtype)


@twin_of(torch.triplet_margin_loss, forward_only=True)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 1,
) -> Any:
    dtype = undifferentiated(torch.triplet_margin_loss, anchor, positive, negative).dtype
    near, far = (torch.pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    if swap:
        far = far.minimum(torch.pairwise_distance(positive, negative, p, eps))
    return cast(reduced((margin + near - far).clamp_min(0), reduction), dtype)


def _root(variance: Tensor) -> Tensor:
    return variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)


@twin_of(torch.std, Tensor.std, forward_only=True)
def std(*args: Any, **kwargs: Any) -> Tensor:
    return _root(torch.var(*args, **kwargs))


@twin_of(torch.std_mean, forward_only=True)
def std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(*args, **kwargs)
    return _root(variance), mean


@twin_of(kernels.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Any:
    if x1.dim() < 2 or x2.dim() < 2 or x1.shape[-1] == 0:
        return NotImplemented
    wide = p == 2 and compute_mode != 2 and x1.shape[-1] > _MOST_COORDINATES
    if wide and (compute_mode == 1 or x1.shape[-2] > _MOST_ROWS or x2.shape[-2] > _MOST_ROWS):
        return _by_products(x1, x2) if carries_tangents() else NotImplemented
    if p < 0 or x1.shape[-1] != x2.shape[-1] or not _take_part(x1, x2):
        return NotImplemented
    distances = _norm(widened(x1).unsqueeze(-2) - widened(x2).unsqueeze(-3), p, -1)
    return distances if autocasts(x1) else cast(distances, x1.dtype)


def _take_part(x1: Tensor, x2: Tensor) -> bool:
    same = x1.dtype == x2.dtype or autocasts(x1)
    return same and x1.is_floating_point() and x2.is_floating_point()


def _by_products(x1: Tensor, x2: Tensor) -> Tensor:
    dtype = undifferentiated(kernels.cdist, x1, x2, 2.0, 1).dtype
    lengths = (x1 * x1).sum(-1).unsqueeze(-1) + (x2 * x2).sum(-1).unsqueeze(-2)
    return cast(_root((lengths - 2 * x1 @ x2.mT).clamp_min(0)), dtype)


@twin_of(torch.pdist)
def pdist(input: Tensor, p: float = 2) -> Any:
    if input.dim() != 2 or p < 0 or not input.is_floating_point() or input.shape[1] == 0:
        return NotImplemented
    first, second = torch.triu_indices(input.shape[0], input.shape[0], 1, device=input.device)
    x = widened(input)
    distances = _norm(x.index_select(0, first) - x.index_select(0, second), p, -1)
    return distances if autocasts(input) else cast(distances, input.dtype)
