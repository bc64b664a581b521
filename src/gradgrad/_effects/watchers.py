"""Hooks around the torch calls, the kernels and the module calls of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from gradgrad._torch.dispatch_modes import PlainDispatchMode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Hooks:
    def __init__(
        self,
        before: Callable[..., Arguments | None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        super().__init__()
        self._before, self._after = before, after


class Watcher(_Hooks, TorchFunctionMode):
    """Calls `before(func, args, kwargs)` and `after(func, args, kwargs, result)` around each call.

    `before` may return the `(args, kwargs)` to make the call with instead.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._before is not None:
            args, kwargs = self._before(func, args, kwargs) or (args, kwargs)
        result = func(*args, **kwargs)
        if self._after is not None:
            self._after(func, args, kwargs, result)
        return result


class DispatchWatcher(_Hooks, PlainDispatchMode):
    """The same hooks below autograd, where each call is that of one ATen operator."""

    __torch_dispatch__ = Watcher.__torch_function__


@contextmanager
def around_module_calls(
    around: Callable[[nn.Module], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Runs each call of a module on this thread inside the context manager `around(module)`."""
    thread = threading.get_ident()
    running: list[tuple[nn.Module, Any]] = []

    def enter(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            context = around(module)
            context.__enter__()
            running.append((module, context))

    def leave(*call: Any) -> None:
        if threading.get_ident() == thread and running and running[-1][0] is call[0]:
            running.pop()[1].__exit__(None, None, None)

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        try:
            yield
        finally:
            while running:
                leave(running[-1][0])
