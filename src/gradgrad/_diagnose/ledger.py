"""Which calls lose part of the loss's slope.

Move the weights along a direction, and each tensor y moves at a rate y'. A right backward node
conserves the sum of <gradient, y'>: what it takes in on its outputs, it gives out on its inputs.
What a node loses is its share of the error in the loss's slope, and the shares add up to all of
it. So one backward pass and three evaluations find every call at fault, however deep it lies.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.nearby import root_mean_square
from gradgrad._diagnose.watch.record import KernelRun, UserCall
from gradgrad._effects.walk import nodes_below

Slope = TypeVar("Slope", float, Tensor)
# A tensor of the graph: its node or, for a leaf, itself; and its place among the node's results.
Edge = tuple[Any, int]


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
_SINGLE_ROUNDING = 2e-7


class WrongNode(NamedTuple):
    call: UserCall
    order: int
    # Its share of the error, relative to the slope that passes through it.
    error: float
    # What the call read from other calls that moved, though it had no graph.
    cut: list[KernelRun]


class Ledger:
    """What enters and leaves the nodes of each call, in one backward pass of `run`.

    Each call has a row for each order. Its columns are what came in, and what went out.
    """

    def __init__(self, run: WatchedRun) -> None:
        self.accounts: dict[UserCall, dict[int, int]] = defaultdict(dict)
        self._run, self._rows = run, 0

    @contextmanager
    def open(self) -> Iterator[None]:
        """The backward pass is to be made inside this block."""
        with ExitStack() as hooks:
            for node in nodes_below([self._run.loss.grad_fn]):
                if (maker := self._run.kernels.maker(node)) is not None:
                    hooks.enter_context(node.register_hook(partial(self._enter, node, *maker)))
            yield

    def _faults(
        self,
        rates: Sequence[Tensor],
        noise: Tensor,
        cuts: Mapping[UserCall, list[KernelRun]],
        scale: Scale,
    ) -> list[WrongNode]:
        """From the rates of the table at each of `SIDES`, and the rounding error of each row."""
        losses = [rate[:, 0] - rate[:, 1] for rate in rates]
        faults = []
        for call, orders in self.accounts.items():
            rows = list(orders.values())
            before, after = (float(loss[rows].sum()) for loss in losses)
            lost, flow = centred(before, after), float(rates[0][rows].abs().max())
            allowed = scale.tolerance * flow + float(noise[rows].sum())
            if abs(lost) > allowed and abs(before - after) <= scale.unevenness * abs(lost):
                order = min(k for k, row in orders.items() if abs(losses[0][row]) > abs(lost) / 20)
                faults.append(WrongNode(call, order, abs(lost) / flow, cuts.get(call, [])))
        return faults

    def _enter(self, node: Node, call: UserCall, order: int, given: Any, taken: Any) -> None:
        edges = [(0, (node, i), g) for i, g in enumerate(taken)]
        for (parent, i), g in zip(node.next_functions, given, strict=False):
            if parent is not None:
                edges.append((1, (getattr(parent, "variable", parent), i), g))
        edges = [edge for edge in edges if edge[2] is not None]
        with self._run.kernels.paused():
            # Nothing can be said of a node unless each of its tensors is known.
            row = None
            if all(self._knows(edge) and not g.is_nested for _, edge, g in edges):
                if order not in self.accounts[call]:
                    self.accounts[call][order] = self._rows
                    self._rows += 1
                row = self.accounts[call][order]
            for column, edge, g in edges:
                self._book(row, column, edge, g)

    def _knows(self, edge: Edge) -> bool:
        raise NotImplementedError

    def _book(self, row: int | None, column: int, edge: Edge, gradient: Tensor) -> None:
        raise NotImplementedError


class KeptLedger(Ledger):
    """Keeps the gradients, to set them against the values of later evaluations."""

    def __init__(self, run: WatchedRun, known: Container[Edge]) -> None:
        super().__init__(run)
        # For each tensor: (row, column, gradient).
        self.entries: dict[Edge, list[tuple[int, int, Tensor]]] = defaultdict(list)
        self._known = known
        self._kept: list[Tensor] = []
        with self.open():
            run.backward(to_every_leaf=True)

    def blank(self) -> Tensor:
        return torch.zeros(self._rows, 2, dtype=torch.float64, device="cpu")

    def add(self, totals: Tensor, edge: Edge, value: Tensor) -> None:
        """Add <gradient, value> to each of `totals` that the tensor at `edge` counts in."""
        for row, column, gradient in self.entries.get(edge, ()):
            if gradient.shape == value.shape:
                totals[row, column] += dot(gradient, value)

    def faults(
        self,
        here: Tensor,
        sides: Sequence[Tensor],
        cuts: Mapping[UserCall, list[KernelRun]],
        scale: Scale,
    ) -> list[WrongNode]:
        """From the totals where the weights are, and at each of `SIDES`."""
        rates = [(there - here) / (s * scale.step) for there, s in zip(sides, SIDES, strict=True)]
        return self._faults(rates, scale.rounding * here.abs().sum(1) / scale.step, cuts, scale)

    def _knows(self, edge: Edge) -> bool:
        return edge in self._known

    def _book(self, row: int | None, column: int, edge: Edge, gradient: Tensor) -> None:
        if row is not None:
            self.entries[edge].append((row, column, self._run.shadows.read(gradient)))
            # The engine adds in place to a gradient that nobody else holds.
            self._kept.append(gradient)


class LiveLedger(Ledger):
    """For a program, whose rates are known before its backward pass. It keeps no gradient."""

    _run: LiveRun

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run)
        # The loss's slope as the gradient gives it, and its spread over random directions.
        self.claimed = self.spread = 0.0
        # The weights that were given a gradient.
        self.weights: dict[Tensor, None] = {}
        self._rates: dict[tuple[int, int, int], float] = defaultdict(float)
        self._noise: dict[int, float] = defaultdict(float)

    def faults(self) -> list[WrongNode]:
        rates = torch.zeros(len(SIDES), self._rows, 2, dtype=torch.float64, device="cpu")
        for place, rate in self._rates.items():
            rates[place] = rate
        noise = rates.new_tensor([self._noise[row] for row in range(self._rows)])
        return self._faults(list(rates), noise, self._run.cuts, FINE)

    def _knows(self, edge: Edge) -> bool:
        return self._run.rates_at(edge) is not None

    def _book(self, row: int | None, column: int, edge: Edge, gradient: Tensor) -> None:
        rates, shadows = self._run.rates_at(edge), self._run.shadows
        if not (rates and rates.sides and shadows.is_on) or gradient.is_nested:
            return
        with shadows.if_memory_allows():
            gradient = shadows.read(gradient).to_dense()
            if gradient.shape != rates.sides[0].shape:
                return
            slopes = [dot(gradient, side) for side in rates.sides]
            length = root_mean_square(gradient) * math.sqrt(gradient.numel())
            if isinstance(edge[0], Tensor):
                self.weights[edge[0]] = None
                self.claimed += slopes[0]
                self.spread = math.hypot(self.spread, length * rates.size)
            if row is not None:
                for side, slope in enumerate(slopes):
                    self._rates[side, row, column] += slope
                # The differences were rounded in float64, and then again to be stored.
                stored = _SINGLE_ROUNDING * root_mean_square(rates.sides[0])
                self._noise[row] += length * (FINE.rounding * rates.size / FINE.step + stored)


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn or tensor, tensor.output_nr


def dot(gradient: Tensor, tensor: Tensor) -> float:
    # Below autograd, a kernel pays no heed to a lazy conjugate.
    left, right = (x.to_dense().resolve_conj() for x in (gradient, tensor))
    products = left.conj_physical() * right
    # An infinite entry, such as a mask's, does not move.
    return float(products.real.nan_to_num(0.0, 0.0, 0.0).sum())


def centred(left: Slope, right: Slope) -> Slope:
    """The slope at the centre, with the curvature that the two sides see cancelled."""
    return (SIDES[1] * left - SIDES[0] * right) / (SIDES[1] - SIDES[0])


def is_the_slope(claimed: float, slopes: Sequence[float], allowed: float) -> bool:
    """Whether `claimed` is the slope on either side, or between them."""
    return any(abs(slope - claimed) <= allowed for slope in (*slopes, centred(*slopes)))
