"""Which of PyTorch's Python code can hold a user's state, and where a module keeps its own."""

import contextlib
from functools import cache
from pathlib import Path

import torch
from torch import nn

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_SHARED_STATE = (
    *(*MODULE_TABLES, "training", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# A module's class may override these.
MODULE_SHARED_METHODS = (
    *("train", "eval", "to", "_apply", "state_dict", "load_state_dict", "_load_from_state_dict"),
)
# Recurrent layers keep lists of their weights under such names, and renew them by themselves.
MODULE_CACHE = "_flat_weight"
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A call of a module reads its hooks and `forward`. The code that does so need not be followed.
MODULE_CALL = nn.Module._call_impl.__code__
MODULE_BIRTHS = (nn.Module.__init__.__code__, nn.Module.__setstate__.__code__)
MODULE_PLUMBING = (
    MODULE_CALL,
    *(code for code in MODULE_CALL.co_consts if isinstance(code, type(MODULE_CALL))),
    nn.Module.__call__.__code__,
    nn.Module.__getattr__.__code__,
)

_TORCH = Path(torch.__file__).parent
_GRADGRAD = Path(__file__).parents[1]
_STATEFUL = ("nn", "distributions", "optim", "ao", "fx/graph_module.py", "utils/data")
_STATELESS = ("nn/functional.py", "nn/attention", "nn/_reduction.py", "nn/parameter.py")


@cache
def is_trusted(file: str) -> bool:
    """Whether code in `file` depends only on its arguments and on modes that are guarded apart."""
    path = Path(file)
    if path.is_relative_to(_TORCH):
        inner = path.relative_to(_TORCH).as_posix()
        return inner.startswith(_STATELESS) or not inner.startswith(_STATEFUL)
    return path.is_relative_to(_GRADGRAD) or file in ("<frozen gradgrad>", contextlib.__file__)


def is_reparametrization(file: str) -> bool:
    """Whether `file` has a hook that computes a module's weight anew before each call."""
    names = ("weight_norm.py", "spectral_norm.py", "prune.py")
    return Path(file) in [_TORCH / "nn" / "utils" / name for name in names]


@cache
def is_torch_file(file: str) -> bool:
    return Path(file).is_relative_to(_TORCH)
