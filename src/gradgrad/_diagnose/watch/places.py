"""Where a call is made: on which line, in which module, inside which custom Function."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradgrad._diagnose.watch.record import CodeSite, Stack, UserCall
from gradgrad._effects.watchers import around_module_calls
from gradgrad._ir.location import Location, is_user_file, running_frames
from gradgrad._torch.functorch import inside_custom_function


class Places:
    def __init__(self, start: Location) -> None:
        # Stands for the loss as a whole, and for whatever happened before it.
        self.start = self.last = UserCall("the loss", start)
        self._modules: list[nn.Module] = []
        self._applying: tuple[FrameType, UserCall] | None = None
        self._renamed: dict[tuple[UserCall, type], UserCall] = {}
        self._forwards: dict[CodeType, type] = {}
        self.note_function(torch.autograd.Function)

    def call(self, name: str, func: Any = None) -> UserCall:
        """The call being made now. All the work of a custom Function's forward is one call."""
        if in_custom_forward() and (frame := self._outermost_forward()) is not None:
            if self._applying is None or self._applying[0] is not frame:
                custom = self._forwards[frame.f_code]
                self._applying = frame, self.at(user_stack(frame.f_back), custom.__name__, custom)
            return self._applying[1]
        self.last = self.at(user_stack(), name, func)
        return self.last

    def at(self, stack: Stack, name: str, func: Any = None) -> UserCall:
        location = stack[-1].location if stack else self.start.location
        return UserCall(name, location, tuple(self._modules), func, stack=stack)

    def renamed(self, call: UserCall, custom: type) -> UserCall:
        other = UserCall(custom.__name__, call.location, call.modules, custom, stack=call.stack)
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

    def note_function(self, custom: Any) -> None:
        """Learn the code of a custom Function's `forward`, and of those of its subclasses."""
        code = getattr(inspect.unwrap(custom.forward), "__code__", None)
        if code is not None and is_user_file(code.co_filename):
            self._forwards.setdefault(code, custom)
        for subclass in custom.__subclasses__():
            self.note_function(subclass)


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


def user_stack(frame: FrameType | None = None) -> Stack:
    """The user's frames, from `frame` or else from here outwards."""
    frame, sites = frame or inspect.currentframe(), []
    while frame is not None:
        if _is_user_file(frame.f_code.co_filename):
            sites.append(CodeSite(frame.f_code, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(sites))


def stack_of(error: BaseException) -> Stack:
    """The user's frames as they were when `error` was raised."""
    entry, sites = error.__traceback__, []
    outer = user_stack(entry.tb_frame.f_back) if entry and entry.tb_frame.f_back else ()
    while entry is not None:
        if _is_user_file(entry.tb_frame.f_code.co_filename):
            sites.append(CodeSite(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return (*outer, *sites) if sites else ()


_is_user_file = cache(is_user_file)
