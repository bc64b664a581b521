"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._taylor.jets import Algebra, Jet
from gradgrad._torch.engine import call_node
from gradgrad._torch.nodes import Edges, Metadata, Saved, results_of

FAST = 2  # The highest degree of growth; see `growth.py`.


class Follow(Protocol):
    def __call__(
        self,
        tensors: Sequence[Tensor],
        algebra: Algebra,
        given: dict[Node, list[Jet]] | None = None,
        view: Callable[[Jet], Jet] | None = None,
    ) -> list[Jet]: ...


@dataclass(slots=True)
class JetNode:
    """One node of the autograd graph, and the jets of its operator's differentiable arguments.

    `follow` gives the jets of tensors that a rule has computed from the node's saved tensors.
    It takes the jets in `given` as they are, and sees those found so far through `view`.
    """

    node: Node
    edges: Edges
    saved: Saved
    inputs: list[Jet]
    results: list[Metadata]
    algebra: Algebra
    follow: Follow
    growth: int  # Of the argument that grows fastest.

    @property
    def shape(self) -> list[int]:
        return self.results[0].shape

    def input_shape(self, index: int = 0) -> list[int]:
        parent, place = self.edges[index]
        assert parent is not None
        return results_of(parent)[place].shape

    def full(self, index: int = 0) -> Jet:
        """An argument's jet, with every axis at its full length."""
        jet = self.inputs[index]
        return self.algebra.expanded(jet, self.input_shape(index)) if jet else jet

    def broadcast(self, index: int = 0) -> Jet:
        """An argument's jet, in the rank and dtype of the result."""
        if not (jet := self.inputs[index]):
            return jet
        result, stacked = self.results[0], self.algebra.channels.stacked
        rank, dtype = len(result.shape), result.dtype
        for c, t in jet.items():
            if t.dim() != rank + stacked[c] or t.dtype is not dtype:
                return {c: _lifted(t, stacked[c], rank).to(dtype) for c, t in jet.items()}
        return jet

    def follow_lower(self, tensor: Tensor) -> Jet:
        """The jet of a slope, which the chain rule needs to one order less."""
        return self.follow([tensor], self.algebra.lowered())[0] if self.algebra.order > 1 else {}

    def pull_ones(self) -> Sequence[Tensor | None]:
        """The node's backward on ones, before the engine would sum over broadcast axes."""
        result = self.results[0]
        ones = torch.ones((), dtype=result.dtype, device=result.device).expand(result.shape)
        return call_node(self.node, ones)

    def lead(self, channel: int, tensor: Tensor) -> tuple[int, ...]:
        """The axis of directions, if the channel has one."""
        return (tensor.shape[0],) if self.algebra.channels.stacked[channel] else ()


def _lifted(tensor: Tensor, stacked: bool, rank: int) -> Tensor:
    while tensor.dim() < rank + stacked:
        tensor = tensor.unsqueeze(int(stacked))
    return tensor


# A rule gives the jet of the result, a list of them, or NotImplemented to ask for the fallback.
Rule = Callable[[JetNode], Any]

RULES: dict[str, Rule] = {}


def node_kinds(names: str) -> list[str]:
    """`"Add Add:1"` names AddBackward0 and AddBackward1; a digit tells overloads apart."""
    parts = [name.partition(":") for name in names.split()]
    return [f"{op}Backward{overload or 0}" for op, _, overload in parts]


def rule(names: str) -> Callable[[Rule], Rule]:
    def declare(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(node_kinds(names), function))
        return function

    return declare
