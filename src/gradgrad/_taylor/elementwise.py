"""Elementwise operators.

The common ones have their derivatives in closed form, as cheap polynomials in values that the
evaluation has already computed. The others are expanded from their first derivative.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, cycle, islice
from typing import Any

import torch
from torch import Tensor

from gradgrad._taylor.jets import Jet, Series, add
from gradgrad._taylor.step import FAST, RULES, JetNode, node_kinds, rule
from gradgrad._torch.nodes import Saved

Derivative = tuple[float, Tensor | None]


def _complement(x: Tensor) -> Tensor:
    return torch.rsub(x, 1)  # `1 - x`, without its detour through Python


def _horner(coefficients: Sequence[float], x: Tensor) -> Derivative:
    """A polynomial, lowest power first, with its leading coefficient kept apart."""
    *rest, leading = coefficients
    value = None
    for coefficient in reversed(rest):
        value = x if value is None else value * x
        value = value + coefficient / leading if coefficient else value
    return leading, value


@cache
def _tanh_polynomial(k: int) -> tuple[int, ...]:
    """p: the k-th derivative of y = tanh is s p(s), times y if k is even, where s = 1 - y²."""
    if k == 1:
        return (1,)
    p = _tanh_polynomial(k - 1)
    if k % 2 == 0:
        return tuple(-2 * (n + 1) * c for n, c in enumerate(p))
    pairs = enumerate(zip((*p, 0), (0, *p), strict=True))
    return tuple((2 * n + 1) * below - 2 * (n + 1) * c for n, (c, below) in pairs)


def _tanh_ratios(
    y: Callable[[], Tensor], s: Tensor, unit: float, rate: float
) -> Iterator[Derivative]:
    """Each derivative of tanh(rate x) over the first, where 1 - y² is `unit * s`."""
    yield 1.0, None
    for k in count(2):
        number, tensor = _horner([c * unit**n for n, c in enumerate(_tanh_polynomial(k))], s)
        if k % 2 == 0:
            tensor = y() if tensor is None else tensor * y()
        yield number * rate ** (k - 1), tensor


def _sigmoid_ratios(sigmoid: Tensor, slope: Tensor) -> Iterator[Derivative]:
    centred = cache(lambda: sigmoid - 0.5)  # half of tanh(x / 2)
    for k, (number, tensor) in enumerate(_tanh_ratios(centred, slope, 4.0, 0.5), 1):
        yield number if k % 2 else 2 * number, tensor


# Each function below gives the common factor of the derivatives, and then each derivative over it.
Expansion = tuple[Tensor | None, Iterator[Derivative]]


def _tanh(saved: Saved) -> Expansion:
    y = saved.result
    s = _complement(y * y)
    return s, _tanh_ratios(lambda: y, s, 1.0, 1.0)


def _sigmoid(saved: Saved) -> Expansion:
    y = saved.result
    slope = y * _complement(y)
    return slope, _sigmoid_ratios(y, slope)


def _softplus(saved: Saved) -> Expansion:
    beta = saved.beta
    z = saved.self if beta == 1 else saved.self * beta
    sigmoid = torch.where(z > saved.threshold, 1.0, z.sigmoid())

    def ratios() -> Iterator[Derivative]:
        yield 1.0, None
        rest = _complement(sigmoid)
        yield beta, rest
        later = islice(_sigmoid_ratios(sigmoid, sigmoid * rest), 1, None)
        for k, (number, tensor) in enumerate(later, 2):
            yield number * beta**k, rest if tensor is None else rest * tensor

    return sigmoid, ratios()


def _silu(saved: Saved) -> Expansion:
    x = saved.self
    sigmoid = x.sigmoid()
    slope = sigmoid * _complement(sigmoid)

    def derivatives() -> Iterator[Derivative]:
        below, weight = sigmoid, 1.0
        for k, (number, tensor) in enumerate(_sigmoid_ratios(sigmoid, slope), 1):
            current = slope if tensor is None else slope * tensor
            yield number, (x * current).add(below, alpha=k * weight / number)
            below, weight = current, number

    return None, derivatives()


def _hermite(x: Tensor) -> Iterator[Tensor | None]:
    """He_0, He_1, ...: the k-th derivative of exp(-x²/2) over it is (-1)^k He_k."""
    yield None
    yield x
    below, current = x, x * x - 1
    for k in count(2):
        yield current
        below, current = current, (x * current).sub(below, alpha=k)


def _erf(saved: Saved, sign: float = 1.0) -> Expansion:
    x, root = saved.self, math.sqrt(2)
    first = sign * 2 / math.sqrt(math.pi)
    return (-(x * x)).exp(), ((first * (-root) ** k, h) for k, h in enumerate(_hermite(x * root)))


def _gelu(saved: Saved) -> Expansion | None:
    if saved.approximate != "none":
        return None
    x = saved.self

    def derivatives() -> Iterator[Derivative]:
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
        yield 0.5, ((x * math.sqrt(0.5)).erf() + 1).add(x * density, alpha=2)
        hermite = _hermite(x)
        two_below, below = next(hermite), next(hermite)
        for k, h in enumerate(hermite, 2):
            assert h is not None
            yield (-1) ** (k - 1), density * (h - (1 if two_below is None else two_below))
            two_below, below = below, h

    return None, derivatives()


def _periodic(*steps: tuple[float, Callable[[Tensor], Tensor]]) -> Callable[[Saved], Expansion]:
    def expand(saved: Saved) -> Expansion:
        x = saved.self
        value = cache(lambda function: function(x))
        return None, ((sign, value(function)) for sign, function in cycle(steps))

    return expand


def _falling(first: float, exponent: float, inverse: Callable[[], Tensor]) -> Iterator[Derivative]:
    """The derivatives of a function whose first is `first * x**exponent`, over `x**exponent`."""
    yield first, None
    power = reciprocal = inverse()
    for k in count():
        first *= exponent - k
        yield first, power
        power = power * reciprocal


def _log(x: Tensor, base: float = math.e) -> Expansion:
    inverse = x.reciprocal()
    return inverse, _falling(1 / math.log(base), -1, lambda: inverse)


def _sqrt(saved: Saved) -> Expansion:
    inverse = saved.result.reciprocal()
    return inverse, _falling(0.5, -0.5, lambda: inverse * inverse)


def _rsqrt(saved: Saved) -> Expansion:
    y = saved.result
    inverse = y * y
    return y * inverse, _falling(-0.5, -1.5, lambda: inverse)


def _reciprocal(saved: Saved) -> Expansion:
    y = saved.result
    return y * y, _falling(-1.0, -2, lambda: y)


def _power(saved: Saved) -> Expansion:
    def derivatives() -> Iterator[Derivative]:
        x, exponent, number = saved.self, saved.exponent, 1.0
        while exponent != 0:
            number, exponent = number * exponent, exponent - 1
            yield number, None if exponent == 0 else x if exponent == 1 else x**exponent

    return None, derivatives()


def _exponential(y: Tensor, rate: float = 1.0) -> Expansion:
    return y, ((rate**k, None) for k in count(1))


_EXPANSIONS: dict[str, Callable[[Saved], Expansion | None]] = {
    "Tanh": _tanh,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Silu": _silu,
    "Gelu": _gelu,
    "Erf": _erf,
    "Erfc": lambda saved: _erf(saved, -1.0),
    "Sin": _periodic((1, torch.cos), (-1, torch.sin), (-1, torch.cos), (1, torch.sin)),
    "Cos": _periodic((-1, torch.sin), (-1, torch.cos), (1, torch.sin), (1, torch.cos)),
    "Sinh": _periodic((1, torch.cosh), (1, torch.sinh)),
    "Cosh": _periodic((1, torch.sinh), (1, torch.cosh)),
    "Exp": lambda saved: _exponential(saved.result),
    "Exp2": lambda saved: _exponential(saved.result, math.log(2)),
    "Expm1": lambda saved: _exponential(saved.result + 1),
    "Log": lambda saved: _log(saved.self),
    "Log2": lambda saved: _log(saved.self, 2),
    "Log10": lambda saved: _log(saved.self, 10),
    "Log1P": lambda saved: _log(saved.self + 1),
    "Sqrt": _sqrt,
    "Rsqrt": _rsqrt,
    "Reciprocal": _reciprocal,
    "Pow": _power,
}


def _expanding(expand: Callable[[Saved], Expansion | None]) -> Callable[[JetNode], Any]:
    def compose(step: JetNode) -> Any:
        # The chain rule scales each derivative by the slope before it meets another.
        may_overflow = step.growth == FAST and step.algebra.order > 1
        if may_overflow or (expansion := expand(step.saved)) is None:
            return _from_slopes(step)
        factor, derivatives = expansion
        series = Series(list(islice(derivatives, step.algebra.order)), factor)
        return step.algebra.compose(step.broadcast(), series)

    return compose


EXPANDED = " ".join(_EXPANSIONS)

for _names, _expand in _EXPANSIONS.items():
    RULES.update(dict.fromkeys(node_kinds(_names), _expanding(_expand)))

# The slopes of these are constant piece by piece.
PIECEWISE_LINEAR = """
    Abs Clamp Clamp:1 ClampMax ClampMax:1 ClampMin ClampMin:1 Deg2Rad Fmax Fmin Fmod Fmod:1 Frac
    Hardshrink Hardsigmoid Hardtanh LeakyRelu LeakyRelu:1 Maximum Minimum NanToNum Rad2Deg Relu
    Remainder Remainder:1 Softshrink Threshold Threshold:1 ThresholdBackward HardtanhBackward
    LeakyReluBackward NativeDropout
