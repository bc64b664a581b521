"""Operators that have a twin but no public name."""

from typing import Any

import torch

fused_weight_norm = torch._weight_norm
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence

# Not an operator: tells a trace what holds of a size that depends on data.
assume = torch._check


def overload_of(custom_op: torch.library.CustomOpDef) -> Any:
    """The member of `torch.ops` behind a function made by `torch.library.custom_op`."""
    return custom_op._opoverload
