"""The rule for an operator that has none: differentiate its backward pass, and it alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradgrad._autodiff.reverse import Pullback
from gradgrad._ir.location import user_location
from gradgrad._taylor.jets import Algebra, Jet, Term, weighted_sum
from gradgrad._taylor.step import JetNode, node_kinds
from gradgrad._torch.nodes import differentiable_places, kind_of
from gradgrad.errors import DerivativeError

# The Jacobian of these is constant, or is so piece by piece.
_LINEAR = frozenset(
    node_kinds("""
        AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D AvgPool2D AvgPool3D
        MaxPool2DWithIndices MaxPool3DWithIndices Max:1 Min:1 Median
        ReflectionPad1D ReflectionPad2D ReflectionPad3D ReplicationPad1D
        ReplicationPad2D ReplicationPad3D
    """)
)

# From a tangent (or None) for each argument to a tangent (or None) for each result.
Push = Callable[[Sequence[Tensor | None]], list[Tensor | None]]


def by_reverse_mode(step: JetNode) -> list[Jet]:
    """The operator's Jacobian is the transpose of its backward; the chain rule does the rest."""
    if step.node.name() == "CheckpointFunctionBackward":
        raise DerivativeError(
            f"{user_location()}: a reentrant checkpoint cannot be differentiated twice; "
            "pass use_reentrant=False to torch.utils.checkpoint"
        )
    attached = torch.is_grad_enabled()
    with torch.enable_grad():
        push = _linearised(step)
        stacked = step.algebra.channels.stacked
        counts = [t.shape[0] for jet in step.inputs for c, t in jet.items() if stacked[c]]
        jets = _by_direction(step, push, counts[0]) if counts else _chained(step, push)
    return jets if attached else [{c: t.detach() for c, t in jet.items()} for jet in jets]


def _linearised(step: JetNode) -> Push:
    node, edges = step.node, step.edges
    varying = [index for index, jet in enumerate(step.inputs) if jet]
    places = differentiable_places(node)
    # Any value would do, but a backward may treat a gradient of exactly zero specially.
    cotangents = [
        torch.ones(result.shape, dtype=result.dtype, device=result.device)
        for result in (step.results[place] for place in places)
    ]
    reached: list[int] = []

    def pull(*seeds: Tensor) -> tuple[list[Tensor], None]:
        # One argument may be made from another, so what `grad` returns would count a path twice.
        # The hook sees what this node alone sends to each.
        sent: list[Any] = []
        handle = node.register_hook(lambda gradients, _: sent.extend(gradients))
        try:
            torch.autograd.grad(
                [GradientEdge(node, place) for place in places],
                [GradientEdge(*edges[index]) for index in varying],  # type: ignore[arg-type]
                seeds,
                create_graph=True,
                allow_unused=True,
            )
        finally:
            handle.remove()
        reached.extend(index for index in varying if sent[index] is not None)
        return [sent[index] for index in reached], None

    transpose = Pullback(pull, cotangents)

    def push(tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        pushed = dict(zip(places, transpose([tangents[index] for index in reached]), strict=True))
        return [pushed.get(place) for place in range(len(step.results))]

    return push


def _chained(step: JetNode, push: Push) -> list[Jet]:
    algebra = step.algebra
    inputs = [step.full(index) for index in range(len(step.inputs))]
    terms: list[dict[int, list[Term]]] = [{} for _ in step.results]
    for i in sorted({c for jet in inputs for c in jet}):
        # Fresh nodes, so that the walk below can hold the tangents still while the Jacobian moves.
        tangents = [jet[i].clone() if i in jet else None for jet in inputs]
        pushed = {place: t for place, t in enumerate(push(tangents)) if t is not None}
        for place, tangent in pushed.items():
            terms[place].setdefault(i, []).append((1.0, tangent))
        uses = [(c, j, w) for c in algebra.carried for k, j, w in algebra.chain_splits(c) if k == i]
        if not uses or kind_of(step.node) in _LINEAR:
            continue
        still: dict[Node, list[Jet]] = {
            t.grad_fn: [] for t in tangents if t is not None and t.grad_fn is not None
        }
        rest = Algebra(algebra.channels, max(algebra.channels.orders[j] for _, j, _ in uses))
        for place, jet in zip(pushed, step.follow(list(pushed.values()), rest, still), strict=True):
            for c, j, weight in uses:
                if j in jet:
                    terms[place].setdefault(c, []).append((weight, jet[j]))
    return [{c: weighted_sum(parts) for c, parts in found.items()} for found in terms]


def _by_direction(step: JetNode, push: Push, count: int) -> list[Jet]:
    """A backward pass takes one direction at a time. A summed channel rides on the first."""
    algebra, stacked = step.algebra, step.algebra.channels.stacked
    single = replace(algebra, channels=replace(algebra.channels, stacked=(False,) * len(stacked)))
    passes = []
    for direction in range(count):

        def one(jet: Jet, direction: int = direction) -> Jet:
            kept = {c: t for c, t in jet.items() if stacked[c] or direction == 0}
            return {c: t[direction] if stacked[c] else t for c, t in kept.items()}

        inputs = [one(jet) for jet in step.inputs]
        alone = replace(step, inputs=inputs, algebra=single, follow=partial(step.follow, view=one))
        passes.append(
            [
                single.expanded(j, r.shape)
                for j, r in zip(_chained(alone, push), step.results, strict=True)
            ]
        )

    def merged(jets: Sequence[Jet]) -> Jet:
        parts = {c: [jet[c] for jet in jets if c in jet] for c in jets[0]}
        return {
            c: torch.stack(ts) if stacked[c] else reduce(torch.add, ts) for c, ts in parts.items()
        }

    return [merged(jets) for jets in zip(*passes, strict=True)]
