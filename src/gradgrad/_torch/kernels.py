"""Operators that have a twin but no public name."""

from typing import Any

import torch
from torch.nn.modules._functions import SyncBatchNorm

sync_batch_norm = SyncBatchNorm
fused_weight_norm = torch._weight_norm
legit_batch_norm = torch._native_batch_norm_legit
batch_norm_with_update = torch.ops.aten._batch_norm_with_update
safe_softmax = torch._safe_softmax
segment_reduce = torch._segment_reduce
# What the Python functions of `torch.nn.functional` and `torch.functional` call in the end.
nn: Any = torch._C._nn
builtins: Any = torch._C._VariableFunctions
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence

# Not an operator: tells a trace what holds of a size that depends on data.
assume = torch._check


def overload_of(custom_op: torch.library.CustomOpDef) -> Any:
    """The member of `torch.ops` behind a function made by `torch.library.custom_op`."""
    return custom_op._opoverload
