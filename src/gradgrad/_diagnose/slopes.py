"""The gradient beside finite differences: for the whole loss, and for each call in it.

Move the weights along a direction, and each tensor y moves at a rate y'. A right backward node
conserves the sum of <gradient, y'>: what it takes in on its outputs, it gives out on its inputs.
What a node loses is its share of the error in the loss's slope, and the shares add up to all of
it. So one backward pass and three evaluations find every call at fault, however deep it lies.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._autodiff.registry import TWINS
from gradgrad._diagnose.watch.evaluation import Evaluation
from gradgrad._diagnose.watch.record import Call, Step
from gradgrad._diagnose.watch.shadow import Constants, Diverged
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.engine import nodes_below
from gradgrad._torch.functorch import unwrapped

Slope = TypeVar("Slope", float, Tensor)


class Scale(NamedTuple):
    """A step, relative to the weights, with the accuracy that differences over it can reach."""

    step: float
    tolerance: float
    rounding: float
    # How far the two sides may differ, as a part of the error, where the loss is smooth.
    unevenness: float


# Few of even a million ReLUs switch within this step.
FINE = Scale(step=1e-7, tolerance=2e-5, rounding=1e-14, unevenness=0.02)
# For a custom Function that computes in float32 where the shadows cannot follow.
COARSE = Scale(step=3e-4, tolerance=1e-2, rounding=3e-7, unevenness=0.2)
# The steps to the two sides differ, so that a jump cannot pass for a slope.
SIDES = (-1, 3)


class Fault(NamedTuple):
    call: Call
    order: int
    # Its share of the error, relative to the slope that passes through it.
    error: float
    # What the call read from other calls that moved, though it had no graph.
    cut: list[Step]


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
        with Evaluation(self._subject, wide=True, constants=self._constants) as run:
            run.forward()
            self._value = _value(run)
            self.has_custom_functions = any(step.call.is_custom for step in run.steps)
            found = run.backward()
            self._gradients = [
                run.shadows.read(found[x]).to_dense() if x in found else None for x in self._weights
            ]
        pairs = zip(self._gradients, self._weights, strict=True)
        # The spread of the slope over random directions.
        self._size = math.hypot(*(float(g.norm()) * _size(x) for g, x in pairs if g is not None))

    def agree(self, seed: int, scale: Scale) -> bool:
        """Whether the gradient gives the slope along a random direction, on at least one side."""
        pairs = zip(self._gradients, _directions(self._weights, seed), strict=True)
        claimed = sum(_dot(g, v) for g, v in pairs if g is not None)
        allowed = scale.tolerance * self._size + scale.rounding * abs(self._value) / scale.step
        slopes = []
        for side in SIDES:
            with self._moved(seed, side * scale.step) as run:
                run.forward()
                slopes.append((_value(run) - self._value) / (side * scale.step))
            if abs(slopes[-1] - claimed) <= allowed:
                return True
        return abs(centred(*slopes) - claimed) <= allowed

    def faults(self, seed: int, scale: Scale) -> tuple[list[Fault], Evaluation]:
        """The calls whose nodes lose part of the slope, and the evaluation that made them."""
        self._constants = Constants()
        with Evaluation(self._subject, wide=True, constants=self._constants) as run:
            ledger = _Ledger(run)
        self.has_custom_functions = any(call.is_custom for call in ledger.accounts)
        older = (x for x in run.kernels.outside if x.is_leaf)
        self._older_points = list(filterfalse(set(self._weights).__contains__, older))
        here, loose = self._totals(ledger, seed, 0.0)
        sides, cuts = [], defaultdict(list)
        for side in SIDES:
            there, moved = self._totals(ledger, seed, side * scale.step)
            if moved.keys() != loose.keys():
                raise Diverged
            sides.append((there - here) / (side * scale.step))
            for (index, position), _ in moved.items() - loose.items():
                step = run.steps[index]
                if step.loose[position].call not in (step.call, run.places.start):
                    cuts[step.call].append(step.loose[position])
        left = sides[0]
        # Columns: what came in, and what went out.
        losses = [side[:, 0] - side[:, 1] for side in sides]
        noise = scale.rounding * here.abs().sum(1) / scale.step
        faults = []
        for call, orders in ledger.accounts.items():
            rows = list(orders.values())
            before, after = (float(loss[rows].sum()) for loss in losses)
            lost, flow = centred(before, after), float(left[rows].abs().max())
            allowed = scale.tolerance * flow + float(noise[rows].sum())
            if abs(lost) > allowed and abs(before - after) <= scale.unevenness * abs(lost):
                order = min(k for k, row in orders.items() if abs(losses[0][row]) > abs(lost) / 20)
                faults.append(Fault(call, order, abs(lost) / flow, cuts[call]))
        return faults, run

    def _totals(
        self, ledger: "_Ledger", seed: int, distance: float
    ) -> tuple[Tensor, dict[tuple[int, int], float]]:
        """The ledger's totals, and a fingerprint of each value that is read without a graph."""
        loose: dict[tuple[int, int], float] = {}

        def note(index: int, position: int, tensor: Tensor) -> None:
            if tensor.is_floating_point() and has_memory(tensor):
                wide = run.shadows.read(tensor)
                loose[index, position] = _dot(wide, wide + 1)

        with self._moved(seed, distance) as run:
            run.kernels.on_loose = note
            return ledger.totals(run), loose

    @contextmanager
    def _moved(self, seed: int, distance: float) -> Iterator[Evaluation]:
        self._constants.rewind()
        with Evaluation(self._subject, wide=True, constants=self._constants) as run:
            move(run, self._weights, seed, distance)
            if self._points:
                # Points from outside that require grad already are never seen to become leaves.
                move(run, self._older_points, seed + 1, distance)
                run.calls.on_new_leaf = lambda x: move(run, [unwrapped(x)], seed, distance)
            yield run


