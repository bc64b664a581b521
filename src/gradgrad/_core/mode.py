"""`higher_order()`: the mode that swaps operators for their twins.

The function mode entered last sees a call first. So `with other_mode, higher_order():` shows
`other_mode` what the twins are made of, and never the operators that they replace.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradgrad._core.composites import hides_twins, opened
from gradgrad._core.registry import REGISTERED, TWINS
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import (
    function_mode_count,
    function_modes,
    in_dispatch_mode,
    in_forward_mode,
)


class _Expanding(threading.local):
    """The operators whose twin is running. There, their name means PyTorch's own operator."""

    def __init__(self) -> None:
        self.ops: set[Any] = set()


_expanding = _Expanding()


class _TwinMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in TWINS and (func in REGISTERED or _may_be_differentiated(args, kwargs)):
            result = self._expand(func, TWINS[func], args, kwargs)
            if result is not NotImplemented:
                return result
        if type(func) is FunctionType and hides_twins(func):
            result = self._expand(func, opened(func), args, kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _expand(
        self, op: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        ops = _expanding.ops
        if op in ops:
            return NotImplemented
        try:
            ops.add(op)
            with self:
                return body(*args, **kwargs)
        finally:
            ops.discard(op)


def _may_be_differentiated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.is_grad_enabled() and (
        _any_requires_grad(args) or _any_requires_grad(kwargs.values())
    ):
        return True
    # Taylor mode and the tracer follow tensors that need not require grad.
    return (
        in_forward_mode() or transforms_active() or function_mode_count() > 0 or in_dispatch_mode()
    )


def _any_requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                return True
        elif isinstance(value, list | tuple) and _any_requires_grad(value):
            return True
    return False


def is_active() -> bool:
    """Whether a call made here would meet the twins."""
    return any(isinstance(mode, _TwinMode) for mode in function_modes())


@contextmanager
def higher_order() -> Iterator[None]:
    """Inside this block or decorated function, derivatives of every order are right.

    Blocks nest, and `backward()` may be called after the block has ended.
    """
    modes = function_modes()
    if modes and isinstance(modes[-1], _TwinMode):
        yield
        return
    with _TwinMode():
        yield
