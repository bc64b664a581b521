"""The walk along an autograd graph. It knows no operator."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradgrad._taylor.channels import Channels
from gradgrad._taylor.fallback import by_reverse_mode
from gradgrad._taylor.jets import Algebra, Jet
from gradgrad._taylor.step import RULES, Step
from gradgrad._torch.nodes import NotSaved, kind_of, results_of, upstream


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


class _Table:
    """The jet of each result of each node, over those of the walk that this one serves."""

    def __init__(
        self, jets: dict[Node, list[Jet]], outer: "_Table | None", view: Callable[[Jet], Jet]
    ) -> None:
        self.jets = jets  # An empty list marks a node that does not vary.
        self._outer, self._view = outer, view

    def __contains__(self, node: object) -> bool:
        return node in self.jets or (self._outer is not None and node in self._outer)

    def at(self, node: Node | None, place: int) -> Jet:
        if node in self.jets:
            return jets[place] if (jets := self.jets[node]) else {}
        if node is None or self._outer is None:
            return {}
        return self._view(self._outer.at(node, place))


def _follow(
    outer: _Table | None,
    tensors: Sequence[Tensor],
    algebra: Algebra,
    given: dict[Node, list[Jet]] | None = None,
    view: Callable[[Jet], Jet] | None = None,
) -> list[Jet]:
    given = given or {}
    table = _Table(dict(given), outer, lambda jet: algebra.truncated(view(jet) if view else jet))
    last = [t.grad_fn for t in tensors if t.grad_fn is not None]
    nodes = upstream(last, table)
    readers = Counter([parent for node in nodes for parent, _ in node.next_functions] + last)
    follow = partial(_follow, table)
    for node in nodes:
        edges = node.next_functions
        inputs = [table.at(*edge) for edge in edges]
        if not any(inputs):
            table.jets[node] = []
            continue
        table.jets[node] = _apply(Step(node, inputs, results_of(node), algebra, follow))
        for parent, _ in edges:
            readers[parent] -= 1
            if not readers[parent] and table.jets.get(parent) and parent not in given:
                del table.jets[parent]
    return [table.at(t.grad_fn, t.output_nr) for t in tensors]


def _apply(step: Step) -> list[Jet]:
    rule = RULES.get(kind_of(step.node))
    jets = NotImplemented
    if rule is not None and not _is_complex(step):
        try:
            jets = rule(step)
        except NotSaved:
            jets = NotImplemented
    if jets is NotImplemented:
        jets = by_reverse_mode(step)
    elif isinstance(jets, dict):
        jets = [jets]
    return [
        {c: t if t.dtype == result.dtype else t.to(result.dtype) for c, t in jet.items()}
        for jet, result in zip(jets, step.results, strict=True)
    ]


def _is_complex(step: Step) -> bool:
    """The rules are for real numbers: they would miss the conjugates."""
    if step.results[0].dtype.is_complex:
        return True
    return any(t.is_complex() for jet in step.inputs for t in jet.values())
