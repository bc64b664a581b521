"""The kink of a norm at zero: a slope of zero, and NaN for curvature in any direction off it.

A product of slopes would not do. In `norm.cos()` the kink's cotangent is zero, so the curvature
would come out as zero too, and be wrong. The NaN is left out for a norm that is only squared, since
`_autodiff/roots.py` gives the square its curvature.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.roots import Uses, uses_of_running_root
from gradgrad._autodiff.rules import Rule, nestable, symmetric_map


def _nan_unless_zero(direction: Tensor) -> Tensor:
    return symmetric_map(lambda x: x.masked_fill(x != 0, torch.nan), direction)


class _UnlessFlat(Rule):
    """Forward mode makes its NaN before the square is known. A backward pass then leaves it out."""

    @staticmethod
    def forward(x: Tensor, uses: Uses) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        return None if ctx.options[0].is_flat else cotangent, None

    jvp = nestable(lambda options, inputs, tangent, _: _UnlessFlat.apply(tangent, *options))


def _slope_jvp(
    options: Any, inputs: Sequence[Tensor], by_vector: Any, by_step: Any, *_: Any
) -> Any:
    terms = [] if by_vector is None else [_Slope.apply(by_vector, inputs[1], *options)]
    if by_step is not None:
        bend = inputs[0] * (0 if options[1].is_flat else _nan_unless_zero(by_step))
        terms.append(_UnlessFlat.apply(bend, options[1]))
    return sum(terms[1:], terms[0])


class _Slope(Rule):
    """The kink's slope, applied to a tangent or to a cotangent. Either way it gives zeros."""

    @staticmethod
    def forward(vector: Tensor, step: Tensor, is_tangent: bool, uses: Uses) -> Tensor:
        return torch.zeros_like(vector * step)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None, None, None
        (vector, step), (is_tangent, uses) = ctx.saved_tensors, ctx.options
        slope = _Slope.apply(cotangent, step, not is_tangent, uses)
        if uses.is_flat:
            return slope, None, None, None
        # Both stay linear in the cotangent, so that pulling them back again keeps the NaN.
        bend = cotangent * _nan_unless_zero(vector) if is_tangent else _nan_unless_zero(cotangent)
        return slope, bend, None, None

    jvp = nestable(_slope_jvp)


class _Kink(Rule):
    @staticmethod
    def forward(step: Tensor, uses: Uses) -> Tensor:
        return torch.zeros_like(step)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None
        return _Slope.apply(cotangent, *ctx.saved_tensors, False, *ctx.options), None

    jvp = nestable(
        lambda options, inputs, tangent, _: _Slope.apply(tangent, *inputs, True, *options)
    )


def kink(x: Tensor, kinked: Tensor) -> Tensor:
    """Zeros like `x`, which have a norm's derivatives at zero wherever `kinked` holds."""
    return _Kink.apply((x - x.detach()).where(kinked, 0), uses_of_running_root())
