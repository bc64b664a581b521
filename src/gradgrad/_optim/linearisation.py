"""Residuals and their Jacobian by the weights, and the plain way to get both."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import pull_back, zeros_for_none
from gradgrad._effects.calls import BACKWARD
from gradgrad._effects.watchers import Watcher
from gradgrad._ir.location import user_location
from gradgrad._optim.memory import block_rows
from gradgrad._optim.weights import Weights
from gradgrad._torch.pytree import tree_leaves
from gradgrad._torch.tracing import versions

Block = tuple[int, Tensor, Tensor]  # Which residual, which of its entries, and their rows.


class Linearisation(Protocol):
    """The Jacobian at the weights that the parameters hold. Residuals are flat tensors here."""

    values: list[Tensor]

    def passes(self) -> int:
        """How many backward passes `blocks` takes."""

    def blocks(self) -> Iterator[Block]:
        """Each row that may be other than zero, once."""

    def pull(self, seeds: Sequence[Tensor]) -> Tensor:
        """The transposed Jacobian times `seeds`."""

    def push(self, move: Tensor) -> list[Tensor]:
        """The Jacobian times `move`."""


def _refuse_backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Catches the closure of another optimizer, whose loss would pass for a single residual."""
    if func in BACKWARD:
        raise TypeError(
            f"{user_location()}: the residuals call backward(). Return the tensors that should "
            "be zero, before they are squared; or pass this closure to gg.optim.Broyden."
        )


def evaluate(residuals: Callable[[], Any]) -> list[Tensor]:
    with torch.enable_grad(), Watcher(_refuse_backward), higher_order():
        leaves = [leaf for leaf in tree_leaves(residuals()) if leaf is not None]
    for leaf in leaves or [None]:
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            given = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else repr(leaf)
            raise TypeError(
                f"{user_location()}: the residuals hold {given}. Return real tensors that should "
                "be zero, alone or in a list or dict; for a complex one, torch.view_as_real(r)."
            )
    return leaves


def flat(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Plain copies: a residual may be a view of a weight, or of a subclass that labels columns."""
    return [output.detach().as_subclass(Tensor).flatten().clone() for output in outputs]


def check_callable(residuals: Any) -> None:
    if not callable(residuals):
        raise TypeError(
            f"{user_location()}: residuals must be a function of no arguments, not "
            f"{type(residuals).__name__}. Pass one such as `lambda: model(x) - y`."
        )


def row_by_row(
    value: Tensor, columns: int, pull: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows for one flat residual, with a backward pass for each."""

    def row(entry: int) -> Tensor:
        seed = torch.zeros_like(value)
        seed[entry] = 1
        return pull(seed)

    for entries in torch.arange(len(value), device=value.device).split(block_rows(columns)):
        if len(entries):
            yield entries, torch.stack([row(entry) for entry in entries.tolist()])


class Eager:
    """Works from the autograd graph of an evaluation, so it serves for any function."""

    def __init__(
        self, residuals: Callable[[], Any], outputs: list[Tensor], weights: Weights
    ) -> None:
        self._residuals, self._outputs, self._weights = residuals, outputs, weights
        self._versions = versions(weights.parameters)
        self.values = flat(outputs)

    def passes(self) -> int:
        return sum(output.numel() for output in self._outputs if output.requires_grad)

    def blocks(self) -> Iterator[Block]:
        for index, (output, value) in enumerate(zip(self._outputs, self.values, strict=True)):

            def pull(seed: Tensor, output: Tensor = output) -> Tensor:
                return self._weights.joined(self._gradients([output], [seed]))

            if output.requires_grad:
                for entries, rows in row_by_row(value, self._weights.count, pull):
                    yield index, entries, rows

    def _gradients(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], *, attach: bool = False
    ) -> list[Tensor | None]:
        with torch.set_grad_enabled(attach), higher_order():
            shaped = [seed.view(y.shape) for seed, y in zip(seeds, outputs, strict=True)]
            return pull_back(outputs, self._weights.parameters, shaped, attach=attach)

    def pull(self, seeds: Sequence[Tensor]) -> Tensor:
        # A trial move raises the weights' version counters. Autograd then refuses the old graph,
        # even though their values have been put back.
        if (now := versions(self._weights.parameters)) != self._versions:
            self._outputs, self._versions = evaluate(self._residuals), now
        return self._weights.joined(self._gradients(self._outputs, seeds))

    @cached_property
    def _transposed(self) -> tuple[list[Tensor], list[Tensor | None]]:
        seeds = [torch.zeros_like(value, requires_grad=True) for value in self.values]
        return seeds, self._gradients(self._outputs, seeds, attach=True)

    def push(self, move: Tensor) -> list[Tensor]:
        seeds, gradients = self._transposed
        pieces = zip(gradients, move.split(self._weights.sizes), strict=True)
        reached = [(g, piece.view(g.shape).to(g.dtype)) for g, piece in pieces if g is not None]
        found = pull_back([g for g, _ in reached], seeds, [v for _, v in reached], attach=False)
        return zeros_for_none(found, seeds)
