"""The table from an operator to its twin."""

from collections.abc import Callable
from typing import Any, TypeVar

Twin = TypeVar("Twin", bound=Callable[..., Any])

TWINS: dict[Any, Callable[..., Any]] = {}


def twin_of(*ops: Any) -> Callable[[Twin], Twin]:
    """Declare a built-in twin. It may return `NotImplemented` to keep PyTorch's kernel."""

    def declare(twin: Twin) -> Twin:
        TWINS.update(dict.fromkeys(ops, twin))
        return twin

    return declare


def register(op: Any, replacement: Callable[..., Any]) -> None:
    """Give `op` a twin, written in differentiable operations, for use in `higher_order()`."""
    TWINS[op] = replacement