"""
STEPWISE = "Ceil Floor Round Round:1 Sgn Sign Trunc Zero"
CURVED = """
    Acos Acosh Addcdiv Addcmul Asin Asinh Atan Atan2 Atanh Celu Celu:1 Copysign Copysign:1 Digamma
    Elu Elu:1 EluBackward Erfinv GeluBackward Hardswish HardswishBackward Hypot I0 Lerp Lerp:1
    Lgamma LogSigmoid LogSigmoidBackward Logaddexp Logaddexp2 Logit Mish Polygamma Pow:1 Pow:2
    Sinc SoftplusBackward SpecialEntr SpecialErfcx SpecialI0E SpecialI1 SpecialI1E
    SpecialLogNdtr SpecialNdtri SpecialXlog1Py Tan Xlogy Xlogy:1 Xlogy:2
"""


@rule(STEPWISE)
def _flat(step: JetNode) -> Jet:
    return {}


def _slopes(step: JetNode) -> list[tuple[Jet, Tensor]]:
    """Each varying argument's jet, with the operator's partial derivative in that argument."""
    slopes = step.pull_ones()
    varying = [(index, slopes[index]) for index, jet in enumerate(step.inputs) if jet]
    return [(step.broadcast(index), slope) for index, slope in varying if slope is not None]


@rule(PIECEWISE_LINEAR)
def _piecewise_linear(step: JetNode) -> Jet:
    return add(*[(1, step.algebra.chain(u, slope, {})) for u, slope in _slopes(step)])


@rule(CURVED)
def _from_slopes(step: JetNode) -> Jet:
    with torch.set_grad_enabled(torch.is_grad_enabled() or step.algebra.order > 1):
        slopes = _slopes(step)
    chain = step.algebra.chain
    return add(*[(1, chain(u, slope, step.follow_lower(slope))) for u, slope in slopes])
