"""What is known of one column of a tensor: a sum of derivatives, with constant weights."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

Coordinate = tuple[int, int]  # The number of a tensor that is differentiated by, and its column.


class Derivative(NamedTuple):
    """Of one column of a field, in each row."""

    field: int
    column: int
    by: tuple[Coordinate, ...]  # Sorted.
    attached: bool  # One that has no graph must not lend its value to one that has.

    def again(self, coordinate: Coordinate, attached: bool) -> "Derivative":
        return self._replace(by=tuple(sorted((*self.by, coordinate))), attached=attached)


Sum = frozenset[tuple[Derivative, Fraction]]


@dataclass(frozen=True, eq=False)
class LinearForm:
    """`terms + rest`. A `rest` of None is unknown, but is right if the sums in `needs` are."""

    terms: dict[Derivative, Fraction] = field(default_factory=dict)
    rest: Fraction | None = None
    needs: frozenset[Sum] = frozenset()

    @property
    def constant(self) -> Fraction | None:
        return None if self.terms else self.rest

    def sums(self) -> frozenset[Sum]:
        """What has to be right for this value to be right."""
        return self.needs | {frozenset(self.terms.items())} if self.terms else self.needs

    def __add__(self, other: "LinearForm") -> "LinearForm":
        terms = self.terms | other.terms
        for shared in self.terms.keys() & other.terms.keys():
            if (self.terms[shared] > 0) != (other.terms[shared] > 0):
                # What cancels would be free to take any size, and to drown the other terms.
                return LinearForm(needs=self.sums() | other.sums())
            terms[shared] += self.terms[shared]
        rest = None if self.rest is None or other.rest is None else self.rest + other.rest
        return LinearForm(terms, rest, self.needs | other.needs)

    def __mul__(self, other: "LinearForm") -> "LinearForm":
        if self.constant is not None:
            return other.scaled(self.constant)
        if other.constant is not None:
            return self.scaled(other.constant)
        return LinearForm(needs=self.sums() | other.sums())

    def __truediv__(self, other: "LinearForm") -> "LinearForm":
        if other.constant:
            return self.scaled(1 / other.constant)
        return LinearForm(needs=self.sums() | other.sums())

    def scaled(self, factor: Fraction) -> "LinearForm":
        if not factor:
            return ZERO
        terms = {derivative: weight * factor for derivative, weight in self.terms.items()}
        return LinearForm(terms, None if self.rest is None else self.rest * factor, self.needs)


ZERO, UNKNOWN = LinearForm(rest=Fraction(0)), LinearForm()


def number(value: object) -> LinearForm:
    if isinstance(value, int | float) and value - value == 0:
        return LinearForm(rest=Fraction(value))
    return UNKNOWN
