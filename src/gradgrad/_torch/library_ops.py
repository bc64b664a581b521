"""What the members of `torch.ops` say of themselves."""

from functools import lru_cache
from typing import Any

import torch

_BUILT_IN = ("aten::", "prim::", "prims::", "profiler::", "c10d", "_c10d", "fsdp::", "gradgrad::")


@lru_cache(maxsize=4096)
def is_library_op(op: Any) -> bool:
    """Whether an overload, or a packet of them, comes from outside PyTorch and gradgrad."""
    return not _packet(op)._qualified_op_name.startswith(_BUILT_IN)


def writes_an_argument(op: Any) -> bool:
    overloads = [op] if op is not _packet(op) else [getattr(op, name) for name in op.overloads()]
    return any(overload._schema.is_mutable for overload in overloads)


def _packet(op: Any) -> Any:
    return op.overloadpacket if isinstance(op, torch._ops.OpOverload) else op
