"""The watch over a whole program, which cannot be run again and is not undone."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.loop import TrainingLoop
from gradgrad._diagnose.watch.nearby import Nearby, Rates
from gradgrad._diagnose.watch.record import KernelRun, UserCall, WatchedPass, now, passes_change
from gradgrad._diagnose.watch.shadow import typical_size
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.undo import Undo
from gradgrad._effects.walk import nodes_below
from gradgrad._torch.engine import notes_of

_RATES = "gradgrad rates"
_STILL = Rates([], 0.0)


class _NoUndo(Undo):
    def _is_new(self, thing: Any, part: str = "") -> bool:
        return False


class _NodeRates(dict[int, Rates]):
    """The rates of a node's results. A plain dict cannot be held weakly."""


class LiveRun(WatchedRun):
    """Use as `with run, run.watching():`. At each backward pass, `at(loss)` is its evaluation."""

    can_repeat = False
    shadows: Nearby

    def __init__(self, subject: Subject, distances: Sequence[float]) -> None:
        super().__init__(subject, undo=_NoUndo())
        kernels = self.kernels
        self.shadows = kernels.shadows = Nearby(distances, kernels.is_stopped)
        self.loop = TrainingLoop(kernels, self.births)
        self.loop.on_round, self.loop.on_update = self._forget, self._renew
        self.calls.on_call = self.loop.note_call
        # For each call, what it read that moves with the weights and has no graph.
        self.cuts: dict[UserCall, list[KernelRun]] = defaultdict(list)
        # The numbers at which the float64 values were last turned on, and the last pass ended.
        self.compares_since = self.last_pass = now()
        self._step_starts = deque([now()], maxlen=3)
        self._met = WeakIdKeyDictionary()
        kernels.on_weight, kernels.on_read = self._move, self._read
        kernels.on_untracked, kernels.on_operands = self._loose, self._note_operands
        kernels.notes_non_finite, kernels.keeps_imports = True, False
        self.calls.functions.samples = {}
        self.calls.sleep()

    def at(self, loss: Tensor, call: UserCall) -> "LiveRun":
        """The run so far, as the evaluation of `loss`."""
        run = copy.copy(self)
        run.loss, run.forward_ops = loss, len(self.ops)
        self.places.start.location, self.places.start.stack = call.location, call.stack
        with self.kernels.paused():
            if loss.is_leaf:
                self._move(loss)
            self._read(loss)
        return run

    def compare(self, on: bool) -> None:
        """Turn on or off all that serves only the comparison with finite differences."""
        if on != self.shadows.is_on:
            self.shadows.switch(on)
            self.compares_since, self.calls.functions.samples = now(), {} if on else None

    def after_pass(self, backward: WatchedPass) -> None:
        self.last_pass, self.passes[:] = now(), [backward]
        if self.shadows.is_on and not backward.keeps_graph:
            # The program's variables keep the nodes until the next loss is made.
            for node in nodes_below(root.grad_fn for root in backward.roots):
                notes_of(node).pop(_RATES, None)

    @property
    def step_start(self) -> int:
        return self._step_starts[-1]

    def rates_at(self, edge: tuple[Any, int]) -> Rates | None:
        """Those of a tensor of the graph. They have no sides if it is still. None if unknown."""
        owner, place = edge
        if not isinstance(owner, Tensor):
            return notes_of(owner).get(_RATES, {}).get(place)
        direction = self.shadows.directions.get(owner)
        if direction is None or self.kernels.is_stopped(owner):
            return None if self.shadows.moves(owner) else _STILL
        return Rates([direction] * len(self.shadows.sides), typical_size(owner))

    @cached_property
    def weights(self) -> list[Tensor]:
        return [x for x in self._met if x.requires_grad and self.loop.is_weight(x)]

    @cached_property
    def own_weight_ops(self) -> set[KernelRun]:
        """Another optimizer's weights, and a pretrained model's, are constants to this loss."""
        leaves, history = set(self.leaves), self.loop.fates.history
        holders = {stepper for x in leaves for stepper in history(x).holders}

        def is_own(x: Tensor) -> bool:
            if x in leaves or not holders:
                return True
            held = history(x).holders
            return not holders.isdisjoint(held) if held else x not in self.births.loaded

        return self.weight_ops.intersection(self.writers(list(filter(is_own, self.weights))))

    @contextmanager
    def taking_gradient(self) -> Iterator[None]:
        """A backward pass in this block runs in float64 too."""
        kernels = self.kernels
        callbacks = kernels.on_weight, kernels.on_read
        try:
            self.shadows.takes_gradient, kernels.on_weight, kernels.on_read = True, None, None
            yield
        finally:
            self.shadows.takes_gradient = False
            kernels.on_weight, kernels.on_read = callbacks

    @contextmanager
    def _watching_gradient(self) -> Iterator[None]:
        with self.taking_gradient(), self.kernels.paused(False):
            yield

    def _forget(self) -> None:
        """A step has ended. Its notes would keep its tensors alive."""
        self._step_starts.append(now())
        self.calls.forget()
        self.cuts.clear()
        if self.calls.functions.samples:
            self.calls.functions.samples.clear()
        self.kernels.forget_before(self._step_starts[0])

    def _renew(self, weight: Tensor) -> None:
        self.shadows.forget_weight(weight)
        self.kernels.forget_writer(weight)

    def _note_operands(self, op: KernelRun, read: list[Tensor], written: list[Tensor]) -> None:
        # A weight that only ever leaves PyTorch is read by no kernel that autograd follows.
        if op.name == "show" and read[0].requires_grad and read[0].is_leaf:
            self._move(read[0])
        self.loop.note_operands(op, read, written)
        op.from_weights = passes_change(op) and any(parent.from_weights for parent in op.parents)

    def _move(self, leaf: Tensor) -> None:
        if self.loop.is_weight(leaf) and not self.kernels.is_stopped(leaf):
            self._met[leaf] = None
            self.loop.note_weight(leaf)
            writer = self.kernels.writer(leaf)
            # However a weight came by its value, the loss begins there.
            writer.from_weights, writer.stopped = True, not writer.tracked
            with torch.no_grad(), self.shadows.if_memory_allows():
                self.shadows.move(leaf)

    def _read(self, tensor: Tensor) -> None:
        if (node := tensor.grad_fn) is None:
            return
        if self.kernels.writer(tensor).number < self.last_pass and self.kernels.unfinished:
            self.kernels.outside.setdefault(tensor, self.kernels.unfinished[0])
        if not self.shadows.is_on:
            return
        # The node keeps the rates, so that they last as long as the graph and no longer.
        table = notes_of(node).setdefault(_RATES, _NodeRates())
        self.shadows.tables[id(table)] = table
        if tensor.output_nr not in table and not self._is_opaque(tensor):
            with torch.no_grad(), self.shadows.if_memory_allows():
                moves = self.shadows.moves(tensor)
                table[tensor.output_nr] = self.shadows.rates(tensor) if moves else _STILL

    def _is_opaque(self, tensor: Tensor) -> bool:
        """Whether the call that made `tensor` did part of its work where no kernel shows it."""
        return tensor.layout is not torch.strided or self.kernels.writer(tensor).opaque

    def _loose(self, index: int, position: int, tensor: Tensor) -> None:
        if self.shadows.moves(tensor) and not torch.equal(*self.shadows.values(tensor)[:2]):
            call, _ = self.kernels.unfinished or (self.places.start, 0)
            if (writer := self.kernels.writer(tensor)).call is not call:
                self.cuts[call].append(writer)
