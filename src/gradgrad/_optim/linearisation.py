"""Residuals and their Jacobian by the weights, and the plain way to get both."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import pull_back
from gradgrad._optim.sketch import Deal, Sketch
from gradgrad._optim.weights import Weights
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.tracing import without_autocast


class Rows(Protocol):
    """The Jacobian of one residual, whose entries are numbered as it is flattened."""

    groups: list[Tensor]  # The entries that can share a backward pass. Each is in one group.
    is_slow: bool  # Whether each row takes a backward pass.

    def add(
        self, matrix: Tensor, deals: Sequence[Sequence[Deal]], seeds: Tensor | None
    ) -> Tensor | None:
        """Add each group's deals to `matrix`. Give the transposed Jacobian times `seeds`."""


class RowByRow:
    """Serves for any residual. `pull` is its backward pass, from a flat seed to a vector."""

    def __init__(self, like: Tensor, pull: Callable[[Tensor], Tensor]) -> None:
        self._zeros, self._pull = like.new_zeros(like.numel()), pull
        self.groups, self.is_slow = [torch.arange(like.numel(), device=like.device)], True

    def add(
        self, matrix: Tensor, deals: Sequence[Sequence[Deal]], seeds: Tensor | None
    ) -> Tensor | None:
        rows: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for first, places, signs in deals[0]:
            for row, pair in enumerate(zip(places, signs.to(self._zeros), strict=True), first):
                rows.setdefault(row, []).append(pair)
        for row, pairs in rows.items():
            places, signs = map(torch.cat, zip(*pairs, strict=True))
            matrix[row] += self._pull(self._zeros.index_add(0, places, signs))
        return None if seeds is None else self._pull(seeds.to(self._zeros))


class Linearisation:
    """The residuals at one point, as one vector, and their Jacobian there.

    `parts` has the rows of each residual, or `None` for one that no weight leads to.
    """

    def __init__(
        self, values: Sequence[Tensor], parts: Sequence[Rows | None], weights: Weights
    ) -> None:
        self.residual, self._weights = flat(values, weights), weights
        ends = [0, *accumulate(value.numel() for value in values)]
        self._parts = [(p, ends[i], ends[i + 1]) for i, p in enumerate(parts) if p is not None]
        self.groups = [group + start for part, start, _ in self._parts for group in part.groups]
        self.count = sum(map(len, self.groups))  # Of the entries that depend on a weight.
        self.slow_rows = sum(end - start for part, start, end in self._parts if part.is_slow)

    def sketched(self, sketch: Sketch) -> tuple[Tensor, Tensor]:
        """The sketch of the Jacobian J, and the exact Jᵀr."""
        matrix = self.residual.new_zeros(sketch.height, self._weights.count)
        gradient, deals = matrix.new_zeros(self._weights.count), iter(sketch.deals)
        with without_autocast():
            for part, start, end in self._parts:
                seeds = None if sketch.is_exact else self.residual[start:end]
                pulled = part.add(matrix, [next(deals) for _ in part.groups], seeds)
                gradient += 0 if pulled is None else pulled
        return matrix, sketch(self.residual) @ matrix if sketch.is_exact else gradient

    def matrix(self) -> Tensor:
        """The whole Jacobian, with its rows in the order of the entries."""
        rows = self.residual.new_zeros(len(self.residual), self._weights.count)
        if self.count:
            rows[torch.cat(self.groups)] = self.sketched(Sketch(self.groups, self.count))[0]
        return rows


def flat(values: Sequence[Tensor], weights: Weights) -> Tensor:
    """A plain copy: a residual may be a view of a weight, or of a subclass that labels columns."""
    with without_function_modes():
        pieces = [value.detach().flatten().to(weights.device, weights.wide) for value in values]
        return torch.cat([torch.empty(0, dtype=weights.wide, device=weights.device), *pieces])


def by_autograd(residuals: Sequence[Tensor], weights: Weights) -> Linearisation:
    """It serves only until the parameters are next written to."""

    def rows(residual: Tensor) -> RowByRow:
        def pull(seed: Tensor) -> Tensor:
            with higher_order():
                seeds = [seed.view(residual.shape)]
                return weights.joined(
                    pull_back([residual], weights.parameters, seeds, attach=False)
                )

        return RowByRow(residual.detach().as_subclass(Tensor), pull)

    parts = [rows(r) if r.requires_grad and r.numel() else None for r in residuals]
    return Linearisation(residuals, parts, weights)
