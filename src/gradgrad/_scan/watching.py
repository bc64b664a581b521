"""The tracer's watch on Python state, for a step that is about to run only once."""

from types import FrameType
from typing import Any

from gradgrad._trace.watcher import Watcher


class StepWatcher(Watcher):
    """The watcher of a function around the scan goes on seeing what the step reads."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if isinstance(outer := self._hooks[-1] if self._hooks else None, Watcher):
            outer(frame, event, argument)
        super().__call__(frame, event, argument)
