"""The Taylor passes that give the sums of derivatives that a trace uses, and what they cost."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from gradgrad._rewrite.forms import Coordinate, Derivative
from gradgrad._rewrite.gradients import Gradients
from gradgrad._rewrite.hazards import may_give_zeros
from gradgrad._taylor import ChannelPlan, Polynomial, plan_channels
from gradgrad._taylor.growth import PRODUCTS
from gradgrad._torch.nodes import kind_of

Operator = frozenset[tuple[tuple[Coordinate, ...], Fraction]]

_MOST_CANCELLATION = 8  # How much larger than a sum the parts that make it up may be.
_LARGEST_WEIGHT = 1e9


def operators_of(terms: Iterable[tuple[Derivative, Fraction]]) -> dict[Derivative, Operator]:
    """A sum of derivatives, as an operator on each column. That is a derivative by nothing."""
    found = defaultdict(list)
    for derivative, weight in terms:
        found[derivative._replace(by=())].append((derivative.by, weight))
    return {column: frozenset(parts) for column, parts in found.items()}


@dataclass
class TaylorPass:
    """One pass, for fields whose bodies overlap. Two traces of a recording have equal ones."""

    # For each field, the way to each target that it depends on.
    paths: dict[int, dict[int, tuple[int, ...]]]
    operators: set[Operator]
    calls: set[int]
    reverse_cost: int  # In passes through the body.
    is_proved: bool
    may_omit_zeros: bool  # Whether a weight may get no gradient, where reverse mode gives zeros.

    @cached_property
    def coordinates(self) -> list[Coordinate]:
        return sorted({c for operator in self.operators for by, _ in operator for c in by})

    @cached_property
    def plan(self) -> ChannelPlan:
        # In a fixed order, so that each process traces the same graph.
        return plan_channels([*map(self.polynomial, sorted(self.operators, key=sorted))])

    def polynomial(self, operator: Operator) -> Polynomial:
        """Without the terms in coordinates that nothing uses."""
        counted = ((tuple(map(by.count, self.coordinates)), by, w) for by, w in sorted(operator))
        return {counts: weight for counts, by, weight in counted if sum(counts) == len(by)}

    @property
    def pays(self) -> bool:
        try:
            orders = self.plan.channels.orders
        except ValueError:  # There are too many channels.
            return False
        # With as many products, Taylor mode has less to do between them from the second order on.
        is_cheaper = len(orders) < self.reverse_cost + (max(orders, default=0) > 1)
        return self.is_proved and is_cheaper and all(map(self._is_accurate, self.operators))

    def _is_accurate(self, operator: Operator) -> bool:
        polynomial = self.polynomial(operator)
        sizes = {m: sum(map(abs, self.plan.recipe({m: Fraction(1)}).values())) for m in polynomial}
        parts = sum(abs(weight) * sizes[m] for m, weight in polynomial.items())
        whole = sum(map(abs, polynomial.values()))
        return parts <= _MOST_CANCELLATION * whole and max(sizes.values()) <= _LARGEST_WEIGHT


def passes_of(gradients: Gradients) -> list[TaylorPass]:
    """For a trace that has finished."""
    ancestry, groups = gradients.ancestry, []  # type: ignore[var-annotated]
    for field, target in sorted(gradients.pairs):
        body = ancestry.body(gradients.fields[field], gradients.targets[target]) or ()
        members: set[Any] = {field, *(node for node in body if kind_of(node) in PRODUCTS)}
        members = members.union(*(group for group in groups if group & members))
        groups = [group for group in groups if not group & members] + [members]
    used: dict[int, set[Operator]] = defaultdict(set)
    for terms in gradients.follower.used():
        for column, operator in operators_of(terms).items():
            used[column.field].add(operator)
    fields = [{member for member in group if type(member) is int} for group in groups]
    return [_pass(gradients, own, used) for own in fields]


def _pass(gradients: Gradients, fields: set[int], used: dict[int, set[Operator]]) -> TaylorPass:
    ancestry, operators = gradients.ancestry, set().union(*(used[field] for field in fields))
    # Reverse mode gives zeros, and not None, to the weights behind a derivative that is dropped.
    is_proved = all(used[field] for field in fields)
    paths: dict[int, dict[int, tuple[int, ...]]] = {field: {} for field in fields}
    # A derivative depends on what lies in its body in a way that differs between the modes.
    by = {node for node, _ in gradients.targets}
    order = max((len(way) for operator in operators for way, _ in operator), default=0)
    may_omit_zeros = False
    for target in {target for field, target in gradients.pairs if field in fields}:
        for field in fields:
            node, edge = gradients.fields[field], gradients.targets[target]
            if ancestry.depends(node, edge):
                body = ancestry.body(node, edge)
                is_proved &= body is not None and by.isdisjoint(body)
                may_omit_zeros |= any(may_give_zeros(each, order) for each in body or ())
                paths[field][target] = ancestry.path(node, edge)
    is_proved &= by.isdisjoint(ancestry.derived)
    pulls = defaultdict(set)
    for pull in gradients.pulls:
        if pull.field in fields:
            pulls[pull.call].add((pull.order, pull.cotangent))
    # A pass goes back through the body and through each earlier pass that its output is made of.
    cost = sum(
        2 ** (max(order for order, _ in own) - 1) for own in {*map(frozenset, pulls.values())}
    )
    return TaylorPass(paths, operators, set(pulls), cost, is_proved, may_omit_zeros)
