"""The fewest derivatives that a pass must carry to give some asked ones.

A differential operator is a polynomial in the partial derivatives. By Leibniz's rule, its value on
a product needs its own value on each factor, and the values of the polynomial's derivatives. So a
pass carries a basis of those derivatives, and each asked sum as one collapsed channel: a Laplacian
in d dimensions takes d + 1 channels, and `u_t - 0.01 u_xx` takes two.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from math import comb, prod
from typing import NamedTuple

MAX_ORDER = 16
MAX_CHANNELS = 512

Monomial = tuple[int, ...]  # how often each variable is differentiated by
Polynomial = dict[Monomial, Fraction]


class LeibnizTerm(NamedTuple):
    """A term `weight * f[left] * g[right]` of Leibniz's rule, where both are derivatives."""

    left: int
    right: int
    weight: float


@dataclass(frozen=True, eq=False)
class Channels:
    """For each channel: its order, its Leibniz rule, and whether it holds a stack of directions.

    A channel comes after those that its rule reads, and those are homogeneous. Where the rule of a
    plain channel reads stacked ones, the product is summed over the directions.
    """

    orders: tuple[int, ...]
    splits: tuple[tuple[LeibnizTerm, ...], ...]
    stacked: tuple[bool, ...]


SLOPES = Channels(orders=(1,), splits=((),), stacked=(True,))
LAPLACIAN = Channels(orders=(1, 2), splits=((), (LeibnizTerm(0, 0, 2.0),)), stacked=(True, False))


class ChannelPlan(NamedTuple):
    channels: Channels
    seeds: list[dict[int, float]]  # for each channel, its weight on each variable's direction
    recipes: list[dict[int, float]]  # for each asked operator, its weight on each channel
    # The same for any operator. It is linear, and right for sums of the asked ones.
    recipe: Callable[[Polynomial], dict[int, float]]


def plan_channels(operators: Sequence[Polynomial]) -> ChannelPlan:
    """The channels for `operators`, whose terms of order zero are left to the caller."""
    operators = [{m: c for m, c in operator.items() if c and any(m)} for operator in operators]
    order = max((sum(m) for operator in operators for m in operator), default=0)
    if order > MAX_ORDER:
        raise ValueError(f"a derivative of order {order} is past the limit of order {MAX_ORDER}")

    lower, top = _Subspace(), _Subspace()
    waiting = [d for operator in operators for d in _derivatives(operator)]
    while waiting:
        if lower.add(polynomial := waiting.pop()):
            waiting += _derivatives(polynomial)
            _limit_count(len(lower.basis))
    for operator in operators:
        top.add(lower.remainder(operator))
        _limit_count(len(lower.basis) + len(top.basis))

    pivots = sorted(lower.basis, key=_rank) + sorted(top.basis, key=_rank)
    # With no coefficient above one, a channel is no larger than the derivatives in it.
    basis = [_normalised((lower.basis | top.basis)[pivot]) for pivot in pivots]
    place = {pivot: (c, basis[c][pivot]) for c, pivot in enumerate(pivots)}
    readable = {pivot: place[pivot] for pivot in lower.basis}

    def recipe(operator: Polynomial) -> dict[int, float]:
        parts = {m: c for m, c in operator.items() if m in lower.basis}
        parts |= {m: c for m, c in lower.remainder(operator).items() if m in top.basis}
        return {place[m][0]: float(c / place[m][1]) for m, c in parts.items()}

    channels = Channels(
        orders=tuple(map(sum, pivots)),
        splits=tuple(tuple(_splits(polynomial, readable)) for polynomial in basis),
        stacked=(False,) * len(basis),
    )
    seeds = [{m.index(1): float(c) for m, c in p.items() if sum(m) == 1} for p in basis]
    return ChannelPlan(channels, seeds, list(map(recipe, operators)), recipe)


class _Subspace:
    """A space of polynomials in reduced echelon form: each basis element alone has its pivot."""

    def __init__(self) -> None:
        self.basis: dict[Monomial, Polynomial] = {}

    def remainder(self, polynomial: Polynomial) -> Polynomial:
        for pivot in [m for m in polynomial if m in self.basis]:
            polynomial = _minus(polynomial, polynomial[pivot], self.basis[pivot])
        return polynomial

    def add(self, polynomial: Polynomial) -> bool:
        """Whether the space grew."""
        if not (new := self.remainder(polynomial)):
            return False
        pivot = max(new, key=_rank)
        new = {m: c / new[pivot] for m, c in new.items()}
        for other, old in self.basis.items():
            if pivot in old:
                self.basis[other] = _minus(old, old[pivot], new)
        self.basis[pivot] = new
        return True


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    return sum(monomial), monomial


def _minus(a: Polynomial, weight: Fraction, b: Polynomial) -> Polynomial:
    difference = a | {m: a.get(m, 0) - weight * c for m, c in b.items()}
    return {m: c for m, c in difference.items() if c}


def _normalised(polynomial: Polynomial) -> Polynomial:
    largest = max(polynomial.values(), key=abs)
    return {m: c / largest for m, c in polynomial.items()}


def _derivatives(polynomial: Polynomial) -> list[Polynomial]:
    """The derivative of each homogeneous part in each variable, constants left out."""
    found: dict[tuple[int, int], Polynomial] = {}
    for m, c in polynomial.items():
        order = sum(m)
        for v, count in enumerate(m):
            if count and order > 1:
                found.setdefault((order, v), {})[(*m[:v], count - 1, *m[v + 1 :])] = c * count
    return list(found.values())


def _splits(
    polynomial: Polynomial, place: dict[Monomial, tuple[int, Fraction]]
) -> Iterator[LeibnizTerm]:
    # In echelon form, a basis element's weight in any polynomial can be read at its pivot.
    for m, c in polynomial.items():
        for left in product(*(range(count + 1) for count in m)):
            if left in place and (right := tuple(map(int.__sub__, m, left))) in place:
                (i, scale_i), (j, scale_j) = place[left], place[right]
                yield LeibnizTerm(i, j, float(c * prod(map(comb, m, left)) / (scale_i * scale_j)))


def _limit_count(count: int) -> None:
    if count > MAX_CHANNELS:
        raise ValueError(
            f"these derivatives need more than the limit of {MAX_CHANNELS} channels in one pass; "
            "ask for fewer at a time, or use gg.hessian or gg.laplacian for many dimensions"
        )
