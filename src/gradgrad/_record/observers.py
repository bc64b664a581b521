"""Stepping aside for the tools that watch PyTorch work, such as the profiler and Dynamo.

Each of them handles tensors in ways that no mode sees, and expects each operator to run when it is
called. So as one starts, all that waits turns real, and nothing more is noted until it is over.
"""

import sys
import threading
from collections.abc import Sequence
from functools import wraps
from types import FrameType
from typing import Any

from gradgrad._autodiff.mode import TwinMode
from gradgrad._record.mode import RecordingMode
from gradgrad._record.snapshots import may_change
from gradgrad._torch.interception import function_modes, replace_function_mode
from gradgrad._torch.observers import observer


def _hide_recording_modes() -> list[tuple[TwinMode, RecordingMode]]:
    """Put the mode of `higher_order()` in the place of each."""
    pairs = [(TwinMode(), mode) for mode in function_modes() if isinstance(mode, RecordingMode)]
    for twins, mode in pairs:
        mode.recorder.host.step_aside()
        replace_function_mode(mode, twins)
    return pairs


def _show(pairs: Sequence[tuple[TwinMode, RecordingMode]]) -> None:
    for twins, mode in pairs:
        replace_function_mode(twins, mode)
        mode.recorder.let_through()


def wrap_start(original: Any) -> Any:
    """For a function that either runs a tool from start to end, or turns one on."""

    @wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        hidden = _hide_recording_modes()
        try:
            return original(*args, **kwargs)
        finally:
            _show(hidden)

    return start


def wrap_anomaly_switch(original: Any) -> Any:
    """Scripts and trainers often turn anomaly detection off, or set it to what it is."""
    start = wrap_start(original)

    def switch(is_on: bool, *args: Any, **kwargs: Any) -> Any:
        return (start if is_on and not observer() else original)(is_on, *args, **kwargs)

    return switch


class _Hidden(threading.local):
    caller: FrameType | None = None  # The call of a compiled function that is running.
    modes: Sequence[tuple[TwinMode, RecordingMode]] = ()


_hidden = _Hidden()


def wrap_dynamo_switch(original: Any) -> Any:
    """Dynamo traces the modes that are on, and cannot trace the recorder.

    The caller of the switch has turned Dynamo off, and calls it again as it returns.
    """

    def switch(callback: Any) -> Any:
        if _hidden.caller is None:
            if callback is not None and (hidden := _hide_recording_modes()):
                _hidden.caller, _hidden.modes = sys._getframe(1), hidden
        elif _hidden.caller is sys._getframe(1):
            _show(_hidden.modes)
            _hidden.caller, _hidden.modes = None, ()
        return original(callback)

    return switch


def wrap_thread_start(original: Any) -> Any:
    """The mode sees no call of another thread, which may be over before the mode looks."""

    @wraps(original)
    def start(thread: threading.Thread) -> None:
        may_change()
        return original(thread)

    return start
