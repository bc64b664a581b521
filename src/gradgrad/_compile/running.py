"""Compiled stages as nodes of autograd's graph. The derivative of each is another like it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.program import Fresh, Program
from gradgrad._backend.replay import Replay
from gradgrad._backend.source import Source
from gradgrad._compile.exclusive import exclusively
from gradgrad._ir.graph import Graph
from gradgrad._ir.location import user_location
from gradgrad._torch.interception import in_dispatch_mode, in_forward_mode
from gradgrad._torch.tracing import (
    autocast_is_on,
    graph_is_kept,
    is_batched,
    is_view,
    lean_apply,
    scaled,
    storage_id,
    version,
    versions,
    without_autocast,
)
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.stages import Stage
from gradgrad.errors import DerivativeError, StaleGraphError

Build = Callable[[Graph], Program]


class Step:
    """A stage, ready to run. Its results are the stage's, its draws, and then any gradients."""

    def __init__(self, stage: Stage, build: Build, symbols: dict[Any, int]) -> None:
        self.stage, self._build, self._symbols = stage, build, symbols
        self.attached = [
            i for i, y in enumerate(stage.outputs) if y is not None and y.requires_grad
        ]
        self.sources = [i for i, x in enumerate(stage.inputs) if x is not None and x.requires_grad]
        self.where = user_location()
        self.count = len(stage.results)
        self.kept = self.count + len(stage.draws())
        self.fused: list[int] | None = None  # The sources whose gradients it computes at once.
        self.linear = False  # Whether those may be scaled, to serve for any seed.
        self._gradients: Stage | None = None
        self._derivatives: dict[Any, tuple[Step, list[int]]] = {}

    def fuse(self, *, linear: bool) -> None:
        """Compute the gradients of the first attached output, a scalar, along with it."""
        self._gradients, reached = self.stage.derivative(
            self.attached[:1], self.sources, again=False, unit=True
        )
        self.fused, self.linear = [self.sources.index(i) for i in reached], linear

    @cached_property
    def graph(self) -> Graph:
        results, more = [*self.stage.results, *self.stage.draws()], self._gradients
        with exclusively():
            graph = self.stage.graph(
                results + (more.results if more else []), more.effects if more else ()
            )
        graph.sizes = self._symbols
        return graph

    @cached_property
    def program(self) -> Program:
        graph = self.graph
        self._constants = [storage_id(tensor) for tensor in graph.constants.values()]
        self._row_major = [value.order is None for value in graph.outputs]
        with exclusively():
            return self._build(graph)

    @cached_property
    def reads(self) -> list[int]:
        read = {*(v for node in self.graph.nodes for v in node.reads()), *self.graph.outputs}
        return [i for i, value in enumerate(self.graph.inputs) if value in read]

    def run(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """The results, each in memory of its own. Grad mode must be off."""
        if autocast_is_on():
            with without_autocast():
                return self.run(inputs, sizes)
        results = self.program(inputs, sizes)
        if type(results) is Fresh:
            return results
        results = list(results)
        taken = {*map(storage_id, inputs), *self._constants}
        for index, result in enumerate(results):
            memory = storage_id(result)
            if memory in taken:
                results[index] = result.clone()
            elif not result.is_contiguous() and (self._row_major[index] or 0 in result.stride()):
                results[index] = result.contiguous()
            elif is_view(result):
                results[index] = result.detach()
            taken.add(memory)
        return results

    def __call__(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """The results, attached to `inputs`. Grad mode must be on."""
        call = _Call(self, inputs, sizes)
        # An output may require grad for the sake of a leaf that the function made and dropped.
        _apply(call, *([inputs[i] for i in self.sources] or [torch.empty(0, requires_grad=True)]))
        results, call.results = call.results, []
        return results

    def derivative(self, seeded: tuple[int, ...], again: bool) -> "tuple[Step, list[int]]":
        """The step that pulls back seeds for the outputs `seeded`, and the sources it reaches."""
        if (seeded, again) not in self._derivatives:
            with exclusively():
                stage, reached = self.stage.derivative(seeded, self.sources, again=again)
                step = Step(stage, self._build, self._symbols)
                self._derivatives[seeded, again] = step, [self.sources.index(i) for i in reached]
        return self._derivatives[seeded, again]

    @cached_property
    def _sizes_fit(self) -> Callable[..., bool]:
        """A derivative may be traced after the guard was written, and assume more about sizes."""
        sizes, source = self.stage.session.recorder.shapes.sizes, Source(self._symbols)
        conditions = [
            c for c in sizes.conditions() if getattr(c, "free_symbols", set()) <= {*self._symbols}
        ]
        pinned = [f"{s} == {source.text(sizes.resolved(s))}" for s in self._symbols]
        source.lines.append(
            f"return {' and '.join(['True', *map(source.text, conditions), *pinned])}"
        )
        return source.function("sizes")

    def pull_back(
        self, call: "_Call", seeds: Sequence[Tensor | None]
    ) -> tuple[Sequence[Tensor], list[int]]:
        given = [seed for seed in seeds if seed is not None]
        seeded = tuple(i for i, seed in zip(self.attached, seeds, strict=True) if seed is not None)
        again = torch.is_grad_enabled()
        try:
            step, reached = self.derivative(seeded, again)
        except Untraceable as refusal:
            raise DerivativeError(
                f"The compiled function first called at {self.where} lacks this derivative: "
                f"{refusal}"
            ) from refusal.__cause__
        if not reached:
            return [], []
        if not step._sizes_fit(call.sizes):
            raise DerivativeError(
                "this derivative of a compiled function holds only for the sizes that it was "
                "traced with. Compile the function once for each size."
            )
        if any(
            version(call.inputs[i]) != call.versions[i]
            for i in step.reads
            if i < len(call.versions)
        ):
            raise StaleGraphError(
                f"A tensor that the compiled function first called at {self.where} read has since "
                "been modified by an inplace operation, such as optimizer.step(). Call backward() "
                "first, or call the function again."
            )
        inputs = [*call.inputs, *given]
        if any(map(_is_unusual, given)):
            if again:
                raise DerivativeError(
                    "a batched or forward-mode derivative of a compiled function's output cannot "
                    "be differentiated again. Take it inside the compiled function."
                )
            return Replay(step.graph)(inputs, call.sizes)[: step.count], reached
        if again and step.attached:
            return step(inputs, call.sizes)[: step.count], reached
        with torch.no_grad():
            return step.run(inputs, call.sizes)[: step.count], reached


def _is_unusual(seed: Tensor) -> bool:
    """Whether `seed` is more than its data, so that only PyTorch's own operators can handle it."""
    if type(seed) is not Tensor and not isinstance(seed, torch.nn.Parameter):
        return True
    dual = in_forward_mode() and torch.autograd.forward_ad.unpack_dual(seed).tangent is not None
    return dual or is_batched(seed) or seed.layout is not torch.strided


class _Call:
    __slots__ = ("gradients", "inputs", "pending", "results", "sizes", "step", "versions")
    gradients: Sequence[Tensor] | None
    pending: set[int]
    results: list[Tensor]
    versions: list[int]

    def __init__(self, step: Step, inputs: list[Tensor], sizes: tuple[int, ...]) -> None:
        self.step, self.inputs, self.sizes = step, inputs, sizes


class CompiledStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *sources: Tensor) -> Any:
        step, inputs = call.step, call.inputs
        results = call.results = step.run(inputs, call.sizes)
        call.versions = versions(inputs)
        call.inputs = inputs + results[step.count : step.kept]
        call.gradients = results[step.kept :]
        ctx.call, ctx.where = call, step.where
        ctx.set_materialize_grads(False)
        if len(step.attached) == 1:
            return results[step.attached[0]]
        call.pending = set(range(len(step.attached)))
        return tuple(results[i] for i in step.attached)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        call, seed = ctx.call, seeds[0]
        if call is None:
            raise StaleGraphError(
                "Trying to backward through the graph a second time: an earlier pass has freed "
                f"what the compiled function first called at {ctx.where} saved. Call it again "
                "on every step, or give the first pass retain_graph=True."
            )
        step, kept = call.step, graph_is_kept()
        gradients: Any = None
        alone = len(seeds) == 1 or all(s is None for s in seeds[1:])
        if seed is not None and alone and step.fused is not None and not torch.is_grad_enabled():
            gradients, reached = _scaled(call, seed, kept), step.fused
        if gradients is None and any(seed is not None for seed in seeds):
            gradients, reached = step.pull_back(call, seeds)
        # As in eager mode, a pass frees only what belongs to the outputs that it went through.
        if len(seeds) > 1 and not kept:
            call.pending -= {i for i, seed in enumerate(seeds) if seed is not None}
        if not kept and (len(seeds) == 1 or not call.pending):
            ctx.call = None
        returned: list[Tensor | None] = [None] * (1 + (len(step.sources) or 1))
        if gradients:
            for position, gradient in zip(reached, gradients, strict=True):
                returned[1 + position] = gradient
        return tuple(returned)


def _scaled(call: _Call, seed: Tensor, kept: bool) -> Sequence[Tensor] | None:
    """The gradients that were computed with the output, for `seed`. `None` if they do not serve."""
    gradients, linear = call.gradients, call.step.linear
    if not gradients:
        return gradients
    if not seed.is_cpu or in_dispatch_mode() or _is_unusual(seed):
        if not linear:
            return None
        seed = seed.reshape(())
        return [g * seed for g in gradients] if _is_unusual(seed) else scaled(gradients, seed)
    factor = seed.item()
    if factor == 1 and not kept:
        call.gradients = None  # Autograd may add to them in place.
        return gradients
    return scaled(gradients, factor) if linear or factor == 1 else None


_apply = lean_apply(CompiledStep)
