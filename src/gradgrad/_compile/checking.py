"""Comparing a program's first results with those of its recording, run eagerly.

A program rounds differently from eager mode, and some functions magnify rounding without limit: a
sum that cancels, or a ReLU whose input is all but zero. So a difference counts only if it is far
larger than what eager mode does to its own results when it works in float64, or when its inputs
move by a few units in the last place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

Results = Sequence[Tensor | None]
Evaluate = Callable[[list[Tensor]], Results]

# In units of the dtype's precision: of the largest entry of a result, and of all results.
_OWN_TOLERANCE, _SHARED_TOLERANCE = 1000, 10
_LOOSEST = 0.03
_JITTERS = (8, 64)
_MARGIN = 30
_FLOAT32 = torch.finfo(torch.float32).eps


def difference(
    found: Results, evaluate: Evaluate, inputs: list[Tensor], uses_float32: bool = False
) -> str | None:
    """How `found` differs from `evaluate(inputs)`, or `None` if rounding explains all of it.

    With `uses_float32`, some step is computed in it, so even a float64 result is no more precise.
    """
    expected = evaluate(inputs)
    pairs = {}
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours is None or theirs is None:
            if ours is not theirs:
                return f"result {index} is {'missing' if ours is None else 'there'}"
        elif ours.shape != theirs.shape or ours.dtype is not theirs.dtype:
            return f"result {index} has another shape or dtype"
        elif ours.numel():
            pairs[index] = ours, theirs
    sizes = {index: _size(theirs) for index, (_, theirs) in pairs.items()}
    largest = max((sizes[i] for i, (_, y) in pairs.items() if _precision(y)), default=0.0)
    doubts = {}
    for index, (ours, theirs) in pairs.items():
        unit = _precision(theirs) and max(_precision(theirs), _FLOAT32 * uses_float32)
        allowed = min(_OWN_TOLERANCE * unit, _LOOSEST) * sizes[index]
        if (gap := _gap(ours, theirs)) > allowed + _SHARED_TOLERANCE * unit * largest:
            doubts[index] = gap
    for nearby in _nearby(inputs) if doubts else ():
        # A recording may name a dtype, or test its data, and so refuse other inputs.
        with suppress(Exception):
            others = evaluate(nearby)
            for index in [*doubts]:
                if doubts[index] <= _MARGIN * _gap(others[index], pairs[index][1]):  # type: ignore[arg-type]
                    del doubts[index]
        if not doubts:
            break
    for index, gap in doubts.items():
        if gap == torch.inf:
            return f"result {index} is finite in one of them only"
        return f"result {index} is off by {gap:.2g}, where its largest entry is {sizes[index]:.2g}"
    return None


def _precision(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps if x.is_floating_point() or x.is_complex() else 0.0


def _wide(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.complex128 if x.is_complex() else torch.float64)


def _size(x: Tensor) -> float:
    return _wide(x).abs().nan_to_num(0, 0, 0).max().item()


def _gap(a: Tensor, b: Tensor) -> float:
    """The largest difference. It is infinite if an entry is finite in just one of them."""
    a, b = _wide(a), _wide(b)
    return _size(a - b) if torch.equal(a.isfinite(), b.isfinite()) else torch.inf


def _nearby(inputs: list[Tensor]) -> Iterator[list[Tensor]]:
    if any(x.dtype is torch.float32 for x in inputs):
        yield [x.double() if x.is_floating_point() else x for x in inputs]
    generator = torch.Generator().manual_seed(0)
    for units in _JITTERS:
        noise = [torch.rand(x.shape, generator=generator, device="cpu") * 2 - 1 for x in inputs]
        moves = [min(units * _precision(x), _LOOSEST) for x in inputs]
        # Of two opposite moves, one crosses any kink that is near.
        for sign in (1, -1):
            yield [
                x + x * (sign * move * each.to(x)) if move else x
                for x, move, each in zip(inputs, moves, noise, strict=True)
            ]
