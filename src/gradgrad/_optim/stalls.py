"""Telling why no trial lowered the loss."""

import math
from collections.abc import Sequence

from torch import Tensor


def cause_of_stall(
    loss: float,
    gradient: Tensor,
    weights: Tensor,
    outcomes: Sequence[tuple[float, float]],
    epsilon: float,
) -> str:
    """The kind of stall. Each outcome is a trial's promised fall and its actual rise."""
    if not gradient.any():
        return "converged"
    # Rounding moves the loss itself, and each weight that the loss is computed from.
    noise = epsilon * (abs(loss) + (gradient * weights).abs().sum().item())
    moved = [(fall, rise) for fall, rise in outcomes if fall > 4 * noise]
    if moved and math.isnan(moved[-1][1]):
        return "non-finite"
    # Where curvature outweighs the slope, the rise goes as the square of the move. It keeps pace
    # with the promise over several trials only if the slope is not what the gradient says.
    clear = [(fall, rise / fall + 1) for fall, rise in moved if fall > 100 * noise]
    for (long, first), (_, second), (short, third) in zip(
        clear, clear[1:], clear[2:], strict=False
    ):
        if long > 3 * short and max(abs(second / first - 1), abs(third / first - 1)) < 0.05:
            return "no-descent"
    return "precision"
