"""The one call of a function that was given to an operator, while its calls are being noted."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

from gradgrad._record.noise import Noise
from gradgrad._record.recording import Slot, next_serial
from gradgrad._record.rerooting import NewLeaves
from gradgrad._trace.refusal import Untraceable


class Abandoned(BaseException):
    """The function cannot be recorded, so its operator will call it afresh.

    This ends the first call at once, so that the rest of its effects happen only in the second. It
    is no `Exception`, since the function must not catch it.
    """

    def __init__(self, reason: Untraceable) -> None:
        self.reason = reason


@dataclass(eq=False)
class Nesting:
    """The one call of a function that was given to an operator such as `vmap`.

    With `exact`, its arguments hold the very values that the operator would pass. `caller` is the
    code that calls the function.
    """

    exact: bool
    arguments: Sequence[Slot]
    caller: CodeType
    start: int = field(default_factory=next_serial)
    thread: int = field(default_factory=threading.get_ident)
    broken: Untraceable | None = None
    noise: Noise | None = None  # Only if the one call stands for many, as in `scan` and `vmap`.
    writes: bool = False
    asks_history: bool = False  # Whether what it does may depend on what requires grad.
    leaves: NewLeaves = field(default_factory=NewLeaves)

    def holds(self, slot: Slot) -> bool:
        """Whether `slot` stands for a value that the operator's own calls will have instead."""
        return slot.serial > self.start or slot in self.arguments


def abandon(nestings: Sequence[Nesting], reason: Untraceable) -> None:
    for nesting in nestings:
        nesting.broken = nesting.broken or reason
    if nestings and nestings[0].thread == threading.get_ident():
        raise Abandoned(reason)
