"""Calls of `autograd.grad` that differ only in their seed, as one op over lanes.

Each lane's output is a short formula, its *cone*, of some *cuts*: values that all lanes share, or
entries of those. Autograd takes all lanes back through the cone in one pass, since they do not meet
there. From the cuts to the targets there are three ways:

- forward, if rows do not mix and a row of the target has fewer coordinates than there are lanes;
- a loop over one traced backward pass, if the results need no graph;
- one backward pass under `vmap`, if they do. Eager mode keeps every lane's graph then too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradgrad._autodiff.reverse import pull_back
from gradgrad._effects.walk import leaf_of, nodes_below
from gradgrad._operators.row_layout import follow_rows
from gradgrad._record.ops import Function
from gradgrad._record.recording import Structure
from gradgrad._record.templates import filled
from gradgrad._rewrite.fields import Ancestry, Unproved
from gradgrad._rewrite.lanes import Entries, LaneOp, one_hot
from gradgrad._scan.mapping import mapped
from gradgrad._taylor import Channels, propagate
from gradgrad._torch.nodes import results_of
from gradgrad._trace.tracer import current_tracer


class Cut(NamedTuple):
    """The argument at `place`, or `entries` of it. With `laned`, it has lanes of its own."""

    place: int
    entries: Entries | None
    laned: bool = False


class GradientLanes(LaneOp):
    """`count` calls of `op`, which is `autograd.grad`.

    Its arguments are the tensors of `op` but for the outputs, and then the inputs of `cone`, which
    gives the outputs at `ends`. `laned` tells which of the first kind have lanes.
    """

    way = ""  # Which one the last run took, in words.

    def __init__(
        self,
        op: Function,
        count: int,
        laned: Sequence[bool],
        cone: Structure,
        ends: Sequence[int],
        cuts: Sequence[Cut],
    ) -> None:
        super().__init__(op.name, cone.scalars, op.weight + 2 * cone.weight)
        self.count, self._op, self._laned = count, op, laned
        self._cone, self._ends, self._cuts = cone, ends, cuts

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        own, given = tensors[: len(self._laned)], list(tensors[len(self._laned) :])
        _, targets, options = filled(self._op.template, [*[None] * len(self._ends), *own], ())
        attach, sources = options["create_graph"], [given[cut.place] for cut in self._cuts]
        for cut in self._cuts:
            given[cut.place] = self._with_lanes(cut, given[cut.place])
        values = [given[cut.place] for cut in self._cuts]
        ys = self._cone.replay(given, numbers, self._ends)
        moving = [i for i, value in enumerate(values) if value.requires_grad]
        seeds = self._seeds(ys, options["grad_outputs"], self._laned[len(targets) :])
        found = pull_back(ys, [values[i] for i in moving], seeds, attach=attach)
        reached = {i: g for i, g in zip(moving, found, strict=True) if g is not None}
        if not reached:
            raise Unproved
        with torch.set_grad_enabled(attach):
            if (slope := self._forward(targets, values, reached)) is not None:
                return [slope]
        return self._reverse(targets, sources, reached, options)

    def _with_lanes(self, cut: Cut, x: Tensor) -> Tensor:
        """With a node of its own, so that a pass that stops there misses no other cut."""
        if cut.entries is not None:
            x = cut.entries.run([x], ())
        elif not cut.laned:
            x = x.expand(self.count, *x.shape)
        return x.clone()

    def _seeds(self, ys: Sequence[Tensor], given: Any, laned: Sequence[bool]) -> list[Tensor]:
        listed = given if isinstance(given, list | tuple) else [given] * len(ys)
        has_lanes = iter(laned)
        seeds = []
        for y, seed in zip(ys, listed, strict=True):
            if seed is None:
                seeds.append(torch.ones_like(y))
            else:
                seeds.append(seed if next(has_lanes) else seed.expand(self.count, *seed.shape))
        return seeds

    def _forward(
        self, targets: Sequence[Tensor], values: Sequence[Tensor], cotangents: dict[int, Tensor]
    ) -> Tensor | None:
        x = targets[0]
        width = x.shape[1] if x.dim() == 2 else 1
        if targets[1:] or x.dim() not in (1, 2) or type(width) is not int or width >= self.count:
            return None
        with torch.enable_grad():
            fields = [_rows_first(values[i], x) for i in cotangents]
        if None in fields:
            return None
        directions = torch.eye(width, dtype=x.dtype, device=x.device)
        seed = {c: directions[c].reshape(1, *x.shape[1:]) for c in range(width)}
        channels = Channels((1,) * width, ((),) * width, (False,) * width)
        jets = propagate(channels, [(get_gradient_edge(x), seed)], [f[0] for f in fields if f])
        if any(len(jet) < width for jet in jets):
            return None  # Reverse mode would give the weights zeros there, and not None.
        weights = [
            g.movedim(f[1], 0) for g, f in zip(cotangents.values(), fields, strict=True) if f
        ]
        columns = []
        for c in range(width):
            terms = [weight * jet[c] for weight, jet in zip(weights, jets, strict=True)]
            terms = [term.flatten(2).sum(2) if term.dim() > 2 else term for term in terms]
            columns.append(sum(terms[1:], terms[0]))
        self.way = f"{width} pass{'es' * (width > 1)} in forward mode"
        slopes = (torch.stack(columns, 2) if x.dim() == 2 else columns[0]).transpose(0, 1)
        if not torch.is_grad_enabled():
            return slopes
        return _reaching_all(
            slopes,
            pull_back([values[i] for i in cotangents], [x], [*cotangents.values()], attach=True),
        )

    def _reverse(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        cotangents: dict[int, Tensor],
        options: dict[str, Any],
    ) -> Sequence[Tensor]:
        if any(self._cuts[i].laned for i in cotangents):
            raise Unproved  # Each lane would go back through all the others.
        roots, masks = [], {}
        for i in cotangents:
            root = sources[i]
            if (entries := self._cuts[i].entries) is not None:
                root, places = entries.table(root)
                masks[i] = one_hot(places, root.shape[0], root.device)
            roots.append(root)

        def one_lane(*slices: Tensor) -> list[Tensor]:
            seeds = dict(zip(cotangents, slices, strict=False))
            for i, hot in zip(masks, slices[len(seeds) :], strict=True):
                seeds[i] = torch.where(hot.reshape(-1, *[1] * seeds[i].dim()), seeds[i], 0)
            given: dict[str, Any] = options | {"grad_outputs": [*seeds.values()]}
            return [g for g in torch.autograd.grad(roots, targets, **given) if g is not None]

        xs, tracer = [*cotangents.values(), *masks.values()], current_tracer()
        if tracer and not options["create_graph"] and (found := mapped(tracer, one_lane, xs)):
            self.way = "one loop"
            return found
        self.way = "one batch"
        return torch.vmap(one_lane)(*xs)


def _rows_first(value: Tensor, x: Tensor) -> tuple[Tensor, int] | None:
    """`value` with the rows of `x` first, and the axis that had them, if they never mix."""
    root = get_gradient_edge(x)
    layout, doubts = follow_rows(root, 0, get_gradient_edge(value))
    if layout is None or doubts or layout.axis < 1 or results_of(root.node)[1:]:
        return None
    field = value.movedim(layout.axis, 0)
    body = Ancestry(most_columns=1 << 62).body(field.grad_fn, (root.node, root.output_nr))  # type: ignore[arg-type]
    return (field, layout.axis) if body else None


def _reaching_all(slopes: Tensor, reversed_: Sequence[Tensor | None]) -> Tensor:
    """`slopes`, with a gradient of zeros for each weight that only reverse mode would reach.

    The biases of a ReLU network are such weights, and an optimizer treats zeros unlike `None`.
    Nothing reads the values of `reversed_`, so the program does not compute them.
    """
    reached = set(nodes_below([slopes.grad_fn]))
    for node in nodes_below(y.grad_fn for y in reversed_ if y is not None):
        if node not in reached and (leaf := leaf_of(node)) is not None:
            never = torch.zeros_like(leaf, dtype=torch.bool)
            slopes = slopes + torch.where(never, leaf, 0).sum().to(slopes)
    return slopes
