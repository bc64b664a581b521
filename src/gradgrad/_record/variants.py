"""What traces find of one structure, and the numbers that it has been seen with."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from gradgrad._record.layouts import Layout
from gradgrad._record.work import Work
from gradgrad._trace.refusal import Untraceable

Made = TypeVar("Made")
# From a call's numbers to its free sizes, or to `None` if a trace does not serve.
Match = Callable[[Sequence[Any]], tuple[int, ...] | None]

_KEPT_SAMPLES = 12


class ProbedTensor(NamedTuple):
    """One tensor of a call's result. It is the argument `base` itself, a view of it, or new."""

    layout: Layout
    base: int | None
    is_base: bool


class Outcome(NamedTuple):
    template: Sequence[Any]
    numbers: Sequence[Any]
    results: Sequence[ProbedTensor]
    written: Sequence[int]  # The arguments that the call writes to.
    draw: Callable[[], list[Tensor]] | None
    work: Work
    bounds: Sequence[tuple[int, int, int]]  # An argument that holds indices, and their range.


Probe = Callable[[tuple[int, ...]], Outcome] | Untraceable


class Variants(Generic[Made]):
    """What has been made of one structure, each for the numbers that its trace serves."""

    def __init__(self) -> None:
        self.made: list[tuple[Match, Made]] = []
        self.samples: list[Sequence[Any]] = []

    def find(self, numbers: Sequence[Any]) -> tuple[Made, tuple[int, ...]] | None:
        for match, made in self.made:
            if (sizes := match(numbers)) is not None:
                return made, sizes
        return None

    def sample(self, numbers: Sequence[Any]) -> None:
        if numbers not in self.samples:
            self.samples = [*self.samples[-_KEPT_SAMPLES:], numbers]

    def labels(self) -> list[Any]:
        """Numbers that have always been equal are taken for one, until a call shows otherwise."""
        columns = zip(*self.samples, strict=True)
        return [column if any(n != column[0] for n in column) else None for column in columns]

    def add(self, match: Match, made: Made) -> None:
        self.made = [(match, made), *self.made]
