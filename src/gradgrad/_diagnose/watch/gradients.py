"""What becomes of the gradients that a program's backward passes leave in `.grad`.

A gradient is *applied* when a step uses it, *read* when the program computes anything else from it,
and *dropped* when it is cleared. Clearing has many spellings, so it is told from the values.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.births import Birth
from gradgrad._diagnose.watch.record import UserCall
from gradgrad._torch.dispatch import has_memory


@dataclass(eq=False)
class Stepper:
    """An optimizer, or all those that one line goes on making during training."""

    made: UserCall
    last_step: UserCall | None = None
    steps: int = 0
    # As `steps`, but with each evaluation of a closure counted.
    rounds: int = 0
    # The steps in which none of its weights had a gradient.
    empty_steps: int = 0
    # The latest pass whose gradient for one of its weights was dropped before any step.
    lost: "Deposit | None" = None

    @property
    def is_idle(self) -> bool:
        return 0 < self.steps == self.empty_steps


@dataclass(eq=False)
class Deposit:
    """The gradients that one backward pass has left."""

    call: UserCall
    round: int
    # How many of the weights that optimizers hold still have their part of it.
    waiting: int = 0
    is_read: bool = False
    is_applied: bool = False
    # The optimizer for whose weight it was last dropped, and the call that dropped it.
    dropped_for: Stepper | None = None
    dropped_by: UserCall | None = None
    # Whether a `GradScaler` has looked it over, and whether a step applied a NaN or an infinity.
    is_scaled: bool = False
    has_spoilt_a_step: bool = False

    @property
    def is_wasted(self) -> bool:
        is_dropped = self.dropped_for is not None and not self.waiting
        return is_dropped and not (self.is_read or self.is_applied)


@dataclass(eq=False)
class LeafHistory:
    """What has happened to one leaf of the program's graphs. It outlives the tensor."""

    birth: Birth | None = None
    holders: list[Stepper] = field(default_factory=list)
    # The rounds in which it was given a gradient other than zero, and the latest pass to do so.
    rounds: set[int] = field(default_factory=set)
    last_pass: UserCall | None = None
    # Whether its gradient has ever been read, and whether it has since the latest pass.
    was_read: bool = False
    is_read: bool = False
    has_changed: bool = False
    updates: int = 0
    is_used_since_update: bool = False

    pending: list[Deposit] = field(default_factory=list)
    cleared_by: UserCall | None = None
    # The size of a gradient that a step has applied, and the pass that then added to it.
    spent: float | None = None
    carried_by: UserCall | None = None
    first_size: float | None = None

    @property
    def is_trained(self) -> bool:
        return bool(self.holders or self.has_changed or self.updates)


class GradientFates:
    """Call each method while the watchers are paused."""

    def __init__(self) -> None:
        self.deposits: list[Deposit] = []
        # For each pass that added to a gradient that had been applied: the rounds that applied
        # the sum, and the weights.
        self.carried: dict[UserCall, tuple[int, list[LeafHistory]]] = {}
        self._histories = WeakIdKeyDictionary()
        # Many gradients may be views of one buffer.
        self._by_memory: WeakKeyDictionary[UntypedStorage, set[LeafHistory]] = WeakKeyDictionary()

    def history(self, leaf: Tensor) -> LeafHistory:
        if leaf not in self._histories:
            self._histories[leaf] = LeafHistory()
        return self._histories[leaf]

    def known(self, leaf: Tensor) -> LeafHistory | None:
        return self._histories.get(leaf)

    def before_pass(self, call: UserCall, leaves: list[Tensor]) -> list[float]:
        """Gives the size of the gradient that each leaf has already."""
        sizes = list(map(self.settle, leaves))
        for history, size in zip(map(self.history, leaves), sizes, strict=True):
            if size == history.spent:
                history.carried_by = call
            history.spent, history.is_read, history.cleared_by = None, False, None
        return sizes

    def after_pass(self, deposit: Deposit, leaves: list[Tensor], sizes: list[float]) -> None:
        self.deposits.append(deposit)
        for leaf, before in zip(leaves, sizes, strict=True):
            history, value = self.history(leaf), size_of(leaf)
            if history.first_size is None:
                history.first_size = value
            history.has_changed |= value != history.first_size
            if (gradient := leaf.grad) is None or size_of(gradient) == before:
                continue
            history.rounds.add(deposit.round)
            history.last_pass = deposit.call
            history.pending.append(deposit)
            deposit.waiting += bool(history.holders)
            if has_memory(gradient):
                self._by_memory.setdefault(gradient.untyped_storage(), set()).add(history)
            else:
                deposit.is_read = True  # Nothing would show that a sparse gradient is read.

    def settle(self, leaf: Tensor) -> float:
        """Note whether the gradient of `leaf` has been cleared, and give its size."""
        history, size = self.history(leaf), size_of(leaf.grad)
        if size == 0:
            for deposit in history.pending if history.holders else ():
                deposit.waiting = max(deposit.waiting - 1, 0)
                if deposit.dropped_for is None or not history.holders[-1].lost:
                    deposit.dropped_for = history.holders[-1]
                    deposit.dropped_by = history.cleared_by
                for stepper in history.holders:
                    stepper.lost = deposit
            history.pending, history.spent, history.carried_by = [], None, None
        return size

    def settle_all(self) -> None:
        for leaf in list(self._histories):
            if leaf.is_leaf:
                self.settle(leaf)

    def apply(self, weights: Iterable[Tensor], round: int, *, is_skipped: bool = False) -> bool:
        """A step uses the gradients of `weights`. Gives whether there are any."""
        has_gradient = False
        for weight in weights:
            history, size = self.history(weight), self.settle(weight)
            has_gradient |= size != 0
            for deposit in history.pending:
                deposit.is_applied = True
                deposit.has_spoilt_a_step |= not (is_skipped or is_finite(weight.grad, size))
            if history.carried_by is not None:
                self.carried.setdefault(history.carried_by, (round, []))[1].append(history)
            history.pending, history.spent, history.carried_by = [], size or None, None
        return has_gradient

    def note_read(self, tensor: Tensor, *, by_scaler: bool) -> None:
        for history in self._by_memory.get(tensor.untyped_storage(), ()):
            history.was_read = history.is_read = True
            for deposit in history.pending:
                deposit.is_read = True
                deposit.is_scaled |= by_scaler

    def note_clearing(self, tensor: Tensor, call: UserCall) -> None:
        """`tensor` is a leaf that is given another gradient, or a gradient that is filled."""
        if (history := self.known(tensor)) is not None:
            history.cleared_by = call
        elif has_memory(tensor):
            for history in self._by_memory.get(tensor.untyped_storage(), ()):
                history.cleared_by = call


def size_of(tensor: Tensor | None) -> float:
    """The norm, which serves to tell whether a tensor is zero and whether it has changed."""
    if tensor is None or tensor.is_meta:
        return 0.0
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach().to_dense()
    values = values.float() if values.dtype.itemsize < 4 else values
    # The squares of a tiny gradient underflow, so its largest entry has the last word.
    norm = float(torch.linalg.vector_norm(values))
    return norm or (float(values.abs().max()) if values.numel() else 0.0)


def is_finite(tensor: Tensor | None, size: float) -> bool:
    return tensor is None or math.isfinite(size) or bool(tensor.to_dense().isfinite().all())
