"""The three ways to register a backward hook: on a tensor, on a node and on a module.

Forward mode calls no hook. So each hook that it meets is tried once, and refused if it changes the
gradient. That includes a hook which the code would leave out, since nothing requires grad there.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.hooks import RemovableHandle

from gradgrad._autodiff.hooks import GuardedHook, first_that_changes, needs_a_guard
from gradgrad._autodiff.mode import is_active, without_twins
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.reverse import is_differentiable
from gradgrad._autodiff.scope import scope
from gradgrad._ir.location import is_user_file, running_frames
from gradgrad._torch.functorch import layers, transforms_active
from gradgrad._torch.hooks import ADD_NODE_HOOK, MODULE_HOOK_SETUP, ModuleHooks
from gradgrad._torch.interception import carries_tangents, primal

_REGISTERS = frozenset({"register_hook", "register_prehook"})


class _LastNode(threading.local):
    # A gradient for the tensor whose node was read last, if that tensor has a tangent.
    trial: Tensor | None = None


_thread = _LastNode()


@twin_of(Tensor.register_hook)
def register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    # With this mode on, the method's body would run where the modes beneath could not see the call.
    with without_twins():
        if not tensor.requires_grad and _has_tangent(tensor):
            _try(GuardedHook(hook), _trial(tensor))
            return RemovableHandle(OrderedDict())
        # A hook on a leaf edits a finished gradient, and stands for no part of the function.
        if tensor.grad_fn is None or not needs_a_guard(hook):
            return tensor.register_hook(hook)
        handle = tensor.register_hook(guard := GuardedHook(hook))
    if scope.call is not None:
        # An operator makes several backward passes, and a hook may remove itself in the first.
        guard.afterwards = partial(_put_back, handle.hooks_dict_ref, handle.id, guard)
    if _has_tangent(tensor):
        _try(guard, _trial(tensor))
    return handle


def _trial(tensor: Tensor) -> Tensor:
    return torch.ones_like(primal(tensor))


def _try(guard: GuardedHook, *gradients: Any) -> None:
    try:
        changes = first_that_changes([guard], lambda: guard(*gradients)) is not None
    except Exception as error:  # A hook that only watches has no reason to fail.
        raise guard.refusal("forward mode") from error
    if changes:
        raise guard.refusal("forward mode")


def _try_node_hook(hook: Callable[..., Any], trial: Tensor) -> None:
    """A hook that runs before its node takes one tuple of gradients. Any other takes two."""
    try:
        count = len(inspect.signature(hook, follow_wrapped=False).bind((), ()).args)
    except (TypeError, ValueError):
        count = 1
    _try(GuardedHook(hook), *[(trial,)] * count)


def _names_in_caller() -> tuple[str, ...]:
    """What the code that reads a tensor's attribute spells. Nothing, if that is not the user's."""
    frames = dropwhile(lambda f: f.f_code.co_name != "__torch_function__", running_frames())
    caller = next(f for f in frames if f.f_code.co_name != "__torch_function__")
    names = caller.f_code.co_names
    # A module's call is where PyTorch registers the hooks of `register_backward_hook`.
    is_modules = (
        caller.f_globals.get("__name__") == nn.Module.__module__ and "register_hook" in names
    )
    return names if is_modules or is_user_file(caller.f_code.co_filename) else ()


@twin_of(Tensor.requires_grad.__get__, forward_only=True)  # type: ignore[attr-defined]
def requires_grad(tensor: Tensor) -> Any:
    """As in `if z.requires_grad: z.register_hook(hook)`."""
    is_for_a_hook = not _REGISTERS.isdisjoint(_names_in_caller())
    return True if is_for_a_hook and _has_tangent(tensor) else NotImplemented


class _AbsentNode:
    """The node of a tensor that has a tangent and no graph, for code that is about to hook it."""

    def __init__(self, trial: Tensor) -> None:
        self._trial = trial

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        _try_node_hook(hook, self._trial)
        return RemovableHandle(OrderedDict())

    register_prehook = register_hook


@twin_of(Tensor.grad_fn.__get__, forward_only=True)  # type: ignore[union-attr]
def grad_fn(tensor: Tensor) -> Any:
    if not (names := _names_in_caller()):
        return NotImplemented
    node, _thread.trial = tensor.grad_fn, _trial(tensor) if _has_tangent(tensor) else None
    is_absent = node is None and _thread.trial is not None and not _REGISTERS.isdisjoint(names)
    return _AbsentNode(_trial(tensor)) if is_absent else node


def _put_back(table: Callable[[], Any], key: int, guard: GuardedHook) -> None:
    if (hooks := table()) is not None:
        hooks.setdefault(key, guard)


def _has_tangent(tensor: Tensor) -> bool:
    if not (carries_tangents() and is_differentiable(tensor)):
        return False
    if transforms_active():
        return len(layers(tensor)) > 1
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _wrap_node_hook(original: Any) -> Any:
    def add(hooks: Any, hook: Any) -> Any:
        guards = is_active() and needs_a_guard(hook)
        if guards and carries_tangents() and (trial := _thread.trial) is not None:
            _try_node_hook(hook, trial)
        return original.__func__(hooks, GuardedHook(hook) if guards else hook)

    return staticmethod(add)


def _try_module_hooks(hooks: Any, args: tuple[Any, ...]) -> None:
    """PyTorch sets a module's hooks up twice: on its arguments, and then on its results."""
    moves = [isinstance(x, Tensor) and _has_tangent(x) for x in args]
    trials = tuple(_trial(x) if isinstance(x, Tensor) else None for x in args)
    if (by_inputs := vars(hooks).pop("trials", None)) is None:
        hooks.trials = trials
    elif any(moves):
        for hook in filter(needs_a_guard, hooks.user_pre_hooks):
            _try(GuardedHook(partial(hook, hooks.module)), trials)
        for hook in filter(needs_a_guard, hooks.user_hooks):
            _try(GuardedHook(partial(hook, hooks.module)), by_inputs, trials)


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
    """PyTorch finds its own such node by a name, which `torch.func` changes. It has no `jvp`."""

    def set_up(hooks: Any, attach: Callable[[Any], None], args: tuple[Any, ...]) -> Any:
        if carries_tangents() and is_active():
            _try_module_hooks(hooks, args)
            _thread.trial = None
        if not ((transforms_active() or carries_tangents()) and is_active()):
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
