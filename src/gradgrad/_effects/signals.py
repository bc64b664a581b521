"""Holding back the user's signal handlers while gradgrad's own state is half changed.

Python may run a handler between any two instructions. One that saves a checkpoint would then read
tensors in the middle of a trace, or of their turning real. So each handler is wrapped, and the
wrapper puts it off until the outermost held section ends.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

from gradgrad._ir.location import running_frames

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The functions of `signal` call these. They are a hundred times as quick, with no enums to make.
SIGNALS: Any = import_module("_signal")
_install, _installed = SIGNALS.signal, SIGNALS.getsignal
_NUMBERS = range(1, signal.NSIG)


class _Holding(threading.local):
    depth = 0


_held = _Holding()
PUT_OFF: dict[int, Callable[..., Any]] = {}
# Functions that are too short to pay for `holding_signals`. Each calls `deliver` as it ends.
BRIEF_SECTIONS: set[CodeType] = set()


class _Deferring:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _held.depth or any(each.f_code in BRIEF_SECTIONS for each in running_frames()):
            PUT_OFF[number] = self.handler
        else:
            self.handler(number, frame)


def _wrapped(handler: Any) -> Any:
    """Ctrl-C has to interrupt anything, so its default handler is left as it is."""
    is_users = callable(handler) and handler is not signal.default_int_handler
    return _Deferring(handler) if is_users and type(handler) is not _Deferring else handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if type(handler) is _Deferring else handler


def wrap_signal(original: Any) -> Any:
    return lambda number, handler: _unwrapped(original(number, _wrapped(handler)))


def wrap_getsignal(original: Any) -> Any:
    return lambda number: _unwrapped(original(number))


def replace_handler(number: int, handler: Any) -> None:
    """Install a handler of gradgrad's own, which is never put off."""
    _install(number, handler)


def _change_handlers(change: Callable[[Any], Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in zip(_NUMBERS, map(_installed, _NUMBERS), strict=True):
            if callable(handler) and (new := change(handler)) is not handler:
                _install(number, new)


class _Wrapping(threading.local):
    is_on = False


_wrapping = _Wrapping()


@contextmanager
def deferrable_handlers() -> Iterator[None]:
    """Wraps the handlers that are installed now, and unwraps all of them at the end."""
    if _wrapping.is_on:
        yield
        return
    try:
        _wrapping.is_on = True
        _change_handlers(_wrapped)
        yield
    finally:
        _wrapping.is_on = False
        _change_handlers(_unwrapped)


def deliver() -> None:
    while PUT_OFF and not _held.depth and threading.current_thread() is threading.main_thread():
        number = next(iter(PUT_OFF))
        PUT_OFF.pop(number)(number, sys._getframe())


@contextmanager
def signals_held() -> Iterator[None]:
    depth = _held.depth
    try:
        _held.depth = depth + 1
        yield
    finally:
        _held.depth = depth
        if not depth:
            deliver()


def holding_signals(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`signals_held` as a decorator, which is several times as quick."""

    @wraps(function)
    def held(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        depth = _held.depth
        try:
            _held.depth = depth + 1
            return function(*args, **kwargs)
        finally:
            _held.depth = depth
            if PUT_OFF and not depth:
                deliver()

    return held
