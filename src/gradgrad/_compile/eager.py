"""Running a function as it is, with the meaning that `compile` promises."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.examined import is_examined
from gradgrad._autodiff.mode import higher_order, is_twin_mode
from gradgrad._autodiff.scope import eagerly, one_call, scope
from gradgrad._compile.structures import replaced
from gradgrad._record.mode import recording_mode
from gradgrad._torch.interception import function_modes
from gradgrad._torch.placeholders import watcher
from gradgrad._torch.tracing import default_device, is_batched
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.support import unsupported

_is_watched = watcher()


def obstacle_to_recording(*, in_inference: bool = False) -> Untraceable | None:
    """Why nothing can be recorded here, if so. One with no cure is part of what the caller asks."""
    # Another mode has to see each operator. These two only decide which operators run.
    others = (m for m in function_modes() if not is_twin_mode(m) and default_device(m) is None)
    with torch.inference_mode(False) if in_inference else nullcontext():
        watched = _is_watched() or torch.compiler.is_compiling()
    if watched or scope.eager or is_examined() or any(others) or recording_mode(even_resting=True):
        return Untraceable("is inside a mode, transform or operator that has to see each call")
    return unsupported()


def run_eagerly(fn: Callable[..., Any], args: Any, kwargs: Any, needs_grad: bool) -> Any:
    """With `needs_grad`, the function has gradients on, and its results are then detached."""
    if not needs_grad:
        with one_call(), eagerly(), higher_order():
            return fn(*args, **kwargs)

    def compute() -> Any:
        given = ordinary((args, kwargs))
        with torch.enable_grad():
            result = fn(*given[0], **given[1])
        return detached(result)

    return run_operator("compile", compute)


def ordinary(arguments: Any) -> Any:
    return replaced(_ordinary, arguments, {})


def detached(result: Any) -> Any:
    """Call it with gradients off."""
    return replaced(_without_history, result, {})


def _ordinary(tensor: Tensor) -> Tensor:
    """Autograd takes no tensor from inference mode, but it takes another on the same memory."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not is_batched(tensor)
    if not (plain and tensor.is_inference()):
        return tensor
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), *geometry)


def _without_history(tensor: Tensor) -> Tensor:
    # Unlike `detach`, a copy under `no_grad` keeps forward-mode tangents.
    return tensor.clone() if tensor.requires_grad else tensor
