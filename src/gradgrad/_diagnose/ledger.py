"""Which calls lose part of the loss's slope.

Move the weights along a direction, and each tensor y moves at a rate y'. A right backward node
conserves the sum of <gradient, y'>: what it takes in on its outputs, it gives out on its inputs.
What a node loses is its share of the error in the loss's slope, and the shares add up to all of
it. So one backward pass and three evaluations find every call at fault, however deep it lies.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._diagnose.watch.evaluation import WatchedRun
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


class WrongNode(NamedTuple):
    call: UserCall
    order: int
    # Its share of the error, relative to the slope that passes through it.
    error: float
    # What the call read from other calls that moved, though it had no graph.
    cut: list[KernelRun]


class Ledger:
    """The gradients that enter and leave the nodes of each call, in one backward pass of `run`.

    Nothing can be said of a node unless each of its tensors `is_known`.
    """

    def __init__(self, run: WatchedRun, is_known: Callable[[Edge], bool]) -> None:
        # For each call and order, its row in the totals.
        self.accounts: dict[UserCall, dict[int, int]] = defaultdict(dict)
        # For each tensor: (row, column, gradient). The columns are what came in, and what went out.
        self.entries: dict[Edge, list[tuple[int, int, Tensor]]] = defaultdict(list)
        self._rows, self._is_known = 0, is_known
        self._kept: list[Tensor] = []
        with ExitStack() as hooks:
            for node in nodes_below([run.loss.grad_fn]):
                if (maker := run.kernels.maker(node)) is not None:
                    hooks.enter_context(node.register_hook(partial(self._enter, run, node, *maker)))
            self.gradients = run.backward(to_every_leaf=True)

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
        losses = [rate[:, 0] - rate[:, 1] for rate in rates]
        noise = scale.rounding * here.abs().sum(1) / scale.step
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

    def _enter(
        self, run: WatchedRun, node: Node, call: UserCall, order: int, given: Any, taken: Any
    ) -> None:
        edges = [(0, (node, i), g) for i, g in enumerate(taken)]
        for (parent, i), g in zip(node.next_functions, given, strict=False):
            if parent is not None:
                edges.append((1, (getattr(parent, "variable", parent), i), g))
        edges = [edge for edge in edges if edge[2] is not None]
        if any(not self._is_known(edge) or g.is_nested for _, edge, g in edges):
            return
        if order not in self.accounts[call]:
            self.accounts[call][order] = self._rows
            self._rows += 1
        with run.kernels.paused():
            for column, edge, g in edges:
                self.entries[edge].append((self.accounts[call][order], column, run.shadows.read(g)))
                # The engine adds in place to a gradient that nobody else holds.
                self._kept.append(g)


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
