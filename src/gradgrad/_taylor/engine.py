"""The walk along an autograd graph. It knows no operator."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradgrad._effects.walk import upstream
from gradgrad._taylor.channels import Channels
from gradgrad._taylor.fallback import by_reverse_mode
from gradgrad._taylor.growth import growth_of
from gradgrad._taylor.jets import Algebra, Jet
from gradgrad._taylor.step import RULES, JetNode
from gradgrad._torch.nodes import Edges, NotSaved, Saved, kind_of, results_of


def propagate(
    channels: Channels, seeds: Sequence[tuple[GradientEdge, Jet]], outputs: Sequence[Tensor]
) -> list[Jet]:
    """The jets of `outputs`, in their full shapes, given those of the tensors they were made from.

    Each seed is the only result of its node. The work is plain torch operations on what the graph
    saved, so in grad mode the answer can be differentiated again, by autograd or by this function.
    """
    algebra = Algebra(channels, max(channels.orders, default=0))
    device = outputs[0].device.type
    # The graph already holds every cast that autocast made.
    casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if casting else nullcontext():
        jets = _follow(None, outputs, algebra, {edge.node: [jet] for edge, jet in seeds})
    return [algebra.expanded(jet, y.shape) for jet, y in zip(jets, outputs, strict=True)]


class Propagation:
    """The same, for outputs that come one by one and share their work. Autocast must be off."""

    def __init__(self, channels: Channels) -> None:
        self._algebra = Algebra(channels, max(channels.orders, default=0))
        self._table = _Jets({}, None, lambda jet: jet)

    def seed(self, edge: GradientEdge, jet: Jet) -> None:
        """Give a tensor its jet, before any output that depends on it is asked for."""
        jets = self._table.jets.get(edge.node) or [{} for _ in results_of(edge.node)]
        jets[edge.output_nr], self._table.jets[edge.node] = jet, jets

    def jet(self, edge: GradientEdge) -> Jet:
        table = self._table
        for node, edges in upstream([edge.node], table):
            table.jets[node] = _pushed(node, edges, table, self._algebra)
        shape = results_of(edge.node)[edge.output_nr].shape
        return self._algebra.expanded(table.at(edge.node, edge.output_nr), shape)


class _Jets:
    """The jet of each result of each node, over those of the walk that this one serves."""

    def __init__(
        self, jets: dict[Any, list[Jet]], outer: "_Jets | None", view: Callable[[Jet], Jet]
    ) -> None:
        self.jets = jets  # An empty list marks a node that does not vary.
        self.growths: dict[Any, int] = {}
        self._outer, self._view = outer, view

    def __contains__(self, node: object) -> bool:
        return node in self.jets or (self._outer is not None and node in self._outer)

    def at(self, node: Node | None, place: int) -> Jet:
        if node in self.jets:
            return jets[place] if (jets := self.jets[node]) else {}
        if node is None or self._outer is None:
            return {}
        return self._view(self._outer.at(node, place))

    def growth(self, node: Node | None) -> int:
        if node in self.jets or self._outer is None:
            return self.growths.get(node, 1)  # A seed is an input.
        return self._outer.growth(node)


def _follow(
    outer: _Jets | None,
    tensors: Sequence[Tensor],
    algebra: Algebra,
    given: dict[Node, list[Jet]] | None = None,
    view: Callable[[Jet], Jet] | None = None,
) -> list[Jet]:
    given = given or {}
    table = _Jets(dict(given), outer, lambda jet: algebra.truncated(view(jet) if view else jet))
    last = [t.grad_fn for t in tensors if t.grad_fn is not None]
    nodes = upstream(last, given if outer is None else table)
    # Under `no_grad` nothing else holds a jet, so dropping it after its last use frees it.
    last_reader = {parent: node for node, edges in nodes for parent, _ in edges}
    kept = {*given, *last}
    jets = table.jets
    for node, edges in nodes:
        jets[node] = _pushed(node, edges, table, algebra)
        for parent, _ in edges:
            if last_reader[parent] is node and jets.get(parent) and parent not in kept:
                del jets[parent], table.growths[parent]
    return [table.at(t.grad_fn, t.output_nr) for t in tensors]


def _pushed(node: Node, edges: Edges, table: _Jets, algebra: Algebra) -> list[Jet]:
    inputs = [table.at(parent, place) for parent, place in edges]
    if not any(inputs):
        return []
    growths = [table.growth(e[0]) if jet else None for e, jet in zip(edges, inputs, strict=True)]
    table.growths[node] = growth_of(node, growths)
    context = algebra, partial(_follow, table), max(growth or 0 for growth in growths)
    return _apply(JetNode(node, edges, Saved(node), inputs, results_of(node), *context))


def _apply(step: JetNode) -> list[Jet]:
    rule = RULES.get(kind_of(step.node))
    try:
        jets = NotImplemented if rule is None or _is_complex(step) else rule(_on_device(step))
    except NotSaved:
        jets = NotImplemented
    if jets is NotImplemented:
        jets = by_reverse_mode(step)
    elif type(jets) is dict:
        jets = [jets]
    for place, result in enumerate(step.results):
        dtype = result.dtype
        for t in jets[place].values():
            if t.dtype is not dtype:
                jets[place] = {c: t.to(dtype) for c, t in jets[place].items()}
                break
    return jets


def _on_device(step: JetNode) -> JetNode:
    """A CPU scalar may meet a GPU's tensor. Its channels are no scalar, and may not."""
    device = step.results[0].device
    if device.type == "cpu":
        return step
    return replace(step, inputs=[{c: t.to(device) for c, t in jet.items()} for jet in step.inputs])


def _is_complex(step: JetNode) -> bool:
    """The rules are for real numbers: they would miss the conjugates."""
    for jet in step.inputs:
        for t in jet.values():
            if t.is_complex():
                return True
    return step.results[0].dtype.is_complex
