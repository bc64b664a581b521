"""What a real tensor held when a noted call read it, and whether it still does.

A noted call may run after `optimizer.step()`, so it needs the old contents. A version number cannot
tell when to copy them: a write through `.data`, NumPy, DLPack or C++ does not raise it, and one on
another thread is over before anyone here hears of it. So the copy is made at once. On the host it
is a string of bytes, which takes less time to make and to compare than a torch call does.

All of this must run with function modes off.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradgrad._record.layouts import Layout
from gradgrad._torch.memory import RAM, is_at, is_lent, other_threads
from gradgrad._torch.placeholders import PLAIN, plain
from gradgrad._torch.tracing import storage_id, version

SMALL_BYTES = 64 << 10


class _WriteLog:
    """When memory may last have been written. A large tensor is compared only if it may have."""

    def __init__(self) -> None:
        self.clock = self.everything = 0
        self.memories: dict[int, int] = {}


_log = _WriteLog()
_KEPT_MEMORIES = 4096


def may_change(tensors: Iterable[Tensor] | None = None) -> None:
    """Something may be about to write to `tensors`, or, by default, to anything."""
    _log.clock += 1
    if tensors is not None and len(_log.memories) <= _KEPT_MEMORIES:
        try:
            for tensor in tensors:
                _log.memories[storage_id(tensor)] = _log.clock
            return
        except RuntimeError:  # It has no memory of its own, as a sparse tensor has none.
            pass
    _log.everything, _log.memories = _log.clock, {}


class Snapshot:
    """With `borrows`, a tensor on a device is not copied, and a write loses its contents."""

    __slots__ = (
        *("_address", "_bytes", "_checked", "_copy", "_linked", "_storage"),
        *("compared", "layout", "node", "tensor", "version"),
    )

    def __init__(self, tensor: Tensor, layout: Layout, borrows: bool = False) -> None:
        self.tensor, self.layout, self.version = tensor, layout, version(tensor)
        # While the storage lives, no other tensor can be given its address.
        self._storage = tensor.untyped_storage()
        start = self._address = tensor.data_ptr()
        self.node = tensor.grad_fn
        self._bytes: Any = None
        self._copy: Any = None
        self._checked, self.compared = _log.clock, 0
        if layout.is_flat and start and not tensor.is_neg():
            self._bytes = RAM[start : start + layout.bytes]
        if self.node is not None:
            # A write, or `detach_`, would give the tensor itself another history.
            with torch.enable_grad():
                self._linked = plain(tensor).clone()
            self._copy = self._linked.detach()
        elif self._bytes is None:
            self._copy = tensor if borrows and not tensor.is_cpu else plain(tensor).detach().clone()

    def holds(self, thoroughly: bool = False) -> bool:
        """Whether the tensor is as it was. With `thoroughly`, memory on the host is always read."""
        tensor, start = self.tensor, self._address
        if version(tensor) != self.version or tensor.data_ptr() != start:
            return False
        if self.node is not None and tensor.grad_fn is not self.node:
            return False
        then, size = self._bytes, self.layout.bytes
        if then is not None and size <= SMALL_BYTES:
            return RAM[start : start + size] == then
        if self._copy is tensor or not self._is_suspect(thoroughly):
            return True
        self.compared += size
        is_same = self._equals_the_copy() if then is None else is_at(start, then)
        self._checked = _log.clock if is_same else self._checked
        return is_same

    def _equals_the_copy(self) -> bool:
        now, then = plain(self.tensor), self._copy
        if now.shape != then.shape or now.dtype is not then.dtype:
            return False
        return torch.equal(now, then) or torch.allclose(now, then, 0, 0, equal_nan=True)

    def _is_suspect(self, thoroughly: bool) -> bool:
        tensor = self.tensor
        if max(_log.everything, _log.memories.get(storage_id(tensor), 0)) > self._checked:
            return True
        # To compare on a GPU is to wait for it.
        return tensor.is_cpu and bool(thoroughly or other_threads() or is_lent(tensor))

    def is_overwritten(self) -> bool:
        """Whether the tensor has other contents now, of which autograd knows nothing."""
        if self.holds(True):
            return False
        # A tensor with no memory is one that a waiting call has written to.
        tensor = self.tensor
        return not self.is_stale() and self.source() is tensor and bool(tensor.data_ptr())

    def is_stale(self) -> bool:
        """Whether the tensor has been written in a way that autograd sees."""
        return version(self.tensor) != self.version

    def is_lost(self) -> bool:
        return self._copy is self.tensor and self.is_stale()

    def release(self) -> None:
        """The tensor is about to take contents that the recording has computed for it."""
        self.version = -1

    def rewind(self, contents: Tensor) -> None:
        """The calls that read the tensor did so earlier, when it had these `contents`."""
        self.version, self._copy = -1, contents

    def source(self) -> Tensor:
        """The tensor that takes the gradient."""
        if self.node is not None and self.tensor.grad_fn is not self.node:
            return self._linked
        return self.tensor

    def contents(self) -> Tensor:
        """The contents as they were, which the caller must not write to."""
        if self._copy is None:
            with torch.inference_mode(False):
                self._copy = self.layout.blank()
            ctypes.memmove(self._copy.data_ptr(), self._bytes, len(self._bytes))
        return self._copy.detach() if self._copy is self.tensor else self._copy

    def current(self) -> Tensor | None:
        """The contents as they were, to be read at once. `None` if the tensor is overwritten."""
        if not self.holds(True):
            return None if self.is_overwritten() else self.contents()
        # Another thread may refill a batch while a long program reads it.
        is_safe = self._copy is None and (self.layout.bytes <= SMALL_BYTES or not other_threads())
        return self.tensor if is_safe and type(self.tensor) in PLAIN else self.contents()

    def overwrite(self, stand_in: Tensor) -> None:
        """Do to `stand_in`, which has the old contents, what has been done to the tensor since."""
        now = plain(self.tensor).detach()
        if now.data_ptr() == self._address and now.shape == stand_in.shape:
            stand_in.data.copy_(now)
        else:
            stand_in.data = now
