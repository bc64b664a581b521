"""The gradient beside finite differences: for the whole loss, and for each call in it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse

from torch import Tensor

from gradgrad._autodiff.registry import is_mended
from gradgrad._diagnose.ledger import (
    SIDES,
    Edge,
    KeptLedger,
    Scale,
    WrongNode,
    dot,
    edge_of,
    is_the_slope,
)
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import KernelRun
from gradgrad._diagnose.watch.shadow import Constants, Diverged, directions, typical_size
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.functorch import unwrapped


class Slopes:
    """Finite differences of the loss in `weights`.

    With `points`, the leaves that the loss makes in order to differentiate by them move too.
    """

    def __init__(self, subject: Subject, weights: list[Tensor], *, points: bool = False) -> None:
        self._subject, self._points = subject, points
        self._weights = [x for x in weights if has_memory(x)]
        self._constants = Constants()
        self._older_points: list[Tensor] = []
        self._gradients: list[Tensor | None] = []
        self._value = self._size = 0.0
        self.has_custom_functions = False

    def measure(self) -> None:
        """Evaluate the loss and its gradient where the weights are."""
        with WatchedRun(self._subject, wide=True, constants=self._constants) as run:
            run.forward()
            self._value = _value(run)
            self.has_custom_functions = any(op.call.is_custom for op in run.ops)
            found = run.backward()
            self._gradients = [
                run.shadows.read(found[x]).to_dense() if x in found else None for x in self._weights
            ]
        pairs = zip(self._gradients, self._weights, strict=True)
        # The spread of the slope over random directions.
        self._size = math.hypot(
            *(float(g.norm()) * typical_size(x) for g, x in pairs if g is not None)
        )

    def agree(self, seed: int, scale: Scale) -> bool:
        """Whether the gradient gives the slope along a random direction, on at least one side."""
        pairs = zip(self._gradients, directions(self._weights, seed), strict=True)
        claimed = sum(dot(g, v) for g, v in pairs if g is not None)
        allowed = scale.tolerance * self._size + scale.rounding * abs(self._value) / scale.step
        slopes = []
        for side in SIDES:
            with self._moved(seed, side * scale.step) as run:
                run.forward()
                slopes.append((_value(run) - self._value) / (side * scale.step))
            if abs(slopes[-1] - claimed) <= allowed:
                return True
        return is_the_slope(claimed, slopes, allowed)

    def faults(self, seed: int, scale: Scale) -> tuple[list[WrongNode], WatchedRun]:
        """The calls whose nodes lose part of the slope, and the evaluation that made them."""
        self._constants = Constants()
        with WatchedRun(self._subject, wide=True, constants=self._constants) as run:
            numbers = _evaluate(run, lambda number, tensor: None)
            ledger = KeptLedger(run, numbers)
        edges = {number: edge for edge, number in numbers.items()}
        self.has_custom_functions = any(call.is_custom for call in ledger.accounts)
        older = (x for x in run.kernels.outside if x.is_leaf)
        self._older_points = list(filterfalse(set(self._weights).__contains__, older))
        here, untracked = self._totals(ledger, edges, seed, 0.0)
        sides, cuts = [], defaultdict(list)
        for side in SIDES:
            there, moved = self._totals(ledger, edges, seed, side * scale.step)
            if moved.keys() != untracked.keys():
                raise Diverged
            sides.append(there)
            for (index, position), _ in moved.items() - untracked.items():
                op = run.ops[index]
                if op.untracked[position].call not in (op.call, run.places.start):
                    cuts[op.call].append(op.untracked[position])
        return ledger.faults(here, sides, cuts, scale), run

    def _totals(
        self, ledger: KeptLedger, edges: dict[int, Edge], seed: int, distance: float
    ) -> tuple[Tensor, dict[tuple[int, int], float]]:
        """The ledger's totals, and a fingerprint of each value that is read without a graph."""
        untracked: dict[tuple[int, int], float] = {}

        def note(index: int, position: int, tensor: Tensor) -> None:
            if tensor.is_floating_point() and has_memory(tensor):
                wide = run.shadows.read(tensor)
                untracked[index, position] = dot(wide, wide + 1)

        def add(number: int, tensor: Tensor) -> None:
            if edges.get(number) in ledger.entries:
                ledger.add(totals, edges[number], run.shadows.read(tensor))

        totals = ledger.blank()
        with self._moved(seed, distance) as run:
            run.kernels.on_untracked = note
            _evaluate(run, add)
        return totals, untracked

    @contextmanager
    def _moved(self, seed: int, distance: float) -> Iterator[WatchedRun]:
        self._constants.rewind()
        with WatchedRun(self._subject, wide=True, constants=self._constants) as run:
            move(run, self._weights, seed, distance)
            if self._points:
                # Points from outside that require grad already are never seen to become leaves.
                move(run, self._older_points, seed + 1, distance)
                run.calls.on_new_leaf = lambda x: move(run, [unwrapped(x)], seed, distance)
            yield run


def move(run: WatchedRun, tensors: list[Tensor], seed: int, distance: float) -> None:
    """Move `tensors` along a random direction, until `run` is undone."""
    with run.kernels.paused():
        for tensor, direction in zip(tensors, directions(tensors, seed), strict=True):
            if has_memory(tensor) and 0 not in tensor.stride():
                run.kernels.move(tensor, distance * direction)


def has_foreign_derivatives(run: WatchedRun) -> bool:
    """Whether a derivative in the loss passes through a doubtful call that no weight leads to.

    A fault there makes the loss itself wrong, and leaves its gradient true to that wrong loss.
    """
    doubtful = {
        op.call
        for op in run.ops[: run.forward_ops]
        if op.order and (op.call.is_custom or is_mended(op.call.func))
    }
    return bool(doubtful - {op.call for op in run.moving if not op.order})


def _evaluate(run: WatchedRun, first_read: Callable[[int, Tensor], None]) -> dict[Edge, int]:
    """Evaluates the loss, and numbers each edge of its graph when a kernel first reads it.

    A leaf that the loss writes to between two reads has no one value, and is left out.
    """
    numbers: dict[Edge, int] = {}
    writers: dict[Edge, KernelRun] = {}
    rewritten: set[Edge] = set()

    def read(tensor: Tensor) -> None:
        edge = edge_of(tensor)
        if edge not in numbers:
            numbers[edge] = len(numbers)
            first_read(numbers[edge], tensor)
        if tensor.is_leaf and has_memory(tensor):
            writer = run.kernels.writer(tensor)
            if writers.setdefault(edge, writer) is not writer:
                rewritten.add(edge)

    run.kernels.on_read = read
    run.forward()
    run.kernels.on_read = None
    with run.kernels.paused():
        read(run.loss)
    return {edge: number for edge, number in numbers.items() if edge not in rewritten}


def _value(run: WatchedRun) -> float:
    return float(run.shadows.read(run.loss).detach())
