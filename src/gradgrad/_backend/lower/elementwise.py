"""Rules for elementwise operators. Each follows PyTorch's CPU kernel at kinks, NaN and infinity."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from gradgrad._backend.lower.arrays import Array, where
from gradgrad._backend.lower.builder import DTYPES, FLOATS
from gradgrad._backend.lower.rules import Result, lowers
from gradgrad._ir.primitives import Unsupported

_SAME_NAME = (
    "neg abs sqrt exp expm1 log log1p log2 log10 tanh sin cos tan asin acos atan atan2 "
    "sinh cosh asinh acosh atanh erf erfc floor ceil trunc round maximum minimum"
)


def _decayed(x: Array) -> Array:
    """The one exponential that softplus and all of its derivatives share."""
    return (-x.apply("abs")).apply("exp")


def _sigmoid(x: Array) -> Array:
    return where(x > 0, 1, _decayed(x)) / (1 + _decayed(x))


def _softplus(x: Array) -> Array:
    return where(x > 0, x, 0) + _decayed(x).apply("log1p")


def _sign(x: Array) -> Array:
    return x.like(x > 0) - x.like(x < 0)


def _power(x: Array, exponent: Any) -> Array:
    if not isinstance(exponent, int | float) or x.dtype not in FLOATS:
        return x.apply("pow", exponent)
    if exponent == 0:
        return x.like(1)
    if exponent in (-2, -1, -0.5):
        return 1 / _power(x, -exponent)
    if exponent == 0.5:
        return x.apply("sqrt")
    if exponent in range(1, 9):
        half = _power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half
    return x.apply("pow", exponent)


def _clamp(x: Array, low: Any, high: Any = None) -> Array:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _softplus_backward(grad: Array, x: Array, beta: Any, threshold: Any) -> Array:
    return grad * where(x * beta > threshold, 1, _sigmoid(x * beta))


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).apply("tanh")
    return (x * math.sqrt(0.5)).apply("erf")


def _gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = (1 - gate * gate) * (0.5 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        density = (x * x * -0.5).apply("exp") * (2 * math.pi) ** -0.5
    return grad * (0.5 * (1 + gate) + x * density)


def _elu(x: Array, alpha: Any, scale: Any, input_scale: Any) -> Array:
    return where(x > 0, x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


def _elu_backward(
    grad: Array, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Array
) -> Array:
    if is_result and alpha < 0:
        raise Unsupported  # PyTorch refuses this
    below = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return where(x <= 0, grad * input_scale * below, grad * scale)


def _lerp(start: Array, end: Array, weight: Any) -> Array:
    weight, gap = start.like(weight), end - start
    return where(weight.apply("abs") < 0.5, start + weight * gap, end - gap * (1 - weight))


def _mish_backward(grad: Array, x: Array) -> Array:
    gate = _softplus(x).apply("tanh")
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _applying(function: str) -> Callable[..., Array]:
    return lambda x, *others: x.apply(function, *others)


# Every tensor argument arrives in the result's dtype.
_FORMULAS: dict[str, Callable[..., Array]] = {
    **{name: _applying(name) for name in _SAME_NAME.split()},
    "add": lambda x, y, alpha: x + x.like(y) * alpha,
    "sub": lambda x, y, alpha: x - x.like(y) * alpha,
    "rsub": lambda x, y, alpha: y - x * alpha,
    "mul": operator.mul,
    "div": operator.truediv,
    "addcmul": lambda x, a, b, value: x + a * value * b,
    "addcdiv": lambda x, a, b, value: x + a * value / b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "pow.Tensor_Scalar pow.Tensor_Tensor": _power,
    "sign sgn": _sign,
    "lerp": _lerp,
    "clamp clamp_min hardtanh": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "relu": lambda x: x.apply("maximum", 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: where(x > 0, g, g * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda g, y: g * ((1 - y) * y),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": lambda g, x: g * (_sigmoid(x) * (1 + x * (1 - _sigmoid(x)))),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _softplus(x * beta) / beta),
    "softplus_backward": _softplus_backward,
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "mish_backward": _mish_backward,
    "gelu": lambda x, approximate: x * 0.5 * (1 + _gelu_gate(x, approximate)),
    "gelu_backward": _gelu_backward,
    "logical_not bitwise_not": operator.invert,
    "logical_and bitwise_and": operator.and_,
    "logical_or bitwise_or": operator.or_,
}

_COMPARISONS: dict[str, Callable[..., Array]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Array.eq,
    "ne": Array.ne,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.apply("abs").eq(math.inf),
}


def _promoted(arguments: tuple[Any, ...]) -> torch.dtype:
    """The dtype in which PyTorch compares these."""

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, Array):
            return torch.empty([1] * argument.rank, dtype=argument.dtype, device="meta")
        if isinstance(argument, sympy.Basic):
            return 1 if argument.is_integer else 1.0
        return argument

    return torch.result_type(stand_in(arguments[0]), stand_in(arguments[-1]))


def _declare(names: str, formula: Callable[..., Array], compares: bool) -> None:
    @lowers(names)
    def rule(result: Result, *arguments: Any) -> Array:
        dtype = _promoted(arguments) if compares else result.dtype
        if dtype not in DTYPES:
            raise Unsupported
        first, *rest = (a.to(dtype) if isinstance(a, Array) else a for a in arguments)
        if not isinstance(first, Array):
            first = Array(result.builder, result.builder.number(first, dtype))
        value = formula(first, *rest)
        return value.seen(value.view.expand(result.shape))


for _table in (_FORMULAS, _COMPARISONS):
    for _names, _formula in _table.items():
        _declare(_names, _formula, _table is _COMPARISONS)


@lowers("where.self")
def _where(result: Result, condition: Array, chosen: Any, otherwise: Any) -> Array:
    return where(condition, result.full(0).like(chosen), otherwise)


@lowers("masked_fill")
def _masked_fill(result: Result, x: Array, mask: Array, value: Any) -> Array:
    return where(mask, x.like(value), x)


@lowers("native_dropout_backward")
def _dropout_backward(result: Result, grad: Array, mask: Array, scale: float) -> Array:
    return grad * mask * scale
