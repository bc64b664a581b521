"""Which of PyTorch's Python code keeps no state, and where a module keeps its own."""

from functools import cache
from typing import Any

import torch
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
# What a call of any module may read.
MODULE_STATE = frozenset({"_parameters", "_buffers", "_modules", *_HOOKS})
_BOOKKEEPING = frozenset(vars(nn.Module())) - MODULE_STATE - {"training"}

# All that these do, they do through torch calls, or undo before they return.
_STATELESS = (
    *("gradgrad", "contextlib", "abc", "typing", "torch._tensor", "torch.functional"),
    *("torch.nn.functional", "torch.nn.attention", "torch.nn.parameter", "torch._jit_internal"),
    *("torch.nn.utils.rnn", "torch.nn.utils.stateless", "torch._functorch", "torch.overrides"),
    *("torch.autograd.functional", "torch.autograd.function", "torch.autograd.grad_mode"),
    *("torch.amp.autocast_mode", "torch.utils._contextlib", "torch.utils.checkpoint"),
)
_FUNCTIONS = ("torch", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
_READ_OTHER_MEMORY = ("from_numpy", "from_file", "frombuffer")


@cache
def is_stateless(module: str) -> bool:
    return module == "torch.autograd" or f"{module}.".startswith(tuple(f"{m}." for m in _STATELESS))


def differentiates(module: str) -> bool:
    """Whether a function of this stateless module may take a derivative."""
    takers = ("torch.autograd.functional", "torch._functorch", "gradgrad")
    return module == "torch.autograd" or module.startswith(takers)


def is_layer(module: str) -> bool:
    return module.startswith("torch.nn.modules.")


def is_torch_module(module: str) -> bool:
    return module.partition(".")[0] == "torch"


def is_bookkeeping(name: str) -> bool:
    """Recurrent layers keep lists of their weights under `_flat_weight`, and renew them."""
    return name in _BOOKKEEPING or name.startswith("_flat_weight")


def is_flag(thing: Any) -> bool:
    """Whether `thing` is a member of one of PyTorch's enumerations in C++."""
    return hasattr(type(thing), "__members__") and is_torch_module(type(thing).__module__)


def is_pure_builtin(function: Any) -> bool:
    """Whether a function mode sees each call of `function`, or it gives what a guard checks."""
    if function in (torch.is_grad_enabled, torch.get_default_dtype, torch.Size, torch.device):
        return True
    if function.__module__ not in _FUNCTIONS or function.__name__ in _READ_OTHER_MEMORY:
        return False
    return function.__module__ != "torch" or hasattr(torch._C._VariableFunctions, function.__name__)
