"""What stands between a call and PyTorch's kernel: modes and dual levels."""

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

function_mode_count = torch._C._len_torch_function_stack
without_function_modes = torch._C.DisableTorchFunction


def function_modes() -> list[TorchFunctionMode]:
    """The function modes that are on, from the last to see a call to the first."""
    return [torch._C._get_function_stack_at(i) for i in range(function_mode_count())]


def in_dispatch_mode() -> bool:
    """Whether a dispatch mode, such as a tracer or fake tensors, is on."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, from `forward_ad` or `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def dispatch_modes() -> list[object]:
    """The dispatch modes that are on, from the last to see an operator to the first."""
    count = torch._C._len_torch_dispatch_stack()
    return [torch._C._get_dispatch_stack_at(i) for i in range(count)]
