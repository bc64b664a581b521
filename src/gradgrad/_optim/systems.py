"""The damped least-squares problem of one iteration, solved in the cheapest space."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._optim.linearisation import Linearisation
from gradgrad._optim.memory import capacity
from gradgrad._optim.weights import Weights
from gradgrad.errors import NotDifferentiableError

# Given the residuals r at the end of a move d, the v that minimises |r + J (v - d)|² + λ |v|².
Solver = Callable[[Tensor, Tensor], Tensor]

_LARGEST_DENSE = 8192  # Factoring a larger matrix takes longer than the products that replace it.
_KEPT_NUMBERS = 1 << 23  # A Jacobian of up to this size is kept, to save a backward pass.
_MOST_PRODUCTS = 500
_MISFIT = 1e-3
_PANEL = 128


class System:
    """Each residual is scaled here, so that the sum of all squares is the loss."""

    gradient: Tensor  # Jᵀr, which is half the gradient of the loss.
    scale: float  # About the largest curvature.

    def __init__(self, linear: Linearisation, weights: Weights) -> None:
        self._linear, self._weights = linear, weights
        self._sizes = [len(value) for value in linear.values]
        self._starts = [0, *accumulate(self._sizes)]
        self._factors = [max(size, 1) ** -0.5 for size in self._sizes]
        self.residual = scaled(linear.values, weights.wide)

    def solver(self, damping: float) -> Solver | None:
        """`None` if the damping is too small to outweigh rounding."""
        raise NotImplementedError

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor, float]]:
        for index, entries, rows in self._linear.blocks():
            yield entries + self._starts[index], rows.to(self._weights.wide), self._factors[index]

    def _slope(self, residual: Tensor) -> Tensor:
        return self.gradient if residual is self.residual else self._pull(residual)

    def _pull(self, vector: Tensor) -> Tensor:
        parts = zip(vector.split(self._sizes), self._factors, self._linear.values, strict=True)
        seeds = [(part * factor).to(like.dtype) for part, factor, like in parts]
        return self._linear.pull(seeds).to(vector.dtype)


def scaled(values: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([value.to(dtype) * max(len(value), 1) ** -0.5 for value in values])


def system_for(linear: Linearisation, weights: Weights, damping: float) -> System:
    rows, columns = sum(map(len, linear.values)), weights.count
    smaller = min(rows, columns)
    room = capacity(weights.device) // (4 * weights.wide.itemsize)
    # The space of the rows needs all of the Jacobian at once.
    held = smaller * (2 * smaller + (columns if rows < columns else 0))
    most = max(1, min(smaller, _MOST_PRODUCTS, room // columns))
    if smaller > _LARGEST_DENSE or held > room:
        return MatrixFree(linear, weights, most, damping)
    if linear.passes() > 4 * _MOST_PRODUCTS:  # Rows mix, and there are many.
        with suppress(RuntimeError):
            return MatrixFree(linear, weights, most, damping)
    return InRows(linear, weights) if rows < columns else InWeights(linear, weights)


def _add_gram(lower: Tensor, block: Tensor, factor: float) -> None:
    """Add `factor` times blockᵀ block, but only where Cholesky reads. That halves the work."""
    for start in range(0, len(lower), _PANEL):
        end = start + _PANEL
        lower[start:end, :end].addmm_(block[:, start:end].T, block[:, :end], alpha=factor)


def _inverse(lower: Tensor, damping: float) -> Callable[[Tensor], Tensor] | None:
    damped = lower.clone()
    damped.diagonal().add_(damping)
    # The transpose of a row-major matrix is laid out as LAPACK wants it.
    upper, failed = torch.linalg.cholesky_ex(damped.T, upper=True)

    def solve(vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(upper.T, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(upper, half, upper=True)[:, 0]

    return None if failed else solve


class InWeights(System):
    """v = -(JᵀJ + λ)⁻¹ Jᵀr, with JᵀJ summed over blocks of rows."""

    def __init__(self, linear: Linearisation, weights: Weights) -> None:
        super().__init__(linear, weights)
        self._gram = self.residual.new_zeros(weights.count, weights.count)
        self.gradient = self.residual.new_zeros(weights.count)
        keeps = len(self.residual) * weights.count <= _KEPT_NUMBERS
        self._kept: list[tuple[Tensor, Tensor, float]] | None = [] if keeps else None
        for entries, rows, factor in self._blocks():
            _add_gram(self._gram, rows, factor**2)
            self.gradient.addmv_(rows.T, self.residual[entries], alpha=factor)
            if self._kept is not None:
                self._kept.append((entries, rows, factor))
        self.scale = self._gram.diagonal().max().item()

    def _pull(self, vector: Tensor) -> Tensor:
        if self._kept is None:
            return super()._pull(vector)
        total = torch.zeros_like(self.gradient)
        for entries, rows, factor in self._kept:
            total.addmv_(rows.T, vector[entries], alpha=factor)
        return total

    def solver(self, damping: float) -> Solver | None:
        inverse = _inverse(self._gram, damping)
        return inverse and (lambda r, d: d - inverse(self._slope(r) + damping * d))


class InRows(System):
    """v = -Jᵀ (JJᵀ + λ)⁻¹ r."""

    def __init__(self, linear: Linearisation, weights: Weights) -> None:
        super().__init__(linear, weights)
        count = len(self.residual)
        self._jacobian = self.residual.new_zeros(count, weights.count)
        for entries, rows, factor in self._blocks():
            self._jacobian.index_copy_(0, entries, rows * factor)
        self._gram = self.residual.new_zeros(count, count)
        _add_gram(self._gram, self._jacobian.T, 1.0)
        self.gradient = self.residual @ self._jacobian
        self.scale = self._gram.diagonal().max().item()

    def solver(self, damping: float) -> Solver | None:
        inverse = _inverse(self._gram, damping)
        return inverse and (lambda r, d: inverse(self._jacobian @ d - r) @ self._jacobian)


class MatrixFree(System):
    """Solves in the Krylov space of JᵀJ and the gradient, which serves for every damping."""

    def __init__(self, linear: Linearisation, weights: Weights, most: int, damping: float) -> None:
        super().__init__(linear, weights)
        self.gradient = self._pull(self.residual)
        basis = self.gradient.new_empty(most, weights.count)
        diagonal: list[float] = []
        beside: list[float] = []
        vector, length = self.gradient, self.gradient.norm().item()
        # The misfit of the damped solution so far, as a fraction of the gradient.
        misfit, pivot = 1.0, math.inf
        while len(diagonal) < most and 0 < length < math.inf and misfit > _MISFIT:
            count = len(diagonal)
            basis[count] = vector / length
            pushed = scaled(linear.push(basis[count].to(weights.dtype)), weights.wide)
            if not count:
                self._check_transpose(pushed, length)
            diagonal.append(pushed.dot(pushed).item())
            beside.append(length)
            vector = self._pull(pushed)
            # Rounding would soon cost Lanczos's vectors their orthogonality.
            for _ in range(2):
                vector -= (basis[: count + 1] @ vector) @ basis[: count + 1]
            pivot = diagonal[-1] + damping - length**2 / pivot
            length = vector.norm().item()
            if not (pivot > 0 and length > weights.epsilon * diagonal[0]):
                break
            misfit *= length / pivot
        self._basis = basis[: len(diagonal)]
        self._gram = basis.new_tensor(diagonal).diag()
        self._gram.diagonal(-1).copy_(basis.new_tensor(beside[1:]))
        self.scale = self._gram.max().item() if diagonal else 0.0

    def solver(self, damping: float) -> Solver | None:
        inverse, basis = _inverse(self._gram, damping), self._basis
        return inverse and (
            lambda r, d: d - inverse(basis @ (self._slope(r) + damping * d)) @ basis
        )

    def _check_transpose(self, pushed: Tensor, length: float) -> None:
        """r·(J g) is |g|², unless autograd could not follow the backward pass and gave zeros."""
        slack = self._weights.epsilon**0.5 * self.residual.norm() * pushed.norm()
        if (self.residual.dot(pushed) - length).abs() > 0.01 * length + slack:
            raise NotDifferentiableError(
                f"{user_location()}: at this size GaussNewton must differentiate the residuals' "
                "backward pass, and a custom Function does not allow that. Give it a twin with "
                "gg.register, or use gg.optim.LBFGS."
            )
