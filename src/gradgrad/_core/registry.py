"""The table from an operator to its twin."""

from collections.abc import Callable
from typing import Any, TypeVar

Twin = TypeVar("Twin", bound=Callable[..., Any])

TWINS: dict[Any, Callable[..., Any]] = {}
"""The twin in force for each operator, built in or registered."""

REGISTERED: set[Any] = set()
"""The operators whose twin came from `register`."""

_version = 0


def registry_version() -> int:
    """A number that changes whenever a twin is added or replaced."""
    return _version


def twin_of(*ops: Any) -> Callable[[Twin], Twin]:
    """Declare a built-in twin. It may return `NotImplemented` to keep PyTorch's kernel."""

    def declare(twin: Twin) -> Twin:
        global _version
        TWINS.update(dict.fromkeys(ops, twin))
        _version += 1
        return twin

    return declare


def register(op: Any, replacement: Callable[..., Any]) -> None:
    """Give `op` a twin, written in differentiable operations, for use in `higher_order()`."""
    REGISTERED.add(op)
    twin_of(op)(replacement)
