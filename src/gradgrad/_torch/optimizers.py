"""The insides of `torch.optim`, and Adam's update as one call of PyTorch's fused kernel.

On the CPU, PyTorch makes ten calls for each parameter unless it is asked for that kernel. The
kernel walks memory and checks nothing, so it is used only where it is known to agree with those
calls up to rounding. All other cases, and so all errors, are left to PyTorch.
"""

import ctypes
from bisect import bisect_left
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.names import private
from gradgrad._torch.tracing import TensorGuards

STEP_LABEL = "Optimizer.step#"
LABELS = (STEP_LABEL, "Optimizer.zero_grad#", "enumerate(DataLoader)#")
# A script may have imported the public functions by name before any block opened.
CLIPPING = [
    *((nn.utils, name) for name in ("clip_grad_norm_", "clip_grad_value_")),
    *((nn.utils.clip_grad, name) for name in ("_get_total_norm", "_clip_grads_with_norm_")),
]
FETCH = private("torch.utils.data._utils.fetch", "_MapDatasetFetcher", object), "fetch"
ADAM = import_module("torch.optim.adam")
is_profiling = private("torch._C._autograd", "_profiler_enabled", lambda: True)

_hooks = import_module("torch.optim.optimizer")
_KERNELS = [private("torch", name, False) for name in ("_fused_adam_", "_fused_adamw_")]
_C_TYPES: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
# Any other option must be off. With `amsgrad`, the kernel's maximum would drop a NaN.
_SERVED = frozenset({*_NUMBERS, "maximize", "decoupled_weight_decay"})
_MOST_GROUPS = 1024


def has_step_hooks(optimizer: Any) -> bool:
    """Whether any hook but gradgrad's own runs around the step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    others = len(_hooks._global_optimizer_pre_hooks) > 1 or _hooks._global_optimizer_post_hooks
    return bool(own or others)


class _CheckedGroup:
    """The layouts and addresses of a parameter group that suits the kernel. It holds no tensor.

    `kept` are the tensors that last from step to step: weights, both moments, and counters.
    """

    def __init__(self, kept: list[Tensor], grads: list[Tensor]) -> None:
        self._guards = TensorGuards(
            *kept, *grads, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self._addresses = [*map(Tensor.data_ptr, kept)]
        self._grad_bytes = [grad.nbytes for grad in grads]
        # A tensor whose memory has been freed is at address 0, and so overlaps the first span.
        spans = sorted([(0, 1), *((x.data_ptr(), x.data_ptr() + x.nbytes) for x in kept)])
        self._starts, self._ends = zip(*spans, strict=True)
        self._are_apart = all(end <= start for (_, end), (start, _) in pairwise(spans))
        # Adding to a counter in place takes a twentieth of the time of a call of PyTorch.
        self.counters = [_C_TYPES[x.dtype].from_address(x.data_ptr()) for x in kept[-len(grads) :]]

    def describes(self, kept: list[Tensor], grads: list[Tensor]) -> bool:
        return (
            len(grads) == len(self.counters)
            and self._guards.check(*kept, *grads)
            and [*map(Tensor.data_ptr, kept)] == self._addresses
        )

    def shares_no_memory(self, grads: list[Tensor]) -> bool:
        """Where tensors overlap, as for a weight listed twice, the order of the work shows."""
        starts, ends = self._starts, self._ends
        for start, size in zip(map(Tensor.data_ptr, grads), self._grad_bytes, strict=True):
            if ends[bisect_left(starts, start + size) - 1] > start:
                return False
        return self._are_apart


_checked: dict[int, _CheckedGroup] = {}  # By the identity of the group's first counter.


def fused_adam(params: list[Tensor], grads: list[Tensor], state: Any, options: Any) -> bool:
    """Update with the kernel, given the arguments of `torch.optim.adam.adam`, or give False."""
    if not (TensorGuards and params and len(state) == 4 and _are_served(options)):
        return False
    means, squares, _, counters = state
    kept, key = [*params, *means, *squares, *counters], id(counters[0])
    if not (kernel := _KERNELS[bool(options.get("decoupled_weight_decay"))]):
        return False
    with without_function_modes():
        if (group := _checked.get(key)) is None or not group.describes(kept, grads):
            if not all(map(_suits_the_kernel, params, grads, means, squares, counters)):
                return False
            if len(_checked) >= _MOST_GROUPS:
                _checked.clear()
            group = _checked[key] = _CheckedGroup(kept, grads)
        if not group.shares_no_memory(grads):
            return False
    for counter in group.counters:
        counter.value += 1
    numbers = {name: options[name] for name in _NUMBERS}
    flags = {"amsgrad": False, "maximize": bool(options["maximize"])}
    kernel(params, grads, means, squares, (), counters, **numbers, **flags)
    torch.autograd.graph.increment_version(kept)
    return True


def _are_served(options: dict[str, Any]) -> bool:
    for name, value in options.items():
        if not (value is None or value is False or name in _SERVED):
            return False
    for name in _NUMBERS:
        if not isinstance(options.get(name), float | int):
            return False
    return bool(0 <= options["beta1"] < 1 and 0 <= options["beta2"] < 1)


def _suits_the_kernel(param: Tensor, *others: Tensor) -> bool:
    """`others` are the weight's gradient, its moments and its counter."""
    *alike, counter = others
    return (
        all(map(_is_a_plain_array, (param, *others)))
        and all(x.shape == param.shape and x.dtype is param.dtype for x in alike)
        and counter.dim() == 0
        and counter.item() >= 0
    )


def _is_a_plain_array(x: Any) -> bool:
    if type(x) not in (Tensor, nn.Parameter) or x.layout is not torch.strided or x.is_nested:
        return False
    is_unusual = x.is_neg() or x.is_inference() or not x.numel()
    return x.is_cpu and x.dtype in _C_TYPES and x.is_contiguous() and not is_unusual
