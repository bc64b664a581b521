"""Why a function cannot be traced."""

import sys
from traceback import walk_stack

from gradgrad._ir.location import Location, user_location
from gradgrad.errors import DerivativeError


class Untraceable(DerivativeError):
    """`what` the function does at `where` cannot be replayed; `cure` says what to write instead."""

    def __init__(self, what: str, cure: str = "", where: Location | None = None) -> None:
        self.what, self.cure, self.where = what, cure, where or user_location()
        place = f" at {self.where}" if self.where.line else ""
        super().__init__(f"it {what}{place}. {cure}".rstrip())


def reading_data(how: str) -> Untraceable:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    if any(name.startswith("torch.distributions") for name in callers):
        return Untraceable("checks the arguments of a distribution", "Pass validate_args=False.")
    return Untraceable(
        f"reads the data in a tensor ({how})",
        "Choose between values with torch.where, and return what you want to log.",
    )
