"""Running a function as it is, with the meaning that `compile` promises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.scope import one_call
from gradgrad._torch.tracing import is_batched
from gradgrad._trace.structures import replaced


def run_eagerly(
    fn: Callable[..., Any], args: Any, kwargs: Any, *, may_differentiate: bool = True
) -> Any:
    """Under `no_grad`, a function that may differentiate has grad mode on, and is then detached."""
    if torch.is_grad_enabled() or not may_differentiate:
        with one_call(), higher_order():
            return fn(*args, **kwargs)

    def compute() -> Any:
        given = replaced(_ordinary, (args, kwargs), {})
        with torch.enable_grad():
            result = fn(*given[0], **given[1])
        return replaced(_without_history, result, {})

    return run_operator("compile", compute)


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
