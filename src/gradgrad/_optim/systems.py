"""The damped least-squares problem of one iteration, on the whole Jacobian or on a sketch of it.

A network's Jacobian J has few directions with more curvature than the damping: some hundreds,
however many weights and points there are. A sketch with a few times as many rows has about the
same curvature. It stands in for JᵀJ, while the gradient Jᵀr stays exact. So every move leads
downhill, and the iterations end at a minimum of the true loss.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._optim import ranks
from gradgrad._optim.factors import Normal
from gradgrad._optim.linearisation import Linearisation
from gradgrad._optim.memory import capacity
from gradgrad._optim.sketch import Sketch
from gradgrad._optim.weights import Weights

_ROWS_FOR_A_DIRECTION = 3
_FEWEST_ROWS, _MOST_ROWS = 256, 4096
# The whole Jacobian is used if that takes this many times the multiplications of a sketch, plus
# this many, and if it has no more than this many numbers or as many rows as a sketch may have.
_THRIFT, _FEW_PRODUCTS, _FEW_NUMBERS = 3, 1.5e9, 1 << 24
_FEW_PASSES = 512


class Solver(NamedTuple):
    move: Tensor  # The minimum of |r + J v|² + λ |v|², or an estimate of it.
    # From the residuals at the end of a move, to a move that makes up for their curvature.
    corrected: Callable[[Tensor, Tensor], Tensor]
    rank: float


class System:
    """`rank` is the number of directions that mattered last time. `seed` picks the sketch."""

    def __init__(self, linear: Linearisation, weights: Weights, rank: float, seed: int) -> None:
        counts = [int(n) for n in ranks.gathered(linear.count, weights.device).tolist()]
        slow = int(ranks.total(linear.slow_rows, weights.device))
        self._count, own = sum(counts), ranks.own_rank()
        height = _height(self._count, slow, weights, rank)
        generator = torch.Generator().manual_seed(seed * len(counts) + own)
        drawn = generator if height < self._count else None
        self._sketch = Sketch(linear.groups, height, sum(counts[:own]), drawn)
        matrix, gradient = map(ranks.summed, linear.sketched(self._sketch))
        self._normal, self._start = Normal(matrix, generator), self._sketched(linear.residual)
        self.residual, self.gradient = linear.residual, gradient
        self.scale, self.is_exact = self._normal.trace, drawn is None

    def _sketched(self, residual: Tensor) -> Tensor:
        return ranks.summed(self._sketch(residual))

    def solver(self, damping: float) -> Solver | None:
        """`None` if the damping is too small to outweigh rounding."""
        if (factor := self._normal.factor(damping)) is None:
            return None
        rank, height = factor.rank(), self._sketch.height
        if self.is_exact:
            return Solver(
                factor.fit(-self._start), lambda r, v: factor.refit(v, self._sketched(r)), rank
            )
        # The inverse of a sketched matrix is too large. Of all multiples of the move that it
        # gives, this one is nearest to the exact move on average.
        crowding = min(rank / height * (1 - height / self._count), 0.75)
        move = factor.solve(self.gradient) * -((1 - crowding) ** 2)
        straight = self._start + self._normal.matrix @ move
        return Solver(
            move, lambda r, v: move + factor.refit(v - move, self._sketched(r) - straight), rank
        )


def _height(count: int, slow: int, weights: Weights, rank: float) -> int:
    """How many rows to factor. `count` rows are the whole Jacobian, and `slow` take a pass each."""
    columns, size = weights.count, weights.wide.itemsize
    room = int(ranks.gathered(capacity(weights.device), weights.device).min().item()) // (2 * size)

    def fits(rows: int) -> bool:
        return 2 * rows * columns + 6 * min(rows, columns) ** 2 <= room

    def products(rows: int) -> int:
        return rows * columns * min(rows, columns)

    height = min(max(ceil(_ROWS_FOR_A_DIRECTION * rank), _FEWEST_ROWS), _MOST_ROWS, max(count, 1))
    is_cheap = products(count) <= _THRIFT * products(height) + _FEW_PRODUCTS
    is_small = count * columns <= _FEW_NUMBERS or count <= _MOST_ROWS
    if is_cheap and is_small and slow <= 2 * height + _FEW_PASSES and fits(count):
        return max(count, 1)
    while not fits(height) and height > _FEWEST_ROWS:
        height = max(height * 3 // 4, _FEWEST_ROWS)
    if not fits(height):
        raise ValueError(
            f"{user_location()}: for {columns:,} weights, GaussNewton would take "
            f"{2 * height * columns * size / 1e9:,.1f} GB, which is over half of the "
            f"{2 * room * size / 1e9:,.1f} GB here. Use gg.optim.LBFGS(params)."
        )
    return height
