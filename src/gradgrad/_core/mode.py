"""`higher_order()`: the mode that swaps operators for their twins."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from gradgrad._core.registry import TWINS

_thread = threading.local()


class _TwinMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        twin = TWINS.get(func)
        if twin is not None and (result := twin(*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)


@contextmanager
def higher_order() -> Iterator[None]:
    """Inside this block or decorated function, derivatives of every order are right."""
    if getattr(_thread, "active", False):
        yield
        return
    _thread.active = True
    try:
        with _TwinMode():
            yield
    finally:
        _thread.active = False
