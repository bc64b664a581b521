"""What a step on flat tuples of tensors is, and the plain Python loop over one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from gradgrad.errors import DerivativeError

Tensors: TypeAlias = Sequence[torch.Tensor]
# step(carries, one slice of each of xs, invariants) -> (next carries, one slice of each y)
StepFunction: TypeAlias = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


class Unrollable(DerivativeError):
    """Only a Python loop gets this step right."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the step of a scan {what}")


def python_loop(
    step: StepFunction,
    carries: Tensors,
    xs: Tensors,
    invariants: Tensors,
    length: int,
    reverse: bool,
) -> tuple[Tensors, Tensors]:
    if length == 0:
        # Only the step knows the shapes of what it would have given.
        _, ys = step(carries, [x.new_zeros(x.shape[1:]) for x in xs], invariants)
        return carries, [y.new_zeros((0, *y.shape)) for y in ys]
    # Indexing would give every step a gradient as large as all of `xs`.
    slices = [x.unbind() for x in xs]
    outputs = []
    for time in reversed(range(length)) if reverse else range(length):
        carries, ys = step(carries, [x[time] for x in slices], invariants)
        outputs.append(ys)
    if reverse:
        outputs.reverse()
    return carries, [torch.stack(column) for column in zip(*outputs, strict=True)]
