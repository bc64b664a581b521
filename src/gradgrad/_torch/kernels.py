"""Operators that have a twin but no public name, and what they do in private."""

from functools import cache
from typing import Any

import torch

from gradgrad._torch.isolation import unobserved
from gradgrad._torch.names import Private, private

sync_batch_norm = private("torch.nn.modules._functions", "SyncBatchNorm")
fused_weight_norm = private("torch", "_weight_norm")
legit_batch_norm = private("torch", "_native_batch_norm_legit")
batch_norm_with_update = torch.ops.aten._batch_norm_with_update
safe_softmax = private("torch", "_safe_softmax")
segment_reduce = private("torch", "_segment_reduce")
pack_padded = private("torch", "_pack_padded_sequence")
pad_packed = private("torch", "_pad_packed_sequence")
# What the Python functions of `torch.nn.functional` and `torch.functional` call in the end.
nn: Any = Private("torch._C._nn")
cdist = private("torch._VF", "cdist")
bare_softmax = private("torch", "_softmax", lambda x, dim, half_to_float: x.softmax(dim))

# Not an operator: tells a trace what holds of a size that depends on data.
assume = private("torch", "_check", lambda condition: None)


def overload_of(custom_op: torch.library.CustomOpDef) -> Any:
    """The member of `torch.ops` behind a function made by `torch.library.custom_op`."""
    return custom_op._opoverload


@cache
def factorises_the_transpose() -> bool:
    """Whether `slogdet` saves the factors of a contiguous matrix's transpose, and not its own."""
    with unobserved():
        upper = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float64, device="cpu")
        return bool(torch.ops.aten._linalg_slogdet(upper)[2][1, 0])
