"""What twins keep of PyTorch's kernels: their dtypes, their values and their errors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.pytree import map_tensors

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


def undifferentiated(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The kernel's own result, as a constant. It checks the arguments and settles the dtype."""
    args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
    return kernel(*args, **kwargs)
