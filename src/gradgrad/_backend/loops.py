"""A scan as a Python loop over its compiled body."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradgrad._backend.program import Program
from gradgrad._ir.graph import Loop

Tensors = Sequence[torch.Tensor]

_BLOCK = 64  # steps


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
    # A copy for each step would be a launch for each step. But a `y` that waits for its block may
    # be a view that keeps more alive, which a recomputing loop must not.
    block = 1 if loop.recompute else _BLOCK
    in_order: Callable[..., Iterable[Any]] = reversed if loop.reverse else iter
    for start in in_order(range(0, length, block)):
        times, outputs = range(start, min(start + block, length)), []
        for time in in_order(times):
            results = body([*carries, *(x[time] for x in xs), *invariants], sizes)
            carries = results[:count]
            outputs.append(results[count:])
        for stacked, column in zip(ys, zip(*in_order(outputs), strict=True), strict=True):
            stacked[times.start : times.stop] = torch.stack(column)
    return [*carries, *ys]
