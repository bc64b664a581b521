"""A tensor's memory as bytes, and who else can reach it."""

import ctypes
import sys
from importlib import import_module

from torch import Tensor

from gradgrad._torch.names import Private

_C = Private("torch._C")

# `RAM[a:b]` copies the bytes at those addresses, in a fiftieth of the time that `clone` takes.
RAM = (ctypes.c_char * sys.maxsize).from_address(0)
other_threads = import_module("_thread")._count


def is_at(address: int, contents: bytes) -> bool:
    """Whether the memory at `address` has these `contents`. It copies nothing."""
    return contents.startswith((ctypes.c_char * len(contents)).from_address(address))


def _other_users(tensor: Tensor) -> int:
    """How many other tensors are on the same memory."""
    storage = tensor.untyped_storage()
    # One user is the tensor itself, and one is `storage`.
    return _C._storage_Use_Count(storage._cdata) - 2


def is_held_in_cpp(tensor: Tensor) -> bool:
    """Whether more than its Python object holds `tensor`: a view, an autograd node or DLPack."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_exclusive(tensor: Tensor) -> bool:
    """Whether this Python object is the only way to the tensor's memory."""
    return not (tensor._is_view() or tensor.is_inference() or is_lent(tensor))


def is_lent(tensor: Tensor) -> bool:
    """Whether NumPy, DLPack or another process may write to `tensor` without a torch call."""
    # NumPy and shared memory pin the size of the storage. DLPack only holds on to a tensor.
    if not tensor.untyped_storage().resizable() or is_held_in_cpp(tensor):
        return True
    return not tensor._is_view() and _other_users(tensor) > 0
