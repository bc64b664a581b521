"""Where PyTorch keeps hooks, and what a hook can learn of the backward pass that calls it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import BackwardHook

# Each node, built in or not, adds a hook by calling this static method of `autograd.Function`.
ADD_NODE_HOOK = "_register_hook"
# This method puts the node that a module's backward hooks hang on around some arguments.
ModuleHooks, MODULE_HOOK_SETUP = BackwardHook, "_apply_on_tensors"

_ROOTS = "gradgrad_roots"


class _Isolation(threading.local):
    is_isolated = False

    def __init__(self) -> None:
        self.held: dict[str, Any] = {}


_thread = _Isolation()
# Unlike Python's thread-local state, PyTorch's follows a pass to the threads of its devices.
_NAMES = "_is_key_in_tls", "_get_obj_in_tls", "_stash_obj_in_tls", "_remove_obj_from_tls"
_accessors: list[Any] = (
    [getattr(torch._C, name) for name in _NAMES]
    if all(hasattr(torch._C, name) for name in _NAMES)
    else [
        lambda key: key in _thread.held,
        lambda key: _thread.held[key],
        lambda key, value: _thread.held.update({key: value}),
        lambda key: _thread.held.pop(key),
    ]
)
_holds, _get, _put, _remove = _accessors


def notice_hooks(function: Any) -> None:
    """Have each node of a custom Function add to its list `hooks_noticed` when it gets a hook."""
    kind = function._backward_cls

    def noticing(name: str) -> Callable[..., Any]:
        def register(node: Any, hook: Any) -> Any:
            node.hooks_noticed.append(name)
            return getattr(super(kind, node), name)(hook)

        return register

    # A tensor hands its node the table of its hooks when it gets the first.
    for name in ("register_hook", "register_prehook", "_register_hook_dict"):
        setattr(kind, name, noticing(name))


def prehooks_of(node: Any) -> dict[int, Any]:
    """The table that will hold each prehook that `node` is given."""
    with node.register_prehook(print) as handle:
        return handle.hooks_dict_ref()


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


@contextmanager
def as_bare_leaves(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A backward pass on this thread calls no hook of `tensors`, and sends nothing past them.

    Other threads may be training on the same tensors, and their passes go on as usual.
    """
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "is_isolated", _thread.is_isolated)
        _thread.is_isolated = True
        for tensor in tensors:
            hooks = tensor._backward_hooks or {}
            for key, hook in [*hooks.items()]:
                hooks[key] = muted = partial(_unless_isolated, hook)
                stack.callback(_unmute, hooks, key, muted)
            if tensor.grad_fn is not None:
                stack.enter_context(tensor.grad_fn.register_prehook(_nothing_if_isolated))
                if tensor.retains_grad:
                    stack.callback(setattr, tensor, "grad", tensor.grad)
        yield


def _unless_isolated(hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    return None if _thread.is_isolated else hook(gradient)


def _unmute(hooks: dict[int, Any], key: int, muted: "partial[Any]") -> None:
    # Its owner may have removed it meanwhile.
    if hooks.get(key) is muted:
        hooks[key] = muted.args[0]


def _nothing_if_isolated(gradients: tuple[Any, ...]) -> tuple[None, ...] | None:
    return (None,) * len(gradients) if _thread.is_isolated else None
