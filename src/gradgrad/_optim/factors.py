"""The damped normal equations of a matrix B, factored in the smaller of its two spaces.

Let T be B or its transpose, whichever is tall. Cholesky's method factors TᵀT + λ at the speed of a
matrix product, but rounding in TᵀT hides a damping λ below 1e-16 of its trace. Nearly all of that
trace lies in a few directions. So a smaller damping is reached by shrinking those directions first,
with a symmetric map S, and factoring S (TᵀT + λ) S.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._optim import ranks

_PANEL = 128
_LEAST_DAMPING = 2  # In units of rounding in the trace.
_FIRST_SHRUNK = 64
_REFINEMENTS = 3
_PROBES = 8


def _gram(tall: Tensor) -> Tensor:
    """tallᵀ tall, but only where Cholesky's method reads it. That halves the work."""
    lower = tall.new_zeros(tall.shape[1], tall.shape[1])
    for start in range(0, len(lower), _PANEL):
        end = start + _PANEL
        lower[start:end, :end].addmm_(tall[:, start:end].T, tall[:, :end])
    return lower


def _noise(rows: int, columns: int, generator: torch.Generator, like: Tensor) -> Tensor:
    """Of mean 0 and variance 1. Drawn on the CPU, it is the same on every device."""
    draws = torch.rand(rows, columns, generator=generator, dtype=torch.float32, device="cpu")
    return draws.to(like).sub_(0.5).mul_(12**0.5)


class _Shrinking(NamedTuple):
    """The map S, which multiplies the orthonormal columns of `directions` by `factors`."""

    directions: Tensor
    factors: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """S times a vector, or times each row of a matrix."""
        if not len(self.factors):
            return x
        return x + ((x @ self.directions) * (self.factors - 1)) @ self.directions.T


class _Basis(NamedTuple):
    shrunk: _Shrinking
    tall: Tensor  # T S
    gram: Tensor
    least_damping: float


class Normal:
    """What the factors for all dampings share."""

    def __init__(self, matrix: Tensor, generator: torch.Generator) -> None:
        self.matrix, self.in_rows, self.generator = matrix, len(matrix) < matrix.shape[1], generator
        self._tall = matrix.T if self.in_rows else matrix
        self._basis: _Basis | None = None
        self.trace: float = ranks.of_first_rank(matrix.flatten().dot(matrix.flatten())).item()

    def factor(self, damping: float) -> "Cholesky | None":
        """`None` if the damping is too small to outweigh rounding."""
        if self._basis is None or damping < self._basis.least_damping:
            self._basis = None  # Two need not be held at once.
            self._basis = self._basis_for(damping)
        directions, factors = self._basis.shrunk
        damped = torch.addmm(
            self._basis.gram, directions * (factors.square() - 1), directions.T, alpha=damping
        )
        damped.diagonal().add_(damping)
        # The transpose of a row-major matrix is laid out as LAPACK wants it.
        upper, failed = torch.linalg.cholesky_ex(damped.T, upper=True)
        if ranks.total(bool(failed), upper.device):
            return None
        return Cholesky(self, self._basis, upper, damping)

    def _basis_for(self, damping: float) -> _Basis:
        """Shrink more and more directions, until rounding in the rest is below the damping."""
        tall, rounding = self._tall, _LEAST_DAMPING * torch.finfo(self._tall.dtype).eps
        if damping >= rounding * self.trace:
            identity = _Shrinking(tall.new_zeros(tall.shape[1], 0), tall.new_zeros(0))
            return _Basis(identity, tall, _gram(tall), rounding * self.trace)
        count = _FIRST_SHRUNK
        while True:
            count = min(count, tall.shape[1])
            # Random sums of the rows span about the largest directions, and in about their order.
            samples = _noise(count, len(tall), self.generator, tall) @ tall
            directions = torch.linalg.qr(samples.T).Q
            images = tall @ directions
            sizes = images.square().sum(0)
            rest = max(self.trace - sizes.sum().item(), 0) + 10 * rounding * self.trace
            if damping >= 2 * rounding * rest or count == tall.shape[1]:
                break
            count *= 3
        factors = (rest / count / sizes).clamp(max=1).sqrt()
        images *= factors - 1
        if self.in_rows:  # The result keeps the layout of B, in which it is read fastest.
            tall = torch.addmm(self.matrix, directions, images.T).T
        else:
            tall = torch.addmm(tall, images, directions.T)
        return _Basis(_Shrinking(directions, factors), tall, _gram(tall), 2 * rounding * rest)


class Cholesky:
    """Solves with M = BᵀB + λ."""

    def __init__(self, normal: Normal, basis: _Basis, upper: Tensor, damping: float) -> None:
        self._normal, self._upper, self._damping = normal, upper, damping
        self._tall, self._shrunk = basis.tall, basis.shrunk

    def _half(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._upper.T, columns, upper=False)

    def _inner(self, vector: Tensor) -> Tensor:
        half = self._half(vector[:, None])
        return torch.linalg.solve_triangular(self._upper, half, upper=True)[:, 0]

    def fit(self, target: Tensor) -> Tensor:
        """The v that minimises |B v - target|² + λ |v|²."""
        if self._normal.in_rows:
            return self._tall @ self._inner(self._shrunk(target))
        return self._shrunk(self._inner(target @ self._tall))

    def refit(self, move: Tensor, misfit: Tensor) -> Tensor:
        """The v that minimises |misfit + B (v - move)|² + λ |v|²."""
        if self._normal.in_rows:
            return self.fit(self._normal.matrix @ move - misfit)
        slope = misfit @ self._tall + self._damping * self._shrunk(move)
        return move - self._shrunk(self._inner(slope))

    def solve(self, gradient: Tensor) -> Tensor:
        """M⁻¹ times `gradient`."""
        if not self._normal.in_rows:
            return self._shrunk(self._inner(self._shrunk(gradient)))
        # For any y, M⁻¹ g is v + fit(y - B v), where v = (g - Bᵀy) / λ. That division magnifies
        # rounding, so y is first refined toward B M⁻¹ g, for which the second term is zero.
        matrix, taken = self._normal.matrix, gradient.new_zeros(len(self._upper))
        for _ in range(_REFINEMENTS):
            slope = gradient @ self._tall - self._damping * self._shrunk(taken)
            image = self._shrunk(self._inner(slope))
            gradient, taken = gradient - image @ matrix, taken + image
        rest = gradient / self._damping
        return rest + self.fit(taken - matrix @ rest)

    def rank(self) -> float:
        """About how many directions have more curvature than the damping: the trace of BM⁻¹Bᵀ."""
        size = len(self._upper)
        probes = _noise(_PROBES, size, self._normal.generator, self._upper).sign()
        found = size - self._damping * self._half(self._shrunk(probes).T).square().sum() / _PROBES
        return max(ranks.of_first_rank(found).item(), 0.0)