def move(run: Evaluation, tensors: list[Tensor], seed: int, distance: float) -> None:
    """Move `tensors` along a random direction, until `run` is undone."""
    with run.kernels.paused():
        for tensor, direction in zip(tensors, _directions(tensors, seed), strict=True):
            if has_memory(tensor) and 0 not in tensor.stride():
                run.kernels.move(tensor, distance * direction)


def has_foreign_derivatives(run: Evaluation) -> bool:
    """Whether a derivative in the loss passes through a doubtful call that no weight leads to.

    A fault there makes the loss itself wrong, and leaves its gradient true to that wrong loss.
    """
    doubtful = {
        step.call
        for step in run.steps[: run.forward_steps]
        if step.order and (step.call.is_custom or step.call.func in TWINS)
    }
    return bool(doubtful - {step.call for step in run.moving if not step.order})


class _Ledger:
    """The gradients that enter and leave the nodes of each call, in one backward pass."""

    def __init__(self, run: Evaluation) -> None:
        # For each call and order, its row in the totals.
        self.accounts: dict[Call, dict[int, int]] = defaultdict(dict)
        self._rows = 0
        self._kept: list[Tensor] = []
        # For each tensor, by the order in which they are first read: (row, column, gradient).
        self._entries: dict[int, list[tuple[int, int, Tensor]]] = defaultdict(list)
        self._numbers = _evaluate(run, lambda number, tensor: None)
        with ExitStack() as hooks:
            for node in nodes_below([run.loss.grad_fn]):
                if (maker := run.kernels.maker(node)) is not None:
                    hooks.enter_context(node.register_hook(partial(self._enter, run, node, *maker)))
            run.backward()

    def totals(self, run: Evaluation) -> Tensor:
        """The sums of <gradient, tensor>, in and out, for the tensors of another evaluation."""
        totals = [[0.0, 0.0] for _ in range(self._rows)]

        def add(number: int, tensor: Tensor) -> None:
            for row, column, gradient in self._entries.get(number, ()):
                if gradient.shape == tensor.shape:
                    totals[row][column] += _dot(gradient, run.shadows.read(tensor))

        _evaluate(run, add)
        return torch.tensor(totals, dtype=torch.float64, device="cpu").view(-1, 2)

    def _enter(
        self, run: Evaluation, node: Node, call: Call, order: int, given: Any, taken: Any
    ) -> None:
        edges = [(0, (node, i), g) for i, g in enumerate(taken)]
        for (parent, i), g in zip(node.next_functions, given, strict=False):
            if parent is not None:
                edges.append((1, (getattr(parent, "variable", parent), i), g))
        edges = [edge for edge in edges if edge[2] is not None]
        # Nothing can be said of a node if no kernel was seen to read one of its tensors.
        if any(key not in self._numbers or g.is_nested for _, key, g in edges):
            return
        if order not in self.accounts[call]:
            self.accounts[call][order] = self._rows
            self._rows += 1
        with run.kernels.paused():
            for column, key, g in edges:
                entry = self.accounts[call][order], column, run.shadows.read(g)
                self._entries[self._numbers[key]].append(entry)
                # The engine adds in place to a gradient that nobody else holds.
                self._kept.append(g)


def _evaluate(run: Evaluation, first_read: Callable[[int, Tensor], None]) -> dict[Any, int]:
    """Evaluates the loss, and numbers each edge of its graph when a kernel first reads it."""
    numbers: dict[Any, int] = {}

    def read(tensor: Tensor) -> None:
        key = tensor.grad_fn or tensor, tensor.output_nr
        if key not in numbers:
            numbers[key] = len(numbers)
            first_read(numbers[key], tensor)

    run.kernels.on_read = read
    run.forward()
    run.kernels.on_read = None
    with run.kernels.paused():
        read(run.loss)
    return numbers


def _directions(tensors: list[Tensor], seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for x in tensors:
        dtype = torch.promote_types(x.dtype, torch.float64)
        noise = torch.randn(x.shape, generator=generator, dtype=dtype, device="cpu")
        yield noise.to(x.device) * _size(x)


def _size(x: Tensor) -> float:
    """A typical entry, with a floor for tensors that start at zero."""
    return max(float(x.detach().abs().double().square().mean().sqrt()), 1e-2) if x.numel() else 0.0


def _value(run: Evaluation) -> float:
    return float(run.shadows.read(run.loss.detach()))


def _dot(gradient: Tensor, tensor: Tensor) -> float:
    # Below autograd, a kernel pays no heed to a lazy conjugate.
    left, right = (x.to_dense().resolve_conj() for x in (gradient, tensor))
    products = left.conj_physical() * right
    # An infinite entry, such as a mask's, does not move.
    return float(products.real.nan_to_num(0.0, 0.0, 0.0).sum())


def centred(left: Slope, right: Slope) -> Slope:
    """The slope at the centre, with the curvature that the two sides see cancelled."""
    return (SIDES[1] * left - SIDES[0] * right) / (SIDES[1] - SIDES[0])
