"""What stands between a call and PyTorch's kernel: modes and dual levels."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from gradgrad._torch.names import private

function_mode_count = torch._C._len_torch_function_stack
without_function_modes = torch._C.DisableTorchFunction
_modes_are_on = private("torch._C", "_is_torch_function_mode_enabled", lambda: False)
without_innermost_mode = private("torch.overrides", "_pop_mode_temporarily", nullcontext)


def function_modes() -> list[TorchFunctionMode]:
    """The function modes that are on, from the last to see a call to the first."""
    return [torch._C._get_function_stack_at(i) for i in range(function_mode_count())]


def innermost_function_mode() -> TorchFunctionMode | None:
    """The mode that is the first to see a call."""
    if not (function_mode_count() and _modes_are_on()):
        return None
    return torch._C._get_function_stack_at(function_mode_count() - 1)


def replace_function_mode(old: TorchFunctionMode, new: TorchFunctionMode) -> None:
    modes = function_modes()
    for _ in modes:
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(new if mode is old else mode)


def in_dispatch_mode() -> bool:
    """Whether a dispatch mode, such as a tracer or fake tensors, is on."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, from `forward_ad` or `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def carries_tangents() -> bool:
    """Whether an operator called here would compute tangents. A Function's `forward` would not."""
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def dispatch_modes() -> list[object]:
    """The dispatch modes that are on, from the last to see an operator to the first."""
    count = torch._C._len_torch_dispatch_stack()
    return [torch._C._get_dispatch_stack_at(i) for i in range(count)]


def primal(tensor: Tensor) -> Tensor:
    """`tensor` without its tangent at the innermost level. `unpack_dual` fails under `vmap`."""
    if _functorch.is_batchedtensor(tensor):
        axis, level = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
        return _functorch._add_batch_dim(primal(_functorch.get_unwrapped(tensor)), axis, level)
    return forward_ad.unpack_dual(tensor).primal


def aten_name(op: object) -> str | None:
    """`"sin"` for `torch.ops.aten.sin` and its overloads. None for any other kind of callable."""
    if isinstance(op, torch._ops.OpOverload):
        op = op.overloadpacket
    if isinstance(op, torch._ops.OpOverloadPacket) and op._qualified_op_name.startswith("aten::"):
        return op.__name__
    return None


ATEN_TYPES = frozenset({torch._ops.OpOverload, torch._ops.OpOverloadPacket})
