"""The elementary functions that the CPU takes from SLEEF, written out for one float32 or float64.

A GPU's own library comes only with the CUDA toolkit, and its hardware approximations lose digits.
Each function here is within 4 units in the last place, for all arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import mpmath

from gradgrad._backend.codegen.code import INT, Reg, Type
from gradgrad._backend.codegen.maths import (
    FUNCTIONS,
    cast,
    polynomial,
    split_binary,
    times_power_of_two,
)
from gradgrad._backend.gpu.machine.code import GLOBAL, INDEX, KernelCode

Pair = tuple[Reg, Reg]  # A number with twice the digits, as a sum of a large and a small part.

_exp, _expm1, _log1p = (FUNCTIONS[name] for name in ("exp", "expm1", "log1p"))
_exact = mpmath.mp.clone()
_exact.prec = 200


def _by_type(x: Reg, for_float32: Any, for_float64: Any) -> Any:
    return for_float32 if x.type.element == "float" else for_float64


def _parts(number: Any, x: Reg, count: int) -> list[float]:
    """`number` as a sum of `count` numbers of the type of `x`, the largest first."""
    parts = []
    for _ in range(count):
        fraction, exponent = math.frexp(float(number))
        bits = _by_type(x, 24, 53)
        parts.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
        number = number - parts[-1]
    return parts


def _fma(a: Reg, b: Any, c: Any) -> Reg:
    """`a * b + c`, rounded only once. The error terms below depend on that."""
    return a.intrinsic("fma", b, c)


def _abs(x: Reg) -> Reg:
    return x.intrinsic("fabs")


def _signed(x: Reg, like: Reg) -> Reg:
    return x.intrinsic("copysign", like)


def _sum(a: Reg, b: Reg) -> Pair:
    """The exact sum, where `a` is zero or the larger."""
    total = a + b
    return total, (a - total) + b


def _times(a: Pair, b: Sequence[Any]) -> Pair:
    high = a[0] * b[0]
    return high, _fma(a[0], b[1], _fma(a[1], b[0], _fma(a[0], b[0], -high)))


def _series(x: Reg, coefficient: Callable[[int], float], terms: int) -> Reg:
    """The sum of `coefficient(k) * x**(k - 1)`, for `k` from 1 to `terms`."""
    return polynomial(x, [coefficient(k) for k in range(1, terms + 1)])


# Sines and their kin


def _quarter_turns(x: Reg) -> Pair:
    """An integer `n`, right in its last two bits, and `r` near zero, with `x = n π/2 + r`."""
    n = (x * (2 / math.pi)).intrinsic("rint")
    r = x
    for part in _parts(_exact.pi / 2, x, 3):
        r = _fma(n, -part, r)
    is_near = _abs(x) < _by_type(x, 2.0**16, 2.0**30)
    near = is_near.select(n, 0).convert("fptosi", INDEX), x.eq(0).select(x, r)
    assert isinstance(x.code, KernelCode)
    n, r = x.code.either(is_near ^ 1, lambda: _far_quarter_turns(x), near)
    return n, r


@cache
def _two_over_pi() -> str:
    """Two words of zeros, and then the binary digits of 2/π that the largest float64 needs."""
    with mpmath.workprec(1400):
        digits = int(mpmath.ldexp(2 / mpmath.pi, 19 * 64))
    words = ", ".join(f"i64 {digits >> shift & (2**64 - 1)}" for shift in range(20 * 64, -1, -64))
    return f"internal addrspace(1) constant [21 x i64] [{words}], align 8"


def _far_quarter_turns(x: Reg) -> Pair:
    """The method of Payne and Hanek: only 192 digits of 2/π matter, and the exponent says which."""
    code, wide, double = x.code, Type("i128"), Type("double")
    assert isinstance(code, KernelCode)
    code.define("two_over_pi", _two_over_pi())
    bits = _abs(cast(x, double)).convert("bitcast", INT)
    mantissa = (bits & (2**52 - 1) | 2**52).convert("zext", wide)
    first_digit = (bits >> 52) - 1075 + 126
    table = Reg(code, GLOBAL, "@two_over_pi").at((first_digit >> 6) * 8)
    words = [table.at(8 * i).load(INT) for i in range(4)]
    high, middle, low = (
        words[i].intrinsic("fshl", words[i + 1], first_digit).convert("zext", wide) * mantissa
        for i in range(3)
    )
    # The quarter turns, with 2 bits before the point and 126 after it.
    turns = (high << 64) + middle + (low >> 64)
    n = ((turns + 2**125) >> 126).convert("trunc", INDEX)
    # Three parts of under 53 bits each convert to float64 exactly.
    fraction = turns << 2
    pieces = (fraction >> 86, (fraction >> 43) & (2**43 - 1), fraction & (2**43 - 1))
    a, b, c = (
        piece.convert("trunc", INT).convert("sitofp", double) * 2.0 ** (shift - 128)
        for piece, shift in zip(pieces, (86, 43, 0), strict=True)
    )
    large, small = _sum(a, b)
    large, small = _times((large, small + c), _parts(_exact.pi / 2, large, 2))
    r = cast(large + small, x.type) + x * 0  # An infinity or a NaN gives NaN.
    return (x < 0).select(-n, n), (x < 0).select(-r, r)


def _sine_and_cosine(x: Reg) -> Pair:
    n, r = _quarter_turns(x)
    square, terms = r * r, _by_type(x, 5, 8)
    odd = _series(square, lambda k: (-1) ** k / math.factorial(2 * k + 1), terms)
    even = _series(square, lambda k: (-1) ** k / math.factorial(2 * k), terms)
    sine, cosine = _signed(_fma(r * square, odd, r), r), _fma(square, even, 1)
    swaps = (n & 1).ne(0)
    sine, cosine = swaps.select(cosine, sine), swaps.select(sine, cosine)
    return (n & 2).ne(0).select(-sine, sine), ((n + 1) & 2).ne(0).select(-cosine, cosine)


def _atan2(y: Reg, x: Reg) -> Reg:
    is_steep = _abs(y) > _abs(x)
    small, large = is_steep.select(_abs(x), _abs(y)), is_steep.select(_abs(y), _abs(x))
    # The quotient of two zeros counts as 0, and that of two infinities as 1.
    ratio = small.eq(large).select(large.eq(0).select(0, x.like(1)), small / large)
    is_shifted = ratio > 0.5
    t = is_shifted.select((ratio - 1) / (ratio + 1), ratio)
    tail = _series(t * t, lambda k: (-1) ** k / (2 * k + 1), _by_type(x, 11, 25))
    angle = _fma(t * (t * t), tail, t)
    # The result is a multiple of π/4, plus or minus that angle.
    eighths = is_shifted.select(1, x.like(0))
    for reflects, about in ((is_steep, 2), (_signed(x.like(1), x) < 0, 4)):
        eighths, angle = reflects.select(about - eighths, eighths), reflects.select(-angle, angle)
    high, low = _parts(_exact.pi / 4, x, 2)
    return _signed(_fma(eighths, high, _fma(eighths, low, angle)), y)


def _other_leg(x: Reg) -> Reg:
    return _fma(-x, x, 1).intrinsic("sqrt")


# Hyperbolic functions

_FAR = 20.0  # Beyond this, exp(-x) is nothing beside exp(x).


def _half_exp(x: Reg) -> Reg:
    """`exp(x) / 2`, which is still finite a little after `exp(x)` is not."""
    root = _exp(x * 0.5)
    return (x < _by_type(x, 88.0, 709.0)).select(_exp(x) * 0.5, (root * 0.5) * root)


def _sinh(x: Reg) -> Reg:
    grown = _expm1(_abs(x))
    near = (grown + grown / (grown + 1)) * 0.5
    return _signed((_abs(x) < _FAR).select(near, _half_exp(_abs(x))), x)


def _cosh(x: Reg) -> Reg:
    half = _half_exp(_abs(x))
    return half + 0.25 / half


_HUGE = 2.0**30  # Beyond this, 1 is nothing beside the square.


def _asinh(x: Reg) -> Reg:
    a = _abs(x)
    near = a + a * a / (1 + _fma(a, a, 1).intrinsic("sqrt"))
    return _signed(_log1p((a < _HUGE).select(near, a - 1)) + _log_of_two_if(a >= _HUGE, x), x)


def _acosh(x: Reg) -> Reg:
    t = x - 1
    near = t + _fma(t, t, t + t).intrinsic("sqrt")
    result = _log1p((x < _HUGE).select(near, t)) + _log_of_two_if(x >= _HUGE, x)
    return (x < 1).select(math.nan, result)


def _log_of_two_if(condition: Reg, x: Reg) -> Reg:
    return condition.select(math.log(2), x.like(0))


def _atanh(x: Reg) -> Reg:
    a = _abs(x)
    return _signed(_log1p((a + a) / (1 - a)) * 0.5, x)


# Logarithms and powers


def _long_log(x: Reg) -> Pair:
    """The logarithm of a positive, finite number, with about twelve more bits than its type."""
    n, f = split_binary(x)
    # log(1 + f) = 2 atanh(s), where s = f / (2 + f).
    below, below_low = _sum(f.like(2), f)
    s = f / below
    s_low = _fma(-s, below_low, _fma(-s, below, f)) / below
    square = _times((s, s_low), (s, s_low))
    cube = _times(square, (s, s_low))
    third, third_low = _times(cube, _parts(_exact.mpf(2) / 3, x, 2))
    rest = cube[0] * square[0] * _series(square[0], lambda k: 2 / (2 * k + 3), _by_type(x, 5, 11))
    part, part_low = _sum(s + s, third)
    whole, whole_low = _times((n, n.like(0)), _parts(_exact.ln2, x, 2))
    high, low = _sum(whole, part)
    return _sum(high, low + (whole_low + (part_low + (s_low + s_low + (third_low + rest)))))


def _is_positive_and_finite(x: Reg) -> Reg:
    return (x > 0) & (x < math.inf)


def _log_at_the_edge(x: Reg) -> Reg:
    return x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))


def _log_to_base(base: int, x: Reg) -> Reg:
    high, low = _times(_long_log(x), _parts(1 / _exact.log(base), x, 2))
    return _is_positive_and_finite(x).select(high + low, _log_at_the_edge(x))


def _long_exp(x: Reg, x_low: Reg) -> Reg:
    """It rounds only at the end, so that a power which its type can hold comes out exactly."""
    is_moderate = _abs(x) < _by_type(x, 110, 750)
    n = is_moderate.select(x * (1 / math.log(2)), 0).intrinsic("rint")
    high, low = _parts(_exact.ln2, x, 2)
    r, r_low = _fma(n, -high, x), _fma(n, -low, x_low)
    tail = r * r * _series(r, lambda k: 1 / math.factorial(k + 1), _by_type(x, 7, 13))
    near, near_low = _sum(x.like(1), r)
    near = near + (_fma(r_low, near + tail, near_low) + tail)
    moderate = times_power_of_two(near, n.convert("fptosi", _by_type(x, INDEX, INT)))
    return is_moderate.select(moderate, (x < 0).select(0, x + math.inf))


def _pow(x: Reg, y: Reg) -> Reg:
    a = _abs(x)
    log, log_low = _long_log(a)
    log = _is_positive_and_finite(a).select(log, _log_at_the_edge(a))
    size = _long_exp(*_times((log, log_low), (y, 0)))
    size = (a.eq(1) & y.eq(y)).select(1, size)
    is_whole = y.intrinsic("trunc").eq(y)
    is_odd = is_whole & (y * 0.5).intrinsic("trunc").ne(y * 0.5)
    result = is_odd.select(_signed(size, x), size)
    result = (_is_positive_and_finite(-x) & (is_whole ^ 1)).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)


# The error function

_CENTRE = 4  # The polynomial below is in (x - 4) / (x + 4), which takes all of x > 0 to (-1, 1).


@cache
def _tail_polynomial(terms: int) -> list[float]:
    """The Chebyshev fit of `(1 + 2x) exp(x²) erfc(x) - 1`, which is smooth and small."""

    def exact(q: Any) -> Any:
        x = _CENTRE * (1 + q) / (1 - q)
        return (1 + 2 * x) * _exact.exp(x * x) * _exact.erfc(x) - 1

    return [float(c) for c in _exact.chebyfit(cache(exact), [-1, 0.77], terms)[::-1]]


def _tail(a: Reg) -> Reg:
    """`erfc(a)`, where `a` is not negative."""
    a = (a > 28).select(28, a)  # The result is zero by then.
    inverse = 1 / (a + _CENTRE)
    q = (a - _CENTRE) * inverse
    q = _fma(_fma(-q, a, _fma(q + 1, -_CENTRE, a)), inverse, q)
    fit = polynomial(q, _tail_polynomial(_by_type(a, 11, 23)))
    half = 0.5 / (a + 0.5)
    scaled = _fma(fit, half, half)
    # Each of these two corrections removes the rounding errors of the line before it.
    scaled = _fma(_fma(-2 * scaled, a, 1) - scaled + fit, half, scaled)
    square = a * a
    decay = _exp(-square)
    return _fma(scaled, decay, _fma(-a, a, square) * decay * scaled)


def _erf(x: Reg) -> Reg:
    def coefficient(k: int) -> float:
        return (-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1))

    tail = _series(x * x, coefficient, _by_type(x, 10, 18))
    near = _fma(x, _fma(tail, x * x, 2 / math.sqrt(math.pi) - 1), x)
    return _signed((_abs(x) < 1).select(near, 1 - _tail(_abs(x))), x)


def _erfc(x: Reg) -> Reg:
    tail = _tail(_abs(x))
    return (x < 0).select(2 - tail, tail)


def function_table() -> dict[str, Callable[..., Reg]]:
    """The functions for one run of straight-line code, where sine and cosine share their work."""
    both = cache(_sine_and_cosine)
    return FUNCTIONS | {
        "sin": lambda x: both(x)[0],
        "cos": lambda x: both(x)[1],
        "tan": lambda x: both(x)[0] / both(x)[1],
        "asin": lambda x: _atan2(x, _other_leg(x)),
        "acos": lambda x: _atan2(_other_leg(x), x),
        "atan": lambda x: _atan2(x, x.like(1)),
        "atan2": _atan2,
        "sinh": _sinh,
        "cosh": _cosh,
        "asinh": _asinh,
        "acosh": _acosh,
        "atanh": _atanh,
        "log2": partial(_log_to_base, 2),
        "log10": partial(_log_to_base, 10),
        "pow": _pow,
        "erf": _erf,
        "erfc": _erfc,
    }
