"""Calls whose effect or answer a replay could not repeat. They are stopped before they happen."""

import datetime
import io
import logging
import random
from types import FrameType
from typing import Any

from torch import Tensor

from gradgrad._ir.location import is_user_file
from gradgrad._torch.parallel import WRAPPER_FORWARD, is_sharded
from gradgrad._trace.draws import reseeding
from gradgrad._trace.recorder import Recorder
from gradgrad._trace.refusal import Untraceable, reading_data

_LOG_OUTSIDE = "Return the values, and do that outside the function."
_DRAW = "Draw with torch.rand and its kin, or draw outside and pass in a tensor."
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")

_FUNCTIONS = {
    **{f"time.{clock}{unit}": "reads the clock" for clock in _CLOCKS for unit in ("", "_ns")},
    "time.sleep": "sleeps",
    "builtins.print": "prints",
    "builtins.input": "reads input",
    "builtins.breakpoint": "starts the debugger",
    **dict.fromkeys(("io.open", "_io.open"), "opens a file"),
    **dict.fromkeys(
        (f"posix.{name}" for name in ("open", "write", "read", "system", "mkdir", "remove")),
        "uses the file system",
    ),
    "_thread.start_new_thread": "starts a thread",
    "_thread.start_joinable_thread": "starts a thread",
}
_LOGS = logging.Logger.callHandlers.__code__


def python_randomness() -> tuple[str, str]:
    return "draws a random number outside PyTorch", _DRAW


def of_builtin(function: Any) -> Untraceable | None:
    """What is wrong, if anything, with calling `function`, which is written in C."""
    owner, name = getattr(function, "__self__", None), function.__name__
    path = f"{getattr(function, '__module__', None)}.{name}"
    if path in _FUNCTIONS:
        return Untraceable(_FUNCTIONS[path], _LOG_OUTSIDE)
    if isinstance(owner, random.Random) or name == "urandom":
        return Untraceable(*python_randomness())
    if name in ("now", "utcnow", "today") and owner in (datetime.datetime, datetime.date):
        return Untraceable("reads the clock", _LOG_OUTSIDE)
    if isinstance(owner, io.IOBase) and name.startswith(("write", "read")):
        return Untraceable("reads or writes a file", _LOG_OUTSIDE)
    if type(owner).__name__ in ("socket", "SimpleQueue"):
        return Untraceable(f"uses a {type(owner).__name__}", _LOG_OUTSIDE)
    return None


def of_generator(method: Any, recorder: Recorder | None) -> Untraceable | None:
    generator, name = method.__self__, method.__name__
    if name == "get_state" and recorder is not None:
        recorder.rewinds.saving(generator)
    elif name == "set_state":
        return None if recorder is None or recorder.rewinds.is_saved(generator) else reseeding()
    elif name in ("manual_seed", "seed", "set_offset", "graphsafe_set_state"):
        return reseeding()
    return None


def of_data_access(function: Any, recorder: Recorder | None) -> Untraceable | None:
    """No function mode is on during a backward pass, so data access is caught here too."""
    owner = getattr(function, "__self__", None)
    if function.__name__ in ("tolist", "numpy", "data_ptr") and isinstance(owner, Tensor):
        return (
            None
            if recorder is None or recorder.is_constant(owner)
            else reading_data(f".{function.__name__}()")
        )
    return None


def of_module(module: Any) -> Untraceable | None:
    if is_sharded(module):
        return Untraceable(
            "calls a module under fully_shard",
            "Compile a module that gives the loss, and shard only that compiled module.",
        )
    return None


def of_frame(frame: FrameType) -> Untraceable | None:
    if frame.f_code is WRAPPER_FORWARD:
        return Untraceable(
            "calls a DistributedDataParallel module", "Wrap the compiled module in it instead."
        )
    if frame.f_code is _LOGS:
        file = frame.f_locals["record"].pathname
        # A library's notice is as good given once.
        if is_user_file(file) and "-packages" not in file:
            return Untraceable("writes to a log", _LOG_OUTSIDE)
    return None
