"""Python numbers that PyTorch has wrapped as tensors, as a dispatch mode meets them."""

from typing import Any

import torch

_EXACT = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def as_tensor(result: Any) -> Any:
    """A view of a wrapped number comes back from its kernel as a number, but must be a tensor."""
    dtype = _EXACT.get(type(result))
    return result if dtype is None else torch.tensor(result, dtype=dtype, device="cpu")
