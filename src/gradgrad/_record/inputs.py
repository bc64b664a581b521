"""The real tensors that noted calls read, each copied as it was.

A noted call may run after `optimizer.step()`, or after NumPy has refilled its input.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradgrad._record.layouts import layout_of
from gradgrad._record.recording import Slot, next_serial
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import PLAIN, has_own_dispatch, is_dense, is_lent, plain
from gradgrad._torch.tracing import storage_id, version


class Inputs:
    """One slot for each tensor, for as long as the tensor stays the same."""

    def __init__(self) -> None:
        self.bytes = 0  # Copied since `prune`.
        self._slots: dict[int, weakref.ref[Slot]] = {}
        # A write through `.data` leaves the version as it was, so writes are noted here too.
        self._written: dict[int, int] = {}
        self._all_written = 0

    def slot(self, tensor: Tensor) -> Slot:
        with without_function_modes():
            return self._held(tensor) or self._new(tensor)

    def slot_if_dense(self, tensor: Tensor) -> Slot | None:
        with without_function_modes():
            if (slot := self._held(tensor)) is not None:
                return slot
            own = type(tensor) not in PLAIN and has_own_dispatch(type(tensor))
            return None if own or not is_dense(tensor) else self._new(tensor)

    def _new(self, tensor: Tensor) -> Slot:
        self.bind(slot := Slot(None, (), (), layout_of(tensor)), tensor)
        return slot

    def bind(self, slot: Slot, tensor: Tensor) -> None:
        """From now on `slot` is the real `tensor`."""
        slot.op, slot.args, slot.tensor = None, (), tensor
        if (node := tensor.grad_fn) is None:
            slot.data = plain(tensor).detach().clone()
        else:
            # A write, or `detach_`, would give the tensor itself another history.
            with torch.enable_grad():
                slot.history = node, plain(tensor).clone()
            slot.data = slot.history[1].detach()
        slot.version, slot.checked = version(tensor), slot.serial
        slot.memory, slot.lent = storage_id(tensor), is_lent(tensor)
        self.bytes += slot.layout.bytes
        self._slots[id(tensor)] = weakref.ref(slot)

    def _held(self, tensor: Tensor) -> Slot | None:
        """The slot that `tensor` had, if it still holds the same."""
        reference = self._slots.get(id(tensor))
        if reference is None or (slot := reference()) is None or slot.tensor is not tensor:
            return None
        if version(tensor) != slot.version or tensor.requires_grad != slot.layout.requires_grad:
            return None
        checked = slot.checked
        if checked > self._all_written and checked > self._written.get(slot.memory, 0):
            return slot if not slot.lent or is_unchanged(slot) else None
        slot.checked, slot.memory, slot.lent = next_serial(), storage_id(tensor), is_lent(tensor)
        return slot if is_unchanged(slot) else None

    def may_change(self, tensors: Iterable[Tensor] | None = None) -> None:
        """A call may be about to write to `tensors`, or, by default, to anything."""
        if tensors is None:
            self._all_written = next_serial()
        else:
            self._written.update(dict.fromkeys(map(storage_id, tensors), next_serial()))

    def prune(self) -> None:
        self.may_change()
        self._slots = {key: slot for key, slot in self._slots.items() if slot() is not None}
        self._written, self.bytes = {}, 0


def is_unchanged(slot: Slot) -> bool:
    tensor, data = slot.tensor, slot.data
    if data is None or version(tensor) != slot.version or source_of(slot) is not tensor:
        return False
    with without_function_modes():
        return _same(plain(tensor), slot, data)


def _same(tensor: Tensor, slot: Slot, data: Tensor) -> bool:
    if layout_of(tensor).form is not slot.layout.form or tensor.shape != data.shape:
        return False
    return torch.equal(tensor, data) or torch.allclose(tensor, data, 0, 0, equal_nan=True)


def source_of(slot: Slot) -> Tensor:
    """The tensor that takes the gradient of the real `slot`."""
    if slot.history is not None and slot.tensor.grad_fn is not slot.history[0]:
        return slot.history[1]
    return slot.tensor


class _Rewound(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, data: Tensor) -> Tensor:
        return data.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def rewound(source: Tensor, data: Tensor) -> Tensor:
    """The contents `data`, with a history that leads to `source`."""
    return _Rewound.apply(plain(source), data)
