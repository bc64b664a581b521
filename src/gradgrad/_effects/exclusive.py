"""One thread at a time traces or builds: neither PyTorch's modes nor sympy's caches are private."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from gradgrad._effects.signals import SIGNALS, deferrable_handlers, replace_handler, signals_held
from gradgrad._torch.collector import without_collection

_lock = threading.RLock()
# Plain Python that holds no state of PyTorch's or LLVM's, and takes most of the time.
_INTERRUPTIBLE = tuple(
    str(Path(__file__).parents[1] / "_backend" / stage) for stage in ("lower", "schedule")
)


def _renew_lock() -> None:
    """A forked child has none of the threads that might have released it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def build_lock() -> AbstractContextManager[Any]:
    """The lock alone, for a build that takes so long that Ctrl-C and the collector must work."""
    return _lock


@contextmanager
def exclusively() -> Iterator[None]:
    with deferrable_handlers(), signals_held(), _lock, _holding_ctrl_c(), without_collection():
        yield


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """An exception in a callback from C++, or in `__del__`, is lost or ends the process."""
    handler = signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or SIGNALS.getsignal(signal.SIGINT) is not handler:
        yield
        return
    held: list[Any] = []

    def hold(number: int, frame: FrameType | None) -> None:
        # A second press means that the user will not wait.
        if held or (frame is not None and frame.f_code.co_filename.startswith(_INTERRUPTIBLE)):
            held.clear()
            handler(number, frame)
        else:
            held.append(number)

    try:
        replace_handler(signal.SIGINT, hold)
        yield
    finally:
        replace_handler(signal.SIGINT, handler)
        if held:
            handler(held[0], None)
