"""The three ways to register a backward hook: on a tensor, on a node and on a module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradgrad._autodiff.hooks import GuardedHook, first_that_changes, needs_a_guard
from gradgrad._autodiff.mode import is_active, without_twins
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.scope import scope
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.hooks import ADD_NODE_HOOK, MODULE_HOOK_SETUP, ModuleHooks
from gradgrad._torch.interception import carries_tangents, primal


@twin_of(Tensor.register_hook)
def register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    # With this mode on, the method's body would run where the modes beneath could not see the call.
    with without_twins():
        # A hook on a leaf edits a finished gradient, and stands for no part of the function.
        if tensor.grad_fn is None or not needs_a_guard(hook):
            return tensor.register_hook(hook)
        handle = tensor.register_hook(guard := GuardedHook(hook))
    if scope.call is not None:
        # An operator makes several backward passes, and a hook may remove itself in the first.
        guard.afterwards = partial(_put_back, handle.hooks_dict_ref, handle.id, guard)
    if carries_tangents() and _has_tangent(tensor):
        seed = torch.ones_like(primal(tensor))
        if first_that_changes([guard], lambda: guard(seed)):
            raise guard.refusal("forward mode")
    return handle


def _put_back(table: Callable[[], Any], key: int, guard: GuardedHook) -> None:
    if (hooks := table()) is not None:
        hooks.setdefault(key, guard)


def _has_tangent(tensor: Tensor) -> bool:
    return transforms_active() or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _wrap_node_hook(original: Any) -> Any:
    def add(hooks: Any, hook: Any) -> Any:
        guards = is_active() and needs_a_guard(hook)
        return original.__func__(hooks, GuardedHook(hook) if guards else hook)

    return staticmethod(add)


class _Together(Function):
    """The identity, as one node that sees the gradients of all its arguments."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
        return cotangents

    jvp = backward


def _wrap_module_hook_setup(original: Any) -> Any:
    """PyTorch finds its own such node by a name, which `torch.func` changes."""

    def set_up(hooks: Any, attach: Callable[[Any], None], args: tuple[Any, ...]) -> Any:
        if not (transforms_active() and is_active()):
            return original(hooks, attach, args)
        places = [i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
        if not places or not torch.is_grad_enabled():
            return args, None
        tied = dict(zip(places, _Together.apply(*(args[i] for i in places)), strict=True))
        # Where the innermost transform is `vmap` or `jvp`, no backward pass will call the hook.
        if (node := tied[places[0]].grad_fn) is None:
            return args, None
        attach(node)
        items = [tied.get(i, x) for i, x in enumerate(args)]
        return tuple(items) if type(args) is tuple else type(args)(*items), places

    return set_up


patch(Function, ADD_NODE_HOOK, _wrap_node_hook)
patch(ModuleHooks, MODULE_HOOK_SETUP, _wrap_module_hook_setup)
