"""The table from an operator to its twin."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from gradgrad._torch.kernels import overload_of

Twin = TypeVar("Twin", bound=Callable[..., Any])

TWINS: dict[Any, Callable[..., Any]] = {}
"""The twin in force for each operator, built in or registered."""

ALWAYS: set[Any] = set()
"""The operators whose twin runs even where nothing can differentiate the call."""

FORWARD_ONLY: set[Any] = set()
"""The operators that are right in reverse mode, whose twin runs only in forward mode."""

KINKED: set[Any] = set()
"""Those of them that `pushforward` needs too, as their reverse rule hides the kink from it."""

ADAPTED: set[Any] = set()
"""The operators whose derivatives are right, and whose twin only lets them run in more places."""

BY_ATEN_NAME: dict[str, Any] = {}
"""The operators of `TWINS` that `torch.ops.aten` has too. Exported models call them there."""

_version = 0
ON_CHANGE: list[Callable[[], None]] = []
"""What the rooms above this one do when a twin is registered."""


def registry_version() -> int:
    """A number that changes whenever a twin is added or replaced."""
    return _version


def is_mended(op: Any) -> bool:
    """Whether `op` has a twin because some derivative of PyTorch's own is wrong or missing."""
    return op in TWINS and op not in ADAPTED


def twin_of(
    *ops: Any, always: bool = False, forward_only: bool = False, adapts: bool = False
) -> Callable[[Twin], Twin]:
    """Declare a built-in twin. It may return `NotImplemented` to keep PyTorch's kernel."""

    def declare(twin: Twin) -> Twin:
        global _version
        TWINS.update(dict.fromkeys(ops, twin))
        for table, chosen in ((ALWAYS, always), (FORWARD_ONLY, forward_only), (ADAPTED, adapts)):
            (table.update if chosen else table.difference_update)(ops)
        BY_ATEN_NAME.update({op.__name__: op for op in ops if isinstance(op, BuiltinFunctionType)})
        _version += 1
        for forget in ON_CHANGE:
            forget()
        return twin

    return declare


def register(op: Any, replacement: Callable[..., Any]) -> None:
    """Give `op` a twin, written in differentiable operations, for use inside `higher_order()`.

    `op` is a torch function or an `autograd.Function` class. `replacement` takes the arguments of
    `op`, or of the class's `apply`. It may call `op` itself, which there means the original.
    """
    if isinstance(owner := getattr(op, "__self__", None), type) and issubclass(owner, Function):
        op = owner
    if not callable(replacement):
        raise TypeError(f"the replacement must be callable, not {type(replacement).__name__}")
    if not _can_be_intercepted(op):
        raise TypeError(
            f"{op!r} is neither a torch function nor an autograd.Function class, so gradgrad never "
            "sees its calls. Register the torch function or the Function that it calls, or call "
            "the replacement in its place."
        )
    twin_of(*_spellings(op), always=True)(replacement)


def _can_be_intercepted(op: Any) -> bool:
    if isinstance(op, type):
        return issubclass(op, Function)
    if isinstance(op, FunctionType) and "handle_torch_function" in op.__code__.co_names:
        return True
    if isinstance(op, torch.library.CustomOpDef):
        return True
    home = getattr(getattr(op, "__objclass__", op), "__module__", None) or ""
    return callable(op) and hasattr(op, "__name__") and home.partition(".")[0] == "torch"


def _spellings(op: Any) -> list[Any]:
    """`torch.sin` and `x.sin()` are one operator, as are a custom operator and its overloads."""
    if hasattr(op, "overloads"):
        return [op, *(getattr(op, name) for name in op.overloads())]
    if isinstance(op, torch.library.CustomOpDef):
        return _spellings(overload_of(op).overloadpacket)
    name = getattr(op, "__name__", "")
    pair = [getattr(torch, name, None), getattr(Tensor, name, None)]
    # The method takes the arguments of `where` in another order.
    return pair if op in pair and None not in pair and name != "where" else [op]
