"""Why a function cannot be traced."""

from gradgrad._ir.location import Location, user_location
from gradgrad.errors import DerivativeError


class Untraceable(DerivativeError):
    """`what` the function does at `where` cannot be replayed; `cure` says what to write instead."""

    def __init__(self, what: str, cure: str = "", where: Location | None = None) -> None:
        self.what, self.cure, self.where = what, cure, where or user_location()
        place = f" at {self.where}" if self.where.line else ""
        super().__init__(f"it {what}{place}. {cure}".rstrip())

    def copy(self) -> "Untraceable":
        """Raise a copy of one that is kept: its traceback would keep the user's tensors alive."""
        return Untraceable(self.what, self.cure, self.where)


def reading_data(how: str) -> Untraceable:
    return Untraceable(
        f"reads the data in a tensor ({how})",
        "Choose between values with torch.where, and return what you want to log.",
    )
