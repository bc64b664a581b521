"""The watch over a whole program, which cannot be run again and is not undone."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.nearby import Nearby
from gradgrad._diagnose.watch.record import KernelRun, UserCall
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.undo import Undo
from gradgrad._torch.engine import notes_of

_VALUES = "gradgrad values"


class _NoUndo(Undo):
    def _is_new(self, thing: Any, part: str = "") -> bool:
        return False


class LiveRun(WatchedRun):
    """Use as `with run, run.watching():`. At each backward pass, `at(loss)` is its evaluation."""

    can_repeat = False
    shadows: Nearby

    def __init__(self, subject: Subject, distances: Sequence[float]) -> None:
        super().__init__(subject, undo=_NoUndo())
        kernels = self.kernels
        self.shadows = kernels.shadows = Nearby(distances, kernels.is_stopped)
        # What each optimizer was given.
        self.optimized = WeakIdKeyDictionary()
        # For each call, what it read that moves with the weights and has no graph.
        self.cuts: dict[UserCall, list[KernelRun]] = defaultdict(list)
        self._has_parameters = False
        kernels.on_weight, kernels.on_read, kernels.on_untracked = (
            self._move,
            self._read,
            self._loose,
        )
        kernels.notes_non_finite = True
        self.calls.sleep()

    def at(self, loss: Tensor, call: UserCall) -> "LiveRun":
        """The run so far, as the evaluation of `loss`."""
        run = copy.copy(self)
        run.loss, run.forward_ops = loss, len(self.ops)
        self.places.start.location = call.location
        with self.kernels.paused():
            self._read(loss)
        return run

    def values_at(self, edge: tuple[Any, int]) -> list[Tensor] | None:
        """A tensor of the graph, here and at each side. Empty if it is still; None if unknown."""
        owner, place = edge
        if not isinstance(owner, Tensor):
            return notes_of(owner).get(_VALUES, {}).get(place)
        if (direction := self.shadows.directions.get(owner)) is None or self.kernels.is_stopped(
            owner
        ):
            return []
        here = self.shadows.read(owner.detach())
        return [here, *(here + distance * direction for distance in self.shadows.distances)]

    def knows(self, edge: tuple[Any, int]) -> bool:
        return self.values_at(edge) is not None

    @cached_property
    def weights(self) -> list[Tensor]:
        return [x for x in self.shadows.directions if x.requires_grad]

    @contextmanager
    def _watching_gradient(self) -> Iterator[None]:
        kernels = self.kernels
        callbacks: tuple[Callable[..., None] | None, ...] = kernels.on_weight, kernels.on_read
        try:
            self.shadows.takes_gradient, kernels.on_weight, kernels.on_read = True, None, None
            with kernels.paused(False):
                yield
        finally:
            self.shadows.takes_gradient = False
            kernels.on_weight, kernels.on_read = callbacks

    def _move(self, leaf: Tensor) -> None:
        is_weight = isinstance(leaf, nn.Parameter) or leaf in self.optimized
        self._has_parameters |= is_weight or bool(self.optimized)
        # Beside a model's parameters, a plain tensor that requires grad may as well be data.
        if (is_weight or not self._has_parameters) and not self.kernels.is_stopped(leaf):
            with torch.no_grad():
                self.shadows.move(leaf)

    def _read(self, tensor: Tensor) -> None:
        # The node keeps the values, so that they last as long as the graph and no longer.
        if (node := tensor.grad_fn) is not None:
            seen = notes_of(node).setdefault(_VALUES, {})
            if tensor.output_nr not in seen and not self._is_opaque(tensor):
                moves = self.shadows.moves(tensor)
                with torch.no_grad():
                    values = [x.clone() for x in self.shadows.values(tensor)] if moves else []
                seen[tensor.output_nr] = values

    def _is_opaque(self, tensor: Tensor) -> bool:
        """Whether the call that made `tensor` did part of its work where no kernel shows it."""
        return tensor.layout is not torch.strided or self.kernels.writer(tensor).opaque

    def _loose(self, index: int, position: int, tensor: Tensor) -> None:
        if self.shadows.moves(tensor) and not torch.equal(*self.shadows.values(tensor)[:2]):
            call, _ = self.kernels.unfinished or (self.places.start, 0)
            if (writer := self.kernels.writer(tensor)).call is not call:
                self.cuts[call].append(writer)
