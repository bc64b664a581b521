"""A recording of residuals, traced to one graph with a backward pass from each residual."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.reverse import pull_back
from gradgrad._backend.backends import build
from gradgrad._backend.program import Program
from gradgrad._backend.prune import first_data_size, prune
from gradgrad._backend.replay import Replay
from gradgrad._effects.exclusive import exclusively
from gradgrad._ir.graph import Graph, Value
from gradgrad._optim.colouring import FEW_ENTRIES, colourings
from gradgrad._optim.shares import Shares
from gradgrad._optim.sparsity import INDEXING, Mixing, find_sparsity
from gradgrad._record.recording import Structure
from gradgrad._record.traces import Trace
from gradgrad._rewrite.rewriting import rewritten
from gradgrad._scan.loop import unrolled
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.tracing import without_autocast

# From what the user's function gave, and the parameters, to real residuals.
Form = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]

_KEPT_PROGRAMS = 8


class Part:
    """The part of `graph` that gives `outputs`. Any `backend` compiles it at its first call."""

    def __init__(self, graph: Graph, outputs: Sequence[Value], *, backend: str | None) -> None:
        self.graph, self._backend = prune(replace(graph, outputs=list(outputs))), backend

    @cached_property
    def _program(self) -> Program:
        return build(self.graph, self._backend) if self._backend else Replay(self.graph)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with without_function_modes(), torch.no_grad(), without_autocast():
            return self._program(inputs, ())


class Backward:
    """The backward pass from `residual`. Its seed is the last input of `graph`."""

    def __init__(
        self,
        graph: Graph,
        residual: Value,
        gradients: Sequence[Value | None],
        weights: Sequence[Value],
        *,
        backend: str | None,
    ) -> None:
        self.whole = Part(graph, [value for value in gradients if value], backend=backend)
        self._reached = [value is not None for value in gradients]
        self._colourings = list(colourings(graph, residual))
        self._backend, pruned = backend, self.whole.graph
        varying = {*weights, pruned.inputs[-1]}
        for node in pruned.nodes:
            if not varying.isdisjoint(node.reads()):
                varying.update(filter(None, node.results))
        indices = [
            value
            for node in pruned.nodes
            if getattr(node.op, "overloadpacket", None) in INDEXING
            for value in node.reads()
            if value not in varying
            and not (value.dtype.is_floating_point or value.dtype.is_complex)
        ]
        self._indices = Part(pruned, indices, backend=None), indices
        self._known: tuple[Sequence[Tensor], tuple[Shares, Part] | None] | None = None

    def spread(self, items: Sequence[Any]) -> list[Any]:
        """An item for each output of `whole`, as one for each parameter."""
        rest = iter(items)
        return [next(rest) if reached else None for reached in self._reached]

    def shares(self, inputs: Sequence[Tensor]) -> tuple[Shares, Part] | None:
        """The shares and the program for their factors, or `None` where rows mix.

        Indices decide which rows meet, so other indices need another look.
        """
        indices, known = self._indices[0](inputs), self._known
        if known is None or not all(map(torch.equal, indices, known[0])):
            known = self._known = indices, self._find(indices)
        return known[1]

    def _find(self, indices: Sequence[Tensor]) -> tuple[Shares, Part] | None:
        graph = self.whole.graph
        given = dict(zip(self._indices[1], indices, strict=True))
        fixed = replace(graph, constants=graph.constants | given)
        for colours in self._colourings:
            masks = [colours == colour for colour in colours.unique()]
            if colours.numel() <= max(FEW_ENTRIES, len(masks)):
                continue
            numbers = torch.arange(1, colours.numel() + 1, device=colours.device)
            labellings = [numbers.view(colours.shape) * mask for mask in masks]
            try:
                sparsity = find_sparsity(fixed, graph.inputs[-1], labellings)
            except Mixing:
                continue
            shares = Shares(sparsity, masks, self.spread(graph.outputs))
            if self._known and self._known[1] and self._known[1][0].factors == shares.factors:
                return shares, self._known[1][1]
            return shares, Part(graph, shares.factors, backend=self._backend)
        return None


class Programs:
    """The residuals of a recording, and a backward pass from each that a weight leads to.

    `places` has the position of each parameter among the recording's inputs, if it is one.
    """

    def __init__(
        self,
        structure: Structure,
        numbers: Sequence[Any],
        outputs: Sequence[int],
        places: Sequence[int | None],
        form: Form,
        backend: str | None,
    ) -> None:
        self.is_right: bool | None = None  # Unknown until they have been compared with autograd.
        labels = [None] * len(numbers)
        cheaper = rewritten(structure, numbers, labels, outputs)
        trace = cheaper.trace if cheaper else Trace(structure, numbers, labels)
        tracer, passes = trace.tracer, []
        weights = [trace.inputs[place] for place in places if place is not None]
        with trace.running():
            if cheaper is None:
                results = structure.replay(trace.inputs, trace.numbers, outputs)
            residuals = form(cheaper.outputs if cheaper else results, weights)
            for residual in residuals:
                seed = tracer.placeholder(residual.shape, residual.dtype, residual.device)
                found = iter(pull_back([residual], weights, [seed], attach=False))
                passes.append((seed, [None if place is None else next(found) for place in places]))
        inputs = [*map(tracer.value_of, trace.inputs)]
        graph = tracer.tape.graph(inputs, [*map(tracer.value_of, residuals)])
        if first_data_size(graph):
            raise Mixing
        self.forward = Part(graph, graph.outputs, backend=backend)
        self.backwards: list[Backward | None] = []
        for residual, (seed, gradients) in zip(residuals, passes, strict=True):
            reached = [gradient for gradient in gradients if gradient is not None]
            if not (reached and residual.numel()):
                self.backwards.append(None)
                continue
            values = [*map(tracer.value_of, [residual, *reached])]
            graph = tracer.tape.graph([*inputs, tracer.value_of(seed)], values)
            rest = iter(graph.outputs[1:])
            spread = [None if gradient is None else next(rest) for gradient in gradients]
            moving = [graph.inputs[place] for place in places if place is not None]
            self.backwards.append(
                Backward(graph, graph.outputs[0], spread, moving, backend=backend)
            )


@lru_cache(_KEPT_PROGRAMS)
def programs_for(*arguments: Any, twins: int) -> Programs | None:
    """`Programs(*arguments)`, for this version of the registry of twins, if it can be traced."""
    try:
        # The rows of a loop's node could not be told apart, but those of its steps can.
        with exclusively(), unrolled():
            return Programs(*arguments)
    except Exception:
        # Eager mode has made these calls, so the fault is not the user's, and autograd serves.
        return None
