"""PyTorch's optimizers need neither twins nor noting, so their steps run with the mode off."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.optimizers import LABELS, STEP_LABEL, fused_adam, has_step_hooks, is_profiling
from gradgrad._torch.placeholders import pop_function_mode, push_function_mode

_NEED_NO_MODE = ("torch.optim.", "gradgrad._optim.lbfgs", "gradgrad._optim.broyden")


class _Stepping(threading.local):
    mode: RecordingMode | None = None  # The mode that is off until the step ends.


_stepping = _Stepping()


def _leave(mode: RecordingMode) -> None:
    _stepping.mode = mode
    pop_function_mode()
    mode.recorder.let_through()


def _return() -> None:
    if (mode := _stepping.mode) is not None:
        push_function_mode(mode)
        _stepping.mode = None
        mode.recorder.let_through()


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    mode = recording_mode(even_resting=True)
    ours = type(optimizer).__module__.startswith(_NEED_NO_MODE)
    if mode is None or not ours or has_step_hooks(optimizer) or mode.recorder.savers:
        return None
    if optimizer.defaults.get("differentiable"):
        return None

    def recorded(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            _return()
            try:
                return closure()
            finally:
                _leave(mode)

        return run if callable(closure) else closure

    _leave(mode)
    return (args[0], *map(recorded, args[1:])), {k: recorded(v) for k, v in kwargs.items()}


@contextmanager
def steps_unwatched() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_before_step):
        yield


def wrap_label_exit(original: Any) -> Any:
    """Each step runs under a profiler label. Its exit, unlike a hook, follows an error too."""

    def leave(label: Any, *error: Any) -> Any:
        try:
            return None if getattr(label, "is_skipped", False) else original(label, *error)
        finally:
            if label.name.startswith(STEP_LABEL):
                _return()

    return leave


def wrap_label_enter(original: Any) -> Any:
    """Such a label costs as much as a small update, and only a profiler reads it."""

    def enter(label: Any) -> Any:
        label.is_skipped = label.name.startswith(LABELS) and not is_profiling()
        if label.is_skipped:
            return label
        with without_function_modes():
            return original(label)

    return enter


def wrap_adam(original: Any) -> Any:
    """On the CPU, PyTorch makes ten calls for each parameter unless it is asked for one kernel."""

    def adam(params: list[Any], grads: list[Any], *state: Any, **options: Any) -> Any:
        if _stepping.mode is None or not fused_adam(params, grads, state, options):
            return original(params, grads, *state, **options)
        return None

    return adam
