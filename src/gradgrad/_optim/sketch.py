"""A random map from many residual entries to fewer rows, which keeps the Jacobian's curvature.

The entries are shuffled, given random signs, and dealt out to the rows in turn. Each row of the
sketched Jacobian is then the gradient of a signed sum of entries, and costs about as much to make
as any other row.
"""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

# Dealt only once, two entries that alone decide some weights could land in one row, and the
# sketch would not tell them apart.
_COPIES = 2


class Deal(NamedTuple):
    """Row `first + i` of a sketch gets the sum over `j` of entry `places[i, j]` × `signs[i, j]`.

    A place counts within a group of entries. A sign of zero fills up a row that got one fewer.
    """

    first: int
    places: Tensor
    signs: Tensor

    def blocks(self, height: int) -> Iterator["Deal"]:
        for start in range(0, len(self.places), height):
            rows = slice(start, start + height)
            yield Deal(self.first + start, self.places[rows], self.signs[rows])


class Sketch:
    """A map to `height` rows, for entries in `groups`. A group holds the numbers of its entries.

    With no `generator` it is exact: each entry gets a row of its own. The groups follow one
    another round the rows, after the `before` entries of lower ranks. So a small group, such as
    the boundary's, shares rows with other groups rather than with itself.
    """

    def __init__(
        self,
        groups: Sequence[Tensor],
        height: int,
        before: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        self.height, self.is_exact, self._groups = height, generator is None, groups
        self.deals: list[list[Deal]] = []
        copies = 1 if generator is None else _COPIES
        first = before * copies
        for group in groups:
            self.deals.append(_dealt(len(group), first % height, height, generator, group.device))
            first += len(group) * copies

    def __call__(self, residual: Tensor) -> Tensor:
        sketched = residual.new_zeros(self.height)
        for group, deals in zip(self._groups, self.deals, strict=True):
            entries = residual[group]
            for first, places, signs in deals:
                sketched[first : first + len(places)] += (entries[places] * signs).sum(1)
        return sketched

    def transposed(self, rows: Tensor, count: int) -> Tensor:
        """From a number for each row to one for each of `count` entries."""
        entries = rows.new_zeros(count)
        for group, deals in zip(self._groups, self.deals, strict=True):
            for first, places, signs in deals:
                shares = rows[first : first + len(places), None] * signs
                entries.index_add_(0, group[places].flatten(), shares.flatten())
        return entries


def _dealt(
    count: int, first: int, height: int, generator: torch.Generator | None, device: torch.device
) -> list[Deal]:
    total = count if generator is None else count * _COPIES
    rows, depth = min(total, height), ceil(total / height)
    # Drawn on the CPU, a sketch is the same on every device.
    places = torch.zeros(depth * rows, dtype=torch.int64, device="cpu")
    signs = torch.zeros(depth * rows, dtype=torch.float32, device="cpu")
    if generator is None:
        places[:], signs[:] = torch.arange(count, device="cpu"), 1
    else:
        places[:total] = torch.randperm(total, generator=generator, device="cpu") % count
        signs[:total].bernoulli_(0.5, generator=generator).sub_(0.5).mul_(2 / _COPIES**0.5)
    places, signs = (x.view(depth, rows).T.contiguous().to(device) for x in (places, signs))
    last = height - first
    pieces = Deal(first, places[:last], signs[:last]), Deal(0, places[last:], signs[last:])
    return [deal for deal in pieces if len(deal.places)]
