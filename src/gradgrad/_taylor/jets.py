"""Arithmetic on jets: the derivatives of one tensor, channel by channel.

A channel that is absent is zero. One that is present has the tensor's rank, after a leading axis
of directions if it is stacked. An axis along which it is constant may have length one, so what
does not depend on the row is computed once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import factorial
from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._taylor.channels import Channels

Jet = dict[int, Tensor]
Product = Callable[[Tensor, Tensor], Tensor]

# A number times a tensor. The number waits for an addition, whose `alpha` applies it for free.
Term = tuple[float, Tensor]


class Series(NamedTuple):
    """A function's derivatives at a point: the k-th is `factor * number * tensor`.

    `None` stands for one. Derivatives past the end of the list are zero.
    """

    derivatives: Sequence[tuple[float, Tensor | None]]
    factor: Tensor | None = None


def weighted_sum(terms: Sequence[Term]) -> Tensor:
    weight, total = _gathered(terms)
    return total if weight == 1 else total * weight


def _gathered(terms: Sequence[Term]) -> Term:
    if len(terms) == 1:
        return terms[0]
    (weight, total), *rest = sorted(terms, key=lambda term: (term[0] != 1, -abs(term[0])))
    for other, tensor in rest:
        total = total + tensor if other == weight else total.add(tensor, alpha=other / weight)
    return weight, total


def add(*parts: tuple[float, Jet]) -> Jet:
    """A weighted sum of jets of one rank."""
    live = [(weight, jet) for weight, jet in parts if weight]
    channels = sorted({c for _, jet in live for c in jet})
    return {c: weighted_sum([(w, jet[c]) for w, jet in live if c in jet]) for c in channels}


@dataclass(frozen=True)
class Algebra:
    """Products and compositions of jets, in the channels up to `order`."""

    channels: Channels
    order: int

    @cached_property
    def carried(self) -> list[int]:
        return [c for c, order in enumerate(self.channels.orders) if order <= self.order]

    def lowered(self) -> "Algebra":
        return Algebra(self.channels, self.order - 1)

    def truncated(self, jet: Jet) -> Jet:
        return {c: t for c, t in jet.items() if self.channels.orders[c] <= self.order}

    def expanded(self, jet: Jet, shape: Sequence[int]) -> Jet:
        """The jet with its constant axes at their full length."""
        stacked = self.channels.stacked
        return {c: t.expand((-1, *shape) if stacked[c] else shape) for c, t in jet.items()}

    def multiply(
        self,
        a: Jet,
        b: Jet,
        a_value: Tensor | None,
        b_value: Tensor | None,
        op: Product = torch.mul,
    ) -> Jet:
        """Leibniz's rule for bilinear `op`. A value is read only if the other factor varies."""
        result = {}
        for c in self.carried:
            terms = self.cross_terms(c, a, b, op)
            if c in a and a is b and a_value is b_value is not None and op is torch.mul:
                terms.append((2.0, a[c] * b_value))
            else:
                if c in a and b_value is not None:
                    terms.append((1.0, op(a[c], b_value)))
                if c in b and a_value is not None:
                    terms.append((1.0, op(a_value, b[c])))
            if terms:
                result[c] = weighted_sum(terms)
        return result

    def divide(
        self, b: Jet, a: Jet, x_value: Tensor, op: Product, undo: Callable[[Tensor], Tensor]
    ) -> Jet:
        """The jet of x in `op(a, x) = b`, where `undo` solves that equation at the value of a."""
        x: Jet = {}
        for c in self.carried:
            terms = [(-weight, term) for weight, term in self.cross_terms(c, a, x, op)]
            terms += [(-1.0, op(a[c], x_value))] if c in a else []
            terms += [(1.0, b[c])] if c in b else []
            if terms:
                x[c] = undo(weighted_sum(terms))
        return x

    def compose(self, u: Jet, series: Series) -> Jet:
        """Faà di Bruno's formula: the function's series, summed over the powers of the jet."""
        powers = [{c: (1.0, t) for c, t in u.items()}]
        for k in range(2, min(self.order, len(series.derivatives)) + 1):
            powers.append(self._power(powers[k // 2 - 1], powers[(k + 1) // 2 - 1]))
        terms: dict[int, list[Term]] = {}
        for k, (power, (number, tensor)) in enumerate(
            zip(powers, series.derivatives, strict=False), 1
        ):
            for c, (weight, t) in power.items() if number else ():
                term = weight * number / factorial(k), t if tensor is None else tensor * t
                terms.setdefault(c, []).append(term)
        if series.factor is None:
            return {c: weighted_sum(parts) for c, parts in terms.items()}
        return {c: series.factor * weighted_sum(parts) for c, parts in terms.items()}

    def chain(self, u: Jet, slope_value: Tensor, slope: Jet) -> Jet:
        """The chain rule, `dy = slope * du`, given the jet of the slope to one order less."""
        found = {c: self.chain_terms(c, u, slope_value, slope) for c in self.carried}
        return {c: weighted_sum(terms) for c, terms in found.items() if terms}

    def chain_terms(self, c: int, u: Jet, slope_value: Tensor, slope: Jet) -> list[Term]:
        """The terms of channel `c`. They read only those channels of the slope that come before."""
        pairs = [(i, j, w) for i, j, w in self.chain_splits(c) if i in u and j in slope]
        terms = [(w, self._joined(c, i, u[i], slope[j], torch.mul)) for i, j, w in pairs]
        return [*terms, (1.0, slope_value * u[c])] if c in u else terms

    def chain_splits(self, c: int) -> list[tuple[int, int, float]]:
        """The weights of `u[i] * slope[j]` in `y[c]`, by Euler's identity on homogeneous terms."""
        orders = self.channels.orders
        return [
            (i, j, w * orders[i] / (orders[i] + orders[j])) for i, j, w in self.channels.splits[c]
        ]

    def cross_terms(self, c: int, a: Jet, b: Jet, op: Product) -> list[Term]:
        """The terms of channel `c` of a product in which both factors are differentiated."""
        if not (a and b and self.channels.splits[c]):
            return []
        left = {i: (1.0, t) for i, t in a.items()}
        return self._cross(c, left, left if b is a else {j: (1.0, t) for j, t in b.items()}, op)

    def _power(self, a: dict[int, Term], b: dict[int, Term]) -> dict[int, Term]:
        found = {c: self._cross(c, a, b, torch.mul) for c in self.carried}
        return {c: _gathered(terms) for c, terms in found.items() if terms}

    def _cross(self, c: int, a: dict[int, Term], b: dict[int, Term], op: Product) -> list[Term]:
        symmetric = a is b and op is torch.mul
        partners: dict[int, list[Term]] = {}
        for i, j, weight in self.channels.splits[c]:
            if i in a and j in b and not (symmetric and i > j):
                weight *= b[j][0] * (2 if symmetric and i < j else 1)
                partners.setdefault(i, []).append((weight, b[j][1]))
        # Summing the partners of a factor first leaves one product for each factor.
        gathered = {i: _gathered(terms) for i, terms in partners.items()}
        return [(a[i][0] * w, self._joined(c, i, a[i][1], t, op)) for i, (w, t) in gathered.items()]

    def _joined(self, c: int, i: int, left: Tensor, right: Tensor, op: Product) -> Tensor:
        stacked = self.channels.stacked
        return op(left, right).sum(0) if stacked[i] and not stacked[c] else op(left, right)
