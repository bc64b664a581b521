"""`torch.utils.checkpoint` as a plain call, where nothing can tell that from the real thing.

A noted call saves nothing, so a checkpoint has nothing to drop. But a real checkpoint runs its
function a second time in the backward pass, and so updates running statistics and counters twice.
A function that may have such effects gets the real checkpoint, inside which nothing is noted.
"""

import sys
from typing import Any

from torch import nn

from gradgrad._effects.state import Reach
from gradgrad._record.mode import recording_mode
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.observers import checkpointed
from gradgrad._trace.refusal import Untraceable


def _has_no_effects(function: Any, args: Any, kwargs: Any) -> bool:
    objects = [token.value for token in Parts((args, kwargs)).template if type(token) is Constant]
    with without_function_modes():
        state = Reach([function, *objects])
        has_buffers = not all(isinstance(x, nn.Parameter) or x.requires_grad for x in state.tensors)
    return state.unknown is None and not (state.may_mutate or has_buffers)


def wrap_enter(original: Any) -> Any:
    def enter(hooks: Any) -> Any:
        mode, hooks.is_plain = recording_mode(), False
        if mode is not None and mode.recorder.may_note():
            call = checkpointed(sys._getframe(1))
            hooks.is_plain = call is not None and _has_no_effects(*call)
            if not hooks.is_plain:
                what = "checkpoints a function that may change a buffer or a variable"
                mode.recorder.obstruct(Untraceable(what, "Call it directly."))
        return None if hooks.is_plain else original(hooks)

    return enter


def wrap_exit(original: Any) -> Any:
    return lambda hooks, *error: None if vars(hooks).get("is_plain") else original(hooks, *error)
