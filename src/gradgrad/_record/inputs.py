"""The real tensors that noted calls read. Each has one slot for as long as it stays the same."""

import weakref

from torch import Tensor

from gradgrad._record.layouts import Layout, layout_if_dense, layout_of
from gradgrad._record.recording import Slot
from gradgrad._record.snapshots import Snapshot

# A tensor of this size is not copied for the sake of a few of its rows.
TABLE_BYTES = 1 << 20


class Inputs:
    """Call its methods with function modes off."""

    def __init__(self) -> None:
        self.bytes = 0  # Copied or compared since `prune`.
        self._earlier_bytes = 0
        self._slots: dict[int, weakref.ref[Slot]] = {}

    def held(self, tensor: Tensor) -> Slot | None:
        """The slot that `tensor` has, if it still holds the same."""
        reference = self._slots.get(id(tensor))
        if reference is None or (slot := reference()) is None:
            return None
        snapshot = slot.snapshot
        if snapshot.tensor is not tensor or tensor.requires_grad is not slot.layout.requires_grad:
            return None
        is_same = snapshot.holds()
        if snapshot.compared:
            self.bytes, snapshot.compared = self.bytes + snapshot.compared, 0
        return slot if is_same else None

    def slot(self, tensor: Tensor, *, of_a_table: bool = True) -> Slot | None:
        """`None` if `tensor` is not dense, or is a new table and `of_a_table` is false."""
        if (slot := self.held(tensor)) is not None:
            return slot
        layout = layout_if_dense(tensor)
        if layout is None or not (of_a_table or layout.bytes < TABLE_BYTES):
            return None
        return self._bind(Slot(None, (), (), layout), tensor, layout)

    def bind(self, slot: Slot, tensor: Tensor) -> None:
        """From now on `slot` is the real `tensor`."""
        slot.op, slot.args, slot.data, slot.history = None, (), None, None
        self._bind(slot, tensor, layout_of(tensor))

    def _bind(self, slot: Slot, tensor: Tensor, layout: Layout) -> Slot:
        slot.snapshot = Snapshot(tensor, layout)
        self.bytes += layout.bytes
        self._slots[id(tensor)] = weakref.ref(slot)
        return slot

    def is_read(self, tensor: Tensor) -> bool:
        """Whether work that may still be waiting has read `tensor`."""
        reference = self._slots.get(id(tensor))
        slot = None if reference is None else reference()
        return slot is not None and slot.snapshot.tensor is tensor

    def forget(self, tensor: Tensor) -> None:
        """`tensor` is about to get another shape or dtype, perhaps on the same memory."""
        self._slots.pop(id(tensor), None)

    def prune(self) -> None:
        self._slots = {key: slot for key, slot in self._slots.items() if slot() is not None}
        self._earlier_bytes, self.bytes = self.all_bytes(), 0

    def all_bytes(self) -> int:
        return self._earlier_bytes + self.bytes
