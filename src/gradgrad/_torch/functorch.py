"""What `torch.func`, and the other machinery that wraps tensors, is doing right now."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from gradgrad._torch.interception import dispatch_modes


def transforms_active() -> bool:
    """Whether this code runs inside `torch.vmap` or another `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def differentiating_transform_active() -> bool:
    """Whether this code runs inside a transform other than `vmap`."""
    stack = _functorch.get_interpreter_stack() or ()
    return any(level.key() != _functorch.TransformType.Vmap for level in stack)


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor`, then what each transform's wrapper holds, down to the plain tensor."""
    found = [tensor]
    while _functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(_functorch.get_unwrapped(found[-1]))
    return found


def live_layers(tensor: Tensor) -> list[Tensor]:
    """`layers`, less the wrappers of transforms that have ended, which operators look through."""
    is_dead = getattr(_functorch, "is_dead_tensor_wrapper", lambda x: False)
    return [x for x in layers(tensor) if not is_dead(x)]


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside all wrappers. Under `vmap` it holds the whole batch."""
    return layers(tensor)[-1]


def first_sample(tensor: Tensor) -> Tensor:
    """A plain tensor of the shape that `tensor` seems to have. Under `vmap` it is the first."""
    *wrappers, sample = layers(tensor)
    for wrapper in filter(_functorch.is_batchedtensor, reversed(wrappers)):
        sample = sample.select(_functorch.maybe_get_bdim(wrapper), 0)
    return sample


def outside_transforms() -> Any:
    """A block whose calls no `torch.func` transform sees."""
    return torch._C._DisableFuncTorch()


def tracing() -> bool:
    """Whether operators are being recorded on tensors that hold no data."""
    modes: list[Any] = dispatch_modes()
    return any(getattr(mode, "traces", False) or mode.is_infra_mode() for mode in modes)


def inside_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def followed_by_innermost(tensor: Tensor) -> bool:
    """Whether the innermost transform is a reverse-mode one that differentiates by `tensor`."""
    innermost = _functorch.maybe_current_level()
    return _functorch.maybe_get_level(tensor) == innermost and tensor.requires_grad


def batched_as(model: Tensor, inner: Tensor) -> Tensor | None:
    """`inner`, wrapped as `vmap` has wrapped `model`; `None` if another transform made `model`."""
    if not _functorch.is_batchedtensor(model):
        return None
    axis, level = _functorch.maybe_get_bdim(model), _functorch.maybe_get_level(model)
    return _functorch._add_batch_dim(inner, axis, level)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(unwrapped(a), unwrapped(b))  # type: ignore[attr-defined]


def transform_depth() -> int:
    """How many `torch.func` transforms this code runs inside."""
    return _functorch.maybe_current_level() or 0
