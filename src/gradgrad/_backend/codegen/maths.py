"""Elementwise functions on numbers and on vectors of them, as far as every target has the same.

The exponentials and logarithms are series, inlined. Each target brings its own sines and their kin.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from gradgrad._backend.codegen.code import ELEMENTS, Emitter, Reg, Type


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    log2_parts: tuple[float, float]  # the first has few bits, so its multiples are exact
    exp_terms: int
    log_terms: int


_FORMATS = {
    "float": _Format("i32", 23, 127, (0.693359375, -2.1219444005469057e-4), 7, 4),
    "double": _Format("i64", 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 13, 10),
}


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _bits(x: Reg) -> Reg:
    return x.convert("bitcast", x.type.of(_FORMATS[x.type.element].integer))


def _power_of_two(exponent: Reg, kind: Type) -> Reg:
    form = _FORMATS[kind.element]
    return ((exponent + form.bias) << form.fraction_bits).convert("bitcast", kind)


def times_power_of_two(x: Reg, exponent: Reg) -> Reg:
    half = exponent >> 1  # two factors reach subnormal results and infinity
    return x * _power_of_two(half, x.type) * _power_of_two(exponent - half, x.type)


def _clamped(x: Reg, low: float, high: float) -> Reg:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _reduced(x: Reg) -> tuple[Reg, Reg]:
    """`n` and `p` such that `exp(x) = 2ⁿ (1 + p)`."""
    form = _FORMATS[x.type.element]
    # Adding this pushes the fraction out of a number, which rounds it to an integer.
    rounder = x.like(1.5 * 2**form.fraction_bits)
    shifted = x.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.fma(-form.log2_parts[1], n.fma(-form.log2_parts[0], x))
    tail = polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    return _bits(shifted) - _bits(rounder), tail.fma(r * r, r)


def _exp(x: Reg) -> Reg:
    form = _FORMATS[x.type.element]
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)
    n, p = _reduced(_clamped(x, -reach, reach))
    return times_power_of_two(p + 1, n)


def _moderate_expm1(x: Reg) -> Reg:
    n, p = _reduced(x)
    scale = _power_of_two(n, x.type)
    return scale.fma(p, scale - 1)


_SATURATED = 40.0  # exp of this swamps 1 in either format


def _expm1(x: Reg) -> Reg:
    small = _moderate_expm1(_clamped(x, -_SATURATED, _SATURATED)).intrinsic("copysign", x)
    return (x > _SATURATED).select(_exp(x), small)


def _tanh(x: Reg) -> Reg:
    twice = x.intrinsic("fabs") * 2
    grown = _moderate_expm1((twice > _SATURATED).select(_SATURATED, twice))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def split_binary(x: Reg) -> tuple[Reg, Reg]:
    """`n` and a small `f` such that `x = 2ⁿ (1 + f)`, where `x` is positive and finite."""
    form = _FORMATS[x.type.element]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(subnormal.select(x * 2.0**form.fraction_bits, x))
    exponent = (bits - _bits(x.like(math.sqrt(0.5)))) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).convert("bitcast", x.type) - 1
    exponent = subnormal.select(exponent - form.fraction_bits, exponent)
    return exponent.convert("trunc", x.type.of("i32")).convert("sitofp", x.type), f


def _log(x: Reg, correction: Reg | None = None) -> Reg:
    form, (n, f) = _FORMATS[x.type.element], split_binary(x)
    # log(1 + f) = 2 atanh(s), and 2s = f - sf keeps the leading term exact.
    s = f / (f + 2)
    tail = (s * s) * polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    low = n * form.log2_parts[1] if correction is None else n.fma(form.log2_parts[1], correction)
    result = n.fma(form.log2_parts[0], s.fma(tail - f, low) + f)
    edge = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, edge)


def _log1p(x: Reg) -> Reg:
    rounded = x + 1
    return _log(rounded, (x - (rounded - 1)) / rounded).intrinsic("copysign", x)


def _extreme(beats: Callable[[Reg, Reg], Reg], x: Reg, y: Reg) -> Reg:
    return (beats(x, y) | x.ne(x)).select(x, y)


def _intrinsic(name: str) -> Callable[[Reg], Reg]:
    return lambda x: x.intrinsic(name)


def cast(x: Reg, to: Type) -> Reg:
    if x.type.element == "i1":
        return x.select(x.code.constant(1, to), 0)
    if x.type.is_float != to.is_float:
        return x.convert("sitofp" if to.is_float else "fptosi", to)
    wider, narrower = ("fpext", "fptrunc") if to.is_float else ("sext", "trunc")
    return x.convert(wider if to.itemsize > x.type.itemsize else narrower, to)


SERIES: dict[str, Callable[..., Reg]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
}
FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "add": lambda *terms: reduce(operator.add, terms),
    "mul": lambda *factors: reduce(operator.mul, factors),
    "sub": operator.sub,
    "div": operator.truediv,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Reg.eq,
    "ne": Reg.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "where": Reg.select,
    "maximum": partial(_extreme, operator.ge),
    "minimum": partial(_extreme, operator.le),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    **SERIES,
}
# What each kind of reduction starts from.
NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}


def evaluate(
    code: Emitter,
    terms: Sequence[tuple[Any, ...]],
    lanes: int,
    load: Callable[[int, Type], Reg],
    functions: Mapping[str, Callable[..., Reg]],
) -> list[Reg]:
    """The value of each term of a fused loop. `load` gives the input with a given number."""
    values: list[Reg] = []
    for function, dtype, *arguments in terms:
        kind = Type(ELEMENTS[dtype], lanes)
        if function == "number":
            parse = float if kind.is_float else ast.literal_eval
            value = code.constant(parse(arguments[0]), kind)
        elif function == "input":
            value = load(arguments[0], kind)
        elif function == "cast":
            value = cast(values[arguments[0]], kind)
        else:
            value = functions[function](*(values[i] for i in arguments))
        values.append(value)
    return values
