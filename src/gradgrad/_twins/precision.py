"""The dtypes that PyTorch's kernels work in, for twins to keep."""

import torch
from torch import Tensor

_NARROW = (torch.float16, torch.bfloat16)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 at least: kernels keep their sums and intermediates in that."""
    return x.float() if x.dtype in _NARROW else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def autocasts(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
