"""What the scheduler asks of the machine that a program is for.

The scheduler decides which axes are rows, which ops share a tile and in what order they run. A
target says what it accepts, what a choice of rows costs and which tile it wants. The answers steer
speed alone: every schedule is right on every target.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from gradgrad._backend.lower.builder import Limits
from gradgrad._ir.primitives import Op, Read
from gradgrad._ir.sizes import Estimate

if TYPE_CHECKING:
    from gradgrad._backend.schedule.layout import Schedule, Stage
    from gradgrad._backend.schedule.tiling import Tiling


class Target(Protocol):
    """Costs are in units of one elementwise operation on one element. Its `repr` is a cache key."""

    @property
    def limits(self) -> Limits:
        """What is lowered to primitives. The rest stays a call to PyTorch."""

    def cost_without_rows(self, op: Op, estimate: Estimate) -> float:
        """The cost of running `op` once, in no tile."""

    def cost_in_tiles(self, cost: float, groups: int, rows: int, itemsize: int) -> float:
        """What work of `cost` comes to, given that so few rows may leave the machine idle."""

    def weight_order(
        self, op: Op, tiling: "Tiling", weight: Read, estimate: Estimate
    ) -> list[int] | None:
        """The axes of the product `op` in the order in which to copy `weight`, if a copy pays."""

    def choose_tile(self, stages: Sequence["Stage"], schedule: "Schedule") -> None:
        """Set one tile size on these regions, which run over the same rows and hand tiles on."""
