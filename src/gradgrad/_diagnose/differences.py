"""The oracle: a function's derivatives in each mix of modes, beside finite differences.

A mix reads outermost first, R for reverse and F for forward. "RF" is the gradient of a tangent.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradgrad._effects.generators import seeded

Scalar = Callable[[Tensor], Tensor]
Status = Literal["right", "wrong", "not finite", "raises", "no oracle"]

_TOLERANCE = 1e-6
# A derivative has to agree at one of these: small steps pass kinks by, large ones drown rounding.
_STEPS = (1e-5, 1e-7, 1e-3)


class Verdict(NamedTuple):
    modes: str
    status: Status
    value: float = math.nan
    expected: float = math.nan
    error: Exception | None = None


def every_mix(order: int) -> list[str]:
    return ["".join(mix) for n in range(1, order + 1) for mix in product("RF", repeat=n)]


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class Curve:
    """`f` along a random curve through `inputs`, reduced to a function of one number.

    Both the curve and the reduction bend, so that the tangents and cotangents that reach `f` vary
    too, as they do in the middle of a network. `f` makes the same random draws on every call.
    """

    def __init__(
        self, f: Callable[..., Iterable[Any]], inputs: Sequence[Tensor], seed: int = 0
    ) -> None:
        self._f, self._seed = f, seed
        self._generator = torch.Generator().manual_seed(seed)
        self.origin = torch.zeros((), dtype=torch.float64, device=inputs[0].device)
        self._inputs = [(x.detach(), self._noise(x), self._noise(x)) for x in inputs]
        self._outputs = []
        self.is_defined = True
        for y in self._evaluate(self.origin):
            y = y.detach()
            self.is_defined &= not y.isnan().any()
            finite = y.isfinite()
            centre = y.where(finite, 0)
            scale = max(1.0, float(centre.abs().max())) if y.numel() else 1.0
            self._outputs.append((finite, centre, scale, self._noise(y), self._noise(y)))
        self.dtypes = [centre.dtype for _, centre, *_ in self._outputs]

    def _noise(self, like: Tensor) -> Tensor:
        noise = torch.randn(like.shape, generator=self._generator, dtype=like.dtype, device="cpu")
        return noise.to(like.device)

    def _evaluate(self, s: Tensor) -> list[Tensor]:
        moved = [x + (t := s.to(x.device)) * (slope + t * bend) for x, slope, bend in self._inputs]
        with seeded(self._seed):
            outputs = [y for y in self._f(*moved) if is_inexact(y)]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs]

    def __call__(self, s: Tensor) -> Tensor:
        total = s * 0
        for y, (finite, centre, scale, slope, bend) in zip(
            self._evaluate(s), self._outputs, strict=True
        ):
            change = (y.masked_fill(~finite, 0) - centre) / scale
            total = total + (change * (slope + change * bend)).sum().to(s.device)
        return total


def _reverse(g: Scalar) -> Scalar:
    def derivative(s: Tensor) -> Tensor:
        s = s if s.requires_grad else s.clone().requires_grad_()
        value = g(s)
        if not value.requires_grad:
            return torch.zeros_like(value)
        return torch.autograd.grad(value, s, create_graph=True, materialize_grads=True)[0]

    return derivative


def _forward(g: Scalar) -> Scalar:
    def derivative(s: Tensor) -> Tensor:
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(g(forward_ad.make_dual(s, torch.ones_like(s)))).tangent
        return torch.zeros_like(s) if tangent is None else tangent

    return derivative


def _func_forward(g: Scalar) -> Scalar:
    return lambda s: torch.func.jvp(g, (s,), (torch.ones_like(s),))[1]


def differentiate(g: Scalar, modes: str, *, func: bool = False) -> Scalar:
    """The derivative of `g` in these modes: by autograd, or by `torch.func` if asked or needed."""
    func = func or modes.count("F") > 1
    steps = {"R": torch.func.grad, "F": _func_forward} if func else {"R": _reverse, "F": _forward}
    for mode in reversed(modes):
        g = steps[mode](g)  # type: ignore[operator]
    return g


def _alike(a: float, b: float) -> bool:
    return abs(a - b) <= 1e-2 * max(abs(a), abs(b), 1e-2)


def judge(curve: Curve, mixes: Iterable[str], *, func: bool = False) -> Iterator[Verdict]:
    """A verdict on each mix, lowest order first.

    Each order is held against central differences of the order below, in a mix found right.
    """
    trusted = {0: ""}

    @cache
    def value(modes: str, at: float) -> float:
        with torch.enable_grad():
            return float(differentiate(curve, modes, func=func)(curve.origin + at).detach())

    def verdict(modes: str) -> Verdict:
        found = value(modes, 0.0)
        below = trusted.get(len(modes) - 1)
        if below is None:
            return Verdict(modes, "no oracle", found)
        estimates = []
        for step in _STEPS:
            estimate = (value(below, step) - value(below, -step)) / (2 * step)
            scale = max(abs(estimate), abs(value(below, 0.0)), 1e-2)
            if abs(found - estimate) <= _TOLERANCE * scale < math.inf:
                trusted.setdefault(len(modes), modes)
                return Verdict(modes, "right", found, estimate)
            estimates.append(estimate)
        # At a kink the slopes on the two sides disagree, and at a jump those of two steps do.
        step, here = _STEPS[0], value(below, 0.0)
        left, right = ((value(below, side) - here) / side for side in (-step, step))
        if not (
            _alike(left, right) and any(_alike(estimates[0], other) for other in estimates[1:])
        ):
            return Verdict(modes, "no oracle", found, estimates[0])
        if math.isfinite(found):
            return Verdict(modes, "wrong", found, estimates[0])
        return Verdict(
            modes, "not finite" if curve.is_defined else "no oracle", found, estimates[0]
        )

    for modes in sorted(mixes, key=len):
        try:
            outcome = verdict(modes)
        except Exception as error:
            outcome = Verdict(modes, "raises", error=error)
        yield outcome
