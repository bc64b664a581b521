"""A scan as a Python loop over its compiled body."""

from collections.abc import Sequence

import torch

from gradgrad._backend.program import Program
from gradgrad._ir.graph import Loop

Tensors = Sequence[torch.Tensor]


def run_loop(
    loop: Loop,
    body: Program,
    sizes: tuple[int, ...],
    y_shapes: Sequence[Sequence[int]],
    carries: Tensors,
    xs: Tensors,
    invariants: Tensors,
    length: int,
) -> list[torch.Tensor]:
    count = len(carries)
    ys = [
        torch.empty(shape, dtype=y.dtype, device=y.device)
        for shape, y in zip(y_shapes, loop.body.outputs[count:], strict=True)
    ]
    for time in reversed(range(length)) if loop.reverse else range(length):
        results = body([*carries, *(x[time] for x in xs), *invariants], sizes)
        carries = results[:count]
        for stacked, y in zip(ys, results[count:], strict=True):
            stacked[time] = y
    return [*carries, *ys]
