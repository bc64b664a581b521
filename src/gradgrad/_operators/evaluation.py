"""One evaluation of a function, and the modes that can differentiate it afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.examined import evaluated, expanded
from gradgrad._autodiff.hooks import GuardedHook, first_that_changes, hooks_registered
from gradgrad._autodiff.mode import without_twins
from gradgrad._autodiff.rerooting import RefuseRerooting
from gradgrad._autodiff.reverse import Pullback, pull_back
from gradgrad._operators.rows import RowCheck
from gradgrad._scan.loop import unrolled
from gradgrad._taylor import Channels, Jet, propagate
from gradgrad._torch.pytree import tensors_in

Result = TypeVar("Result")


@dataclass(frozen=True)
class Evaluated:
    """`output = f(*inputs)`, with its graph alive. Either mode can follow either mode's results."""

    inputs: Sequence[Tensor]
    output: Any
    rows: RowCheck
    attached: bool  # whether the derivatives need a graph of their own
    hooks: Sequence[GuardedHook]

    @cached_property
    def changing_hook(self) -> GuardedHook | None:
        """A backward hook between the inputs and the output that does more than watch."""
        if not self.hooks:
            return None
        ys = [y for y in tensors_in(self.output) if y.requires_grad]
        seeds = list(map(torch.ones_like, ys))
        return first_that_changes(
            self.hooks, lambda: pull_back(ys, self.rows.roots, seeds, attach=False)
        )

    def forward(self, channels: Channels, seeds: Sequence[Jet], ys: Sequence[Tensor]) -> list[Jet]:
        """The jets of `ys`, from a jet for each input."""
        if self.changing_hook is not None:
            raise self.changing_hook.refusal("Taylor mode")
        expanded(max(channels.orders, default=0))
        with torch.set_grad_enabled(self.attached):
            return propagate(channels, list(zip(self.rows.roots, seeds, strict=True)), ys)

    def reverse(self, y: Tensor, cotangent: Tensor) -> list[Tensor | None]:
        """The gradient for each input, or None where it is zero. The inputs are real."""
        if not y.is_complex():
            return pull_back([y], self.rows.roots, [cotangent], attach=self.attached)
        # A real input gets only the real part of a gradient, so each part of `y` takes a pass.
        real, imaginary = (
            pull_back([y], self.rows.roots, [seed], attach=self.attached)
            for seed in (cotangent, cotangent * 1j)
        )
        pairs = zip(real, imaginary, strict=True)
        return [None if a is None or b is None else torch.complex(a, b) for a, b in pairs]

    def intermediate(self) -> "Evaluated":
        """The same, for derivatives that are to be differentiated again."""
        return replace(self, attached=True)


def differentiate(
    name: str,
    f: Callable[..., Any],
    inputs: Sequence[Tensor],
    derive: Callable[[Evaluated], Result],
) -> Result:
    """`derive` on one evaluation of `f(*inputs)`, on behalf of the public operator `name`."""

    def compute() -> Result:
        attached = torch.is_grad_enabled()

        def evaluate(*copies: Tensor) -> tuple[tuple[()], Result]:
            rows = RowCheck(f, copies)
            with unrolled(), hooks_registered() as hooks:
                output = RefuseRerooting(copies).run(rows.evaluate)
            evaluated(copies, output)
            with without_twins():
                return (), derive(Evaluated(inputs, output, rows, attached, hooks))

        return Pullback(evaluate, inputs).aux

    return run_operator(name, compute)


def zero_derivative(y: Tensor) -> Tensor:
    """Zeros like `y` that hang on it, so that a loss made of them alone still has a backward."""
    return torch.where(torch.zeros((), dtype=torch.bool, device=y.device), y, 0.0)
