"""A scan on flat tuples of tensors: a Python loop, or one node where that pays."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch

Tensors: TypeAlias = Sequence[torch.Tensor]
# step(carries, one slice of each of xs, invariants) -> (next carries, one slice of each y)
Step: TypeAlias = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]

_thread = threading.local()


@contextmanager
def unrolled() -> Iterator[None]:
    """Make every scan a Python loop, for a function mode that has to see each step."""
    before = is_unrolled()
    _thread.unrolled = True
    try:
        yield
    finally:
        _thread.unrolled = before


def is_unrolled() -> bool:
    return getattr(_thread, "unrolled", False)


def is_traced() -> bool:
    """Whether a loop would now become a node of a compiled graph."""
    return False


def loop(
    step: Step,
    carries: Tensors,
    xs: Tensors,
    invariants: Tensors,
    length: int,
    *,
    reverse: bool = False,
    recompute: bool = False,
) -> tuple[Tensors, Tensors]:
    """The last carries, and the stacked `ys` in the order of `xs`."""
    return _python_loop(step, carries, xs, invariants, length, reverse)


def _python_loop(
    step: Step, carries: Tensors, xs: Tensors, invariants: Tensors, length: int, reverse: bool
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


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype to which autocast would now lower `tensor` in a product, if it would."""
    device = tensor.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return None
    lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if lowered else None
