"""Elementwise functions whose higher derivatives are missing, or overflow, or divide by zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.reverse import tracked
from gradgrad._autodiff.rules import Rule, nestable, through_reverse
from gradgrad._torch import kernels
from gradgrad._torch.interception import carries_tangents
from gradgrad._twins.precision import cast, widened

_SERIES_TERMS = 16
_SERIES_RADIUS = 2.0


def _is_real(*values: Any) -> bool:
    return all(isinstance(x, Tensor) and x.is_floating_point() for x in values)


def _activation(
    kernel: Any,
    in_place_kernel: Any,
    formula: Callable[[Tensor], Tensor],
    forward_only: bool = False,
) -> None:
    @twin_of(kernel, forward_only=forward_only)
    def twin(input: Tensor) -> Any:
        return cast(formula(widened(input)), input.dtype) if _is_real(input) else NotImplemented

    @twin_of(in_place_kernel, forward_only=forward_only)
    def in_place(input: Tensor) -> Any:
        return input.copy_(formula(widened(input.clone()))) if _is_real(input) else NotImplemented


_activation(kernels.nn.hardsigmoid, kernels.nn.hardsigmoid_, lambda x: F.relu6(x + 3) / 6)
_activation(kernels.nn.mish, kernels.nn.mish_, lambda x: x * F.softplus(x).tanh())
# A pass without `create_graph` uses fused backward kernels for these, which have no forward rule.
_activation(kernels.nn.silu, kernels.nn.silu_, lambda x: x * x.sigmoid(), forward_only=True)


@twin_of(torch.logit, Tensor.logit, torch.special.logit, forward_only=True)
def logit(input: Tensor, eps: float | None = None) -> Any:
    return through_reverse(torch.logit, input, eps) if _is_real(input) else NotImplemented


@twin_of(F.gelu)
def gelu(input: Tensor, *, approximate: str = "none") -> Any:
    """The third derivative of the kernel's tanh form overflows in the tails."""
    if approximate != "tanh" or not _is_real(input):
        return NotImplemented
    x = widened(input)
    scale = math.sqrt(8 / math.pi)
    return cast(x * (x * (scale + scale * 0.044715 * x * x)).sigmoid(), input.dtype)


def _log_of_sum(a: Any, b: Any, log_base: float) -> Any:
    if not (_is_real(a) or _is_real(b)) or not all(
        torch.is_tensor(x) and not x.is_complex() for x in (a, b)
    ):
        return NotImplemented
    dtype = torch.result_type(a, b)
    a, b = (widened(cast(x, dtype)) for x in (a, b))
    # Both branches are the same smooth function, so a tie is no kink.
    ordered = a >= b
    high, low = a.where(ordered, b), b.where(ordered, a)
    gap = (low - high).masked_fill((a == b) & high.isinf(), -math.inf)
    if log_base == 1:
        return cast(high + gap.exp().log1p(), dtype)
    return cast(high + (gap * log_base).exp().log1p() / log_base, dtype)


@twin_of(torch.logaddexp, Tensor.logaddexp)
def logaddexp(input: Tensor, other: Tensor) -> Any:
    return _log_of_sum(input, other, 1)


@twin_of(torch.logaddexp2, Tensor.logaddexp2)
def logaddexp2(input: Tensor, other: Tensor) -> Any:
    return _log_of_sum(input, other, math.log(2))


def _series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The sum of `coefficients[k] * x**(2 k)`."""
    square, total = x * x, torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * square + coefficient
    return total


def _near_zero(
    series: Callable[[Tensor], Tensor], radius: float, kernel: Any, *aliases: Any
) -> None:
    """Use a series near zero, where the rule of `kernel` is a quotient of two small numbers."""

    @twin_of(kernel, *aliases)
    def twin(input: Tensor) -> Any:
        if not _is_real(input):
            return NotImplemented
        x = widened(input)
        near = x.abs() < radius
        return cast(
            series(x.where(near, 0)).where(near, kernel(x.where(~near, radius))), input.dtype
        )


def _sinc(x: Tensor) -> Tensor:
    return _series(
        math.pi * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(_SERIES_TERMS)]
    )


def _bessel(x: Tensor, order: int) -> Tensor:
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_SERIES_TERMS)]
    return _series(x / 2, terms) * (x / 2 if order else 1)


_near_zero(_sinc, _SERIES_RADIUS / math.pi, torch.sinc, Tensor.sinc, torch.special.sinc)
_near_zero(lambda x: _bessel(x, 0), _SERIES_RADIUS, torch.i0, Tensor.i0, torch.special.i0)
_near_zero(lambda x: _bessel(x, 1), _SERIES_RADIUS, torch.special.i1)
_near_zero(lambda x: _bessel(x, 0) * (-x.abs()).exp(), _SERIES_RADIUS, torch.special.i0e)
_near_zero(lambda x: _bessel(x, 1) * (-x.abs()).exp(), _SERIES_RADIUS, torch.special.i1e)


def _power_slope(base: Tensor, exponent: Tensor) -> Tensor:
    # Left to count down past zero, the exponent would make 0 ** -1, and zero times that is NaN.
    return exponent * _Power.apply(base, (exponent - 1).masked_fill(exponent == 0, 0))


def _power_jvp(_: Any, inputs: Sequence[Tensor], by_base: Any, by_exponent: Any) -> Tensor:
    base, exponent = inputs
    terms = [] if by_base is None else [by_base * _power_slope(base, exponent)]
    if by_exponent is not None:
        logarithm = base.masked_fill((base == 0) & (exponent >= 0), 1).log()
        terms.append(by_exponent * _Power.apply(base, exponent) * logarithm)
    return sum(terms[1:], terms[0])


class _Power(Rule):
    @staticmethod
    def forward(base: Tensor, exponent: Tensor) -> Tensor:
        return torch.ops.aten.pow.Tensor_Tensor(base, exponent)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        return None if cotangent is None else cotangent * _power_slope(*ctx.saved_tensors), None

    jvp = nestable(_power_jvp)


@twin_of(torch.pow, Tensor.pow, Tensor.__pow__)
def power(input: Any = None, exponent: Any = None, **others: Any) -> Any:
    """A tensor of constant exponents, as in polynomial features."""
    if not isinstance(exponent, Tensor) or others or not _is_real(input):
        return NotImplemented
    if exponent.is_complex() or tracked(exponent) or not (tracked(input) or carries_tangents()):
        return NotImplemented
    dtype = torch.result_type(input, exponent)
    return _Power.apply(cast(input, dtype), cast(exponent, dtype))


@twin_of(torch.float_power, Tensor.float_power)
def float_power(input: Any = None, exponent: Any = None, **others: Any) -> Any:
    if not isinstance(exponent, Tensor) or exponent.is_complex() or others or not _is_real(input):
        return NotImplemented
    return input.double() ** exponent.double()
