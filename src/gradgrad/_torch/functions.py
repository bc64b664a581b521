"""The machinery behind `autograd.Function` and checkpointing."""

from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.autograd_function import custom_function_call
from torch.autograd import Function, forward_ad

__all__ = ["custom_function_call"]

# Up to PyTorch 2.13 `Function.apply` is Python, and even an alias of it goes on to this base.
# From 2.14 it is C, and an alias calls no Python but the constructor of its context.
APPLY_IS_PYTHON = isinstance(getattr(vars(Function)["apply"], "__func__", None), FunctionType)
FunctionBase = Function.__base__
CheckpointFrame: type | None = getattr(torch.utils.checkpoint, "_CheckpointFrame", None)

forward_mode_enabled = forward_ad._set_fwd_grad_enabled


def is_made_by_a_transform(function: type) -> bool:
    return function.__module__.startswith("torch._functorch") or not issubclass(function, Function)


def function_of(ctx: Any) -> Any:
    return ctx._forward_cls


def set_function_of(ctx: Any, function: type) -> None:
    """Make `ctx` take its `backward` and `jvp` from `function`."""
    ctx._forward_cls = function


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base
