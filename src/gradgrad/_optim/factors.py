"""The damped normal equations of a matrix B, factored in the smaller of its two spaces.

Let T be B or its transpose, whichever is tall. Cholesky's method factors TᵀT + λ at the speed of a
matrix product, but rounding in TᵀT hides a damping λ below 1e-16 of its trace. A smaller damping
is reached by refining: a rough factor U is divided out of T, and the well-conditioned T U⁻¹ is
factored in its turn.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._optim import ranks

_PANEL = 128
# In units of rounding in the trace: the damping of the rough factor, and the least that is
# attempted without one.
_ROUGH, _LEAST_PLAIN = 16, 0.25
_PROBES = 8


def _gram(tall: Tensor) -> Tensor:
    """tallᵀ tall, but only where Cholesky's method reads it. That halves the work."""
    lower = tall.new_zeros(tall.shape[1], tall.shape[1])
    for start in range(0, len(lower), _PANEL):
        end = start + _PANEL
        lower[start:end, :end].addmm_(tall[:, start:end].T, tall[:, :end])
    return lower


def _cholesky(lower: Tensor) -> Tensor | None:
    # The transpose of a row-major matrix is laid out as LAPACK wants it.
    upper, failed = torch.linalg.cholesky_ex(lower.T, upper=True)
    return None if ranks.total(bool(failed), lower.device) else upper


def _over(upper: Tensor | None, vector: Tensor) -> Tensor:
    """U⁻¹ times a vector."""
    if upper is None:
        return vector
    return torch.linalg.solve_triangular(upper, vector[:, None], upper=True)[:, 0]


def _over_transposed(upper: Tensor | None, vector: Tensor) -> Tensor:
    if upper is None:
        return vector
    return torch.linalg.solve_triangular(upper.T, vector[:, None], upper=False)[:, 0]


class _Basis(NamedTuple):
    """T = `tall` `rough`, where no `rough` stands for the identity."""

    tall: Tensor
    rough: Tensor | None
    gram: Tensor
    metric: Tensor | None  # The identity, in this basis.


class Normal:
    """What the factors for all dampings share."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.in_rows = matrix, len(matrix) < matrix.shape[1]
        tall = matrix.T if self.in_rows else matrix
        self._basis = _Basis(tall, None, _gram(tall), None)
        self.trace: float = ranks.of_first_rank(self._basis.gram.diagonal().sum()).item()

    def factor(self, damping: float) -> "Cholesky | None":
        """`None` if the damping is too small to outweigh rounding."""
        rounding = torch.finfo(self.matrix.dtype).eps * self.trace
        found = None
        if self._basis.rough is not None or damping >= _LEAST_PLAIN * rounding:
            found = self._factor(damping)
        if found is None and self._basis.rough is None and self._refine(_ROUGH * rounding):
            found = self._factor(damping)
        return found

    def _factor(self, damping: float) -> "Cholesky | None":
        basis = self._basis
        if basis.metric is None:
            damped = basis.gram.clone()
            damped.diagonal().add_(damping)
        else:
            damped = torch.add(basis.gram, basis.metric, alpha=damping)
        upper = _cholesky(damped)
        return None if upper is None else Cholesky(self, basis, upper, damping)

    def _refine(self, damping: float) -> bool:
        if (first := self._factor(damping)) is None:
            return False
        rough = first.upper
        identity = torch.eye(len(rough), dtype=rough.dtype, device=rough.device)
        inverse = torch.linalg.solve_triangular(rough, identity, upper=True)
        tall = torch.linalg.solve_triangular(rough, self._basis.tall, upper=True, left=False)
        self._basis = _Basis(tall, rough, _gram(tall), _gram(inverse))
        return True


class Cholesky:
    """Solves with M = BᵀB + λ."""

    def __init__(self, normal: Normal, basis: _Basis, upper: Tensor, damping: float) -> None:
        self._matrix, self._in_rows = normal.matrix, normal.in_rows
        self._tall, self._rough, self.upper, self._damping = basis.tall, basis.rough, upper, damping

    def _inner(self, vector: Tensor) -> Tensor:
        return _over(self.upper, _over_transposed(self.upper, vector))

    def fit(self, target: Tensor) -> Tensor:
        """The v that minimises |B v - target|² + λ |v|²."""
        if self._in_rows:
            return self._tall @ self._inner(_over_transposed(self._rough, target))
        return _over(self._rough, self._inner(target @ self._tall))

    def refit(self, move: Tensor, misfit: Tensor) -> Tensor:
        """The v that minimises |misfit + B (v - move)|² + λ |v|²."""
        if self._in_rows or self._rough is not None:
            return self.fit(self._matrix @ move - misfit)
        return move - self._inner(misfit @ self._matrix + self._damping * move)

    def solve(self, gradient: Tensor) -> Tensor:
        """M⁻¹ times `gradient`."""
        if not self._in_rows:
            return _over(self._rough, self._inner(_over_transposed(self._rough, gradient)))
        image = _over(self._rough, self._inner(gradient @ self._tall))
        found = (gradient - image @ self._matrix) / self._damping
        # That difference cancels, and B magnifies its rounding. But B times the answer is known.
        return found + self.fit(image - self._matrix @ found)

    def rank(self, generator: torch.Generator) -> float:
        """About how many directions have more curvature than the damping: the trace of BM⁻¹Bᵀ."""
        size = len(self.upper)
        signs = torch.randint(2, (size, _PROBES), generator=generator, device="cpu") * 2 - 1
        probes = signs.to(self.upper)
        for upper in (self._rough, self.upper):
            if upper is not None:
                probes = torch.linalg.solve_triangular(upper.T, probes, upper=False)
        found = size - self._damping * probes.square().sum() / _PROBES
        return max(ranks.of_first_rank(found).item(), 0.0)
