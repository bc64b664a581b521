"""Where PyTorch keeps hooks, and what a hook can learn of the backward pass that calls it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

# Each node, built in or not, adds a hook by calling this static method of `autograd.Function`.
ADD_NODE_HOOK = "_register_hook"
# This method puts the node that a module's backward hooks hang on around some arguments.
ModuleHooks, MODULE_HOOK_SETUP = BackwardHook, "_apply_on_tensors"

_ROOTS = "gradgrad_roots"


class _Plain(threading.local):
    def __init__(self) -> None:
        self.held: dict[str, Any] = {}


_plain = _Plain()
# Unlike Python's thread-local state, PyTorch's follows a pass to the threads of its devices.
_NAMES = "_is_key_in_tls", "_get_obj_in_tls", "_stash_obj_in_tls", "_remove_obj_from_tls"
_accessors: list[Any] = (
    [getattr(torch._C, name) for name in _NAMES]
    if all(hasattr(torch._C, name) for name in _NAMES)
    else [
        lambda key: key in _plain.held,
        lambda key: _plain.held[key],
        lambda key, value: _plain.held.update({key: value}),
        lambda key: _plain.held.pop(key),
    ]
)
_holds, _get, _put, _remove = _accessors


def roots_of_running_pass() -> Any:
    return _get(_ROOTS) if _holds(_ROOTS) else ()


@contextmanager
def running_pass(roots: Any) -> Iterator[None]:
    outer = roots_of_running_pass()
    _put(_ROOTS, roots)
    try:
        yield
    finally:
        if outer:
            _put(_ROOTS, outer)
        elif _holds(_ROOTS):
            _remove(_ROOTS)
