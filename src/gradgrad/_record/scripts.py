"""A TorchScript call is one noted call. It runs as Python, so that its sizes can stay free."""

from functools import lru_cache
from typing import Any

from gradgrad._autodiff.scope import eagerly
from gradgrad._record.mode import interrupted, recording_mode
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch.interception import without_innermost_mode
from gradgrad._torch.script_source import Translation, translated
from gradgrad._torch.scripts import ByGraph, script_name, script_operators
from gradgrad._trace.refusal import Untraceable
from gradgrad._twins.scripts import WRONG_FORWARD


@lru_cache(1024)
def _translation(key: ByGraph) -> Translation | None:
    script = key.take_script()
    # Eager mode refuses the higher derivatives of these, and so must a recording.
    refused = script_operators(script, in_any_mode=True) & WRONG_FORWARD
    return None if refused else translated(script)


def _run(translation: Translation, attributes: list[Any], *args: Any, **kwargs: Any) -> Any:
    return translation.function(attributes, *args, **kwargs)


def wrap_call(original: Any) -> Any:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (mode := recording_mode()) is None:
            return original.__get__(script)(*args, **kwargs)
        reason = Untraceable(f"calls the TorchScript code {script_name(script)} as it is")
        tensors = Parts((args, kwargs)).tensors
        if (translation := _translation(ByGraph(script))) is not None:
            parts = Parts((Constant(translation), translation.attributes(script), *args, kwargs))
            try:
                if not parts.foreign and mode.waits_for(script, parts.tensors):
                    with without_innermost_mode():
                        return mode.note(_run, parts)
            except CannotWait as stop:
                reason = stop.reason
        mode.recorder.let_through()
        with interrupted(mode.recorder, tensors, reason, uncompiled=False) as watch, eagerly():
            return watch(original.__get__(script)(*args, **kwargs))

    return call
