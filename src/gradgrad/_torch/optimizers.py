"""The insides of `torch.optim`."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

STEP_LABEL = "Optimizer.step#"
ADAM = import_module("torch.optim.adam")
_hooks = import_module("torch.optim.optimizer")
_NEEDS_THE_PLAIN_FORM = ("foreach", "fused", "capturable", "differentiable", "has_complex")


def has_step_hooks(optimizer: Any) -> bool:
    """Whether any hook but gradgrad's own runs around the step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    others = len(_hooks._global_optimizer_pre_hooks) > 1 or _hooks._global_optimizer_post_hooks
    return bool(own or others)


def fused_adam(params: list[Tensor], grads: list[Tensor], state: Any, options: Any) -> bool:
    """Take the step in one kernel, if that is known to give the same up to rounding."""
    numbers = {name: options.get(name) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    if len(state) != 4 or not params or not all(type(n) in (int, float) for n in numbers.values()):
        return False
    if any(options.get(name) for name in _NEEDS_THE_PLAIN_FORM):
        return False
    if options.get("grad_scale") is not None or options.get("found_inf") is not None:
        return False
    *moments, steps = state
    dtype = params[0].dtype
    # The kernel walks memory, and so needs one layout throughout.
    for tensors in (params, grads, *moments):
        for x in tensors:
            if not (type(x) in (Tensor, nn.Parameter) and x.dtype is dtype and x.is_cpu):
                return False
            if x.layout is not torch.strided or not x.is_contiguous():
                return False
    if dtype not in (torch.float32, torch.float64):
        return False
    decoupled = options.get("decoupled_weight_decay")
    kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
    flags = {name: options[name] for name in ("amsgrad", "maximize")}
    torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
    kernel(params, grads, *moments, steps, **numbers, **flags)
    return True
