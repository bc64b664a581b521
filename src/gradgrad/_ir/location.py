"""Where in the user's code something happened."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_LIBRARIES = tuple(
    str(Path(folder) / "_")[:-1]
    for folder in (Path(__file__).parents[1], Path(torch.__file__).parent)
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@cache
def is_user_file(file: str) -> bool:
    """Whether `file` lies outside gradgrad, PyTorch and the standard library."""
    if file.startswith(_LIBRARIES) or file.startswith("<frozen"):
        return False
    return not file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def is_own_file(file: str) -> bool:
    """Whether `file` is the user's, and no part of an installed package either."""
    return is_user_file(file) and "-packages" not in file


def running_frames() -> Iterator[FrameType]:
    """The stack, from the frame that iterates over it outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_location() -> Location:
    """The innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename):
            return Location(file, frame.f_lineno)
        frame = frame.f_back
    return Location("<unknown>", 0)


# The line whose work is being replayed or lowered. The stack no longer shows it.
current_line: ContextVar[Location | None] = ContextVar("current_line", default=None)


@contextmanager
def at_line(where: Location | None) -> Iterator[None]:
    """The nodes and primitives that are made in this block come from `where`."""
    token = current_line.set(where)
    try:
        yield
    finally:
        current_line.reset(token)
