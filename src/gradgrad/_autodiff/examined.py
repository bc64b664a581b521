"""Whether `gg.check` is examining the code that runs now."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# `check` sets this to a function that it wants called with each operator's name and result.
examiner: ContextVar[Callable[[str, Any], None] | None] = ContextVar("examiner", default=None)


def is_examined() -> bool:
    """If so, run eagerly: `check` has to see every operator, on tensors that hold data."""
    return examiner.get() is not None


# Under this name the examiner gets `(inputs, output)` of a function that an operator has evaluated.
EVALUATED = "evaluated"
# Under this name it gets the order up to which an operator expands that function in Taylor mode.
EXPANDED = "expanded"


def evaluated(inputs: Any, output: Any) -> None:
    if (examine := examiner.get()) is not None:
        examine(EVALUATED, (inputs, output))


def expanded(order: int) -> None:
    if (examine := examiner.get()) is not None:
        examine(EXPANDED, order)
