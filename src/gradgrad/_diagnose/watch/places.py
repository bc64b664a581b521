"""Where a call is made: on which line, in which module, inside which custom Function."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradgrad._diagnose.watch.record import UserCall
from gradgrad._effects.watchers import around_module_calls
from gradgrad._ir.location import Location, is_own_file, is_user_file, running_frames, user_location
from gradgrad._torch.functorch import inside_custom_function


class Places:
    def __init__(self, start: Location) -> None:
        # Stands for the loss as a whole, and for whatever happened before it.
        self.start = self.last = UserCall("the loss", start)
        self._modules: list[nn.Module] = []
        self._applying: tuple[FrameType, UserCall] | None = None
        self._renamed: dict[tuple[UserCall, type], UserCall] = {}

    def call(self, name: str, func: Any = None) -> UserCall:
        """The call being made now. All the work of a custom Function's forward is one call."""
        if in_custom_forward() and (frame := self._outermost_forward()) is not None:
            if self._applying is None or self._applying[0] is not frame:
                custom = self._forwards[frame.f_code]
                call = UserCall(custom.__name__, _caller(frame), tuple(self._modules), custom)
                self._applying = frame, call
            return self._applying[1]
        self.last = UserCall(name, user_location(), tuple(self._modules), func)
        if not is_own_file(self.last.location.file):
            self.last.entry = _own_line()
        return self.last

    def renamed(self, call: UserCall, custom: type) -> UserCall:
        other = UserCall(custom.__name__, call.location, call.modules, custom)
        return self._renamed.setdefault((call, custom), other)

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        try:
            with around_module_calls(self._inside):
                yield
        finally:
            self._applying = None

    @contextmanager
    def _inside(self, module: nn.Module) -> Iterator[None]:
        self._modules.append(module)
        yield
        self._modules.pop()

    def _outermost_forward(self) -> FrameType | None:
        frames = [frame for frame in running_frames() if frame.f_code in self._forwards]
        return frames[-1] if frames else None

    @cached_property
    def _forwards(self) -> dict[CodeType, type]:
        found: dict[CodeType, type] = {}
        classes: list[Any] = torch.autograd.Function.__subclasses__()
        for custom in classes:
            classes += custom.__subclasses__()
            code = getattr(inspect.unwrap(custom.forward), "__code__", None)
            if code is not None and is_user_file(code.co_filename):
                found.setdefault(code, custom)
        return found


def in_custom_forward() -> bool:
    return inside_custom_function() and not torch.is_inference_mode_enabled()


def definition(fn: Any) -> Location | None:
    """Where the user defined a function or a module's `forward`."""
    while isinstance(fn, partial):
        fn = fn.func
    fn = inspect.unwrap(fn.forward if isinstance(fn, nn.Module) else fn)
    code = getattr(fn, "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    return Location(code.co_filename, code.co_firstlineno)


def _own_line() -> Location | None:
    for frame in running_frames():
        if is_own_file(file := frame.f_code.co_filename):
            return Location(file, frame.f_lineno)
    return None


def _caller(frame: FrameType) -> Location:
    outer = dropwhile(lambda f: f is not frame.f_back, running_frames())
    callers = (f for f in outer if is_user_file(f.f_code.co_filename))
    caller = next(callers, frame)
    return Location(caller.f_code.co_filename, caller.f_lineno)
