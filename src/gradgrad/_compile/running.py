"""Compiled stages as nodes of autograd's graph. The derivative of each is another like it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._backend.program import Fresh, Program
from gradgrad._backend.source import Source
from gradgrad._compile.replays import Replay, pull_back_by_replay, pullback_of
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.walk import leaves_below
from gradgrad._ir.graph import Graph, is_random
from gradgrad._ir.location import user_location
from gradgrad._torch.interception import in_dispatch_mode, in_forward_mode
from gradgrad._torch.parallel import after_backward
from gradgrad._torch.tracing import (
    autocast_is_on,
    graph_is_kept,
    is_batched,
    is_view,
    lean_apply,
    scaled,
    set_grad_enabled,
    storage_id,
    without_autocast,
)
from gradgrad._torch.tracing import versions as versions_of
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.stages import TracedStage
from gradgrad.errors import StaleGraphError

Build = Callable[[Graph], Program]


class CompiledStage:
    """A stage, ready to run. Its results are the stage's, and then any gradients.

    `replay` computes the same in eager mode, for the derivatives that no program can give.
    """

    def __init__(
        self, stage: TracedStage, build: Build, symbols: dict[Any, int], replay: Replay
    ) -> None:
        if any(is_random(node) for node in stage.effects):
            raise Untraceable("draws at random in a backward pass")
        self.stage, self._build, self._symbols, self.replay = stage, build, symbols, replay
        self.attached = [
            i for i, y in enumerate(stage.outputs) if y is not None and y.requires_grad
        ]
        self.sources = [i for i, x in enumerate(stage.inputs) if x is not None and x.requires_grad]
        # For each attached output, the sources that autograd's own graph would lead to from it.
        inputs, outputs = (
            [tensors[i] for i in places]
            for tensors, places in ((stage.inputs, self.sources), (stage.outputs, self.attached))
        )
        self.reach = leaves_below(outputs, inputs)
        self.whole = [*range(len(outputs))], sorted(frozenset().union(*self.reach))
        self.where = user_location()
        self.count = len(stage.results)
        self.fused: list[int] | None = None  # The sources whose gradients it computes at once.
        self.loss = 0  # Those are of this one of the attached outputs.
        self.linear = False  # Whether they may be scaled, to serve for any seed.
        self._gradients: TracedStage | None = None
        self._derivatives: dict[Any, tuple[CompiledStage, list[int]] | None] = {}

    def fuse(self, output: int, *, linear: bool) -> None:
        """Compute the gradients of `output`, a scalar, along with it."""
        self._gradients, reached = self.stage.derivative(
            [output], self.sources, again=False, unit=True
        )
        if any(is_random(node) for node in self._gradients.effects):
            raise Untraceable("draws at random in a backward pass")
        self.fused, self.linear = [self.sources.index(i) for i in reached], linear
        self.loss = self.attached.index(output)

    @cached_property
    def graph(self) -> Graph:
        results, more = self.stage.results, self._gradients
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

    def derivative(
        self, seeded: tuple[int, ...], again: bool
    ) -> "tuple[CompiledStage, list[int]] | None":
        """The step that pulls back seeds for the outputs `seeded`, and the sources it reaches."""
        if (seeded, again) not in self._derivatives:
            with exclusively():
                try:
                    stage, reached = self.stage.derivative(seeded, self.sources, again=again)
                    replay = pullback_of(self.replay, seeded, reached)
                    step = CompiledStage(stage, self._build, self._symbols, replay)
                    made = step, [self.sources.index(i) for i in reached]
                except Exception:  # Eager mode has the derivative, or the error for its lack.
                    made = None
                self._derivatives[seeded, again] = made
        return self._derivatives[seeded, again]

    @cached_property
    def _sizes_fit(self) -> Callable[..., bool]:
        """A derivative may be traced after its function, and assume more about sizes."""
        sizes, source = self.stage.tracer.shapes.sizes, Source(self._symbols)
        conditions = [
            c for c in sizes.conditions() if getattr(c, "free_symbols", set()) <= {*self._symbols}
        ]
        pinned = [f"{s} == {source.text(sizes.resolved(s))}" for s in self._symbols]
        source.lines.append(
            f"return {' and '.join(['True', *map(source.text, conditions), *pinned])}"
        )
        return source.function("sizes")

    def pull_back(
        self, run: "Run", seeds: Sequence[Tensor | None]
    ) -> tuple[Sequence[Tensor | None], Sequence[int]]:
        """Gradients, and which of the sources they belong to."""
        given = [seed for seed in seeds if seed is not None]
        seeded = tuple(i for i, seed in zip(self.attached, seeds, strict=True) if seed is not None)
        again = torch.is_grad_enabled()
        if run.borrowed is None:
            changed = [a != b for a, b in zip(versions_of(run.sources), run.versions, strict=True)]
        elif versions_of(run.inputs) == run.borrowed:
            changed = [False] * len(run.sources)
            run.inputs, run.borrowed = [x.detach().clone() for x in run.inputs], None
            run.versions = versions_of(run.sources)
        else:
            raise StaleGraphError(
                f"A tensor that the code first compiled at {self.where} read has since been "
                "modified by an inplace operation, such as optimizer.step(). Call backward() "
                "first, or run the code again."
            )
        found = None
        if not any(changed) and not any(map(_is_unusual, given)):
            found = self.derivative(seeded, again)
        if found is None or not found[0]._sizes_fit(run.sizes):
            sources = dict(zip(self.sources, zip(run.sources, changed, strict=True), strict=True))
            replay = lambda inputs: self.replay(inputs, run.numbers)  # noqa: E731
            gradients = pull_back_by_replay(replay, run.inputs, sources, seeded, given)
            return gradients, range(len(self.sources))
        step, reached = found
        if not reached:
            return [], []
        if again and step.attached:
            inputs = [*run.inputs, *(seed.detach().clone() for seed in given)]
            return Run(
                step, inputs, [*run.sources, *given], run.sizes, run.numbers
            ).attach(), reached
        with torch.no_grad():
            return step.run([*run.inputs, *given], run.sizes), reached


def _is_unusual(seed: Tensor) -> bool:
    """Whether `seed` is more than its data, so that only PyTorch's own operators can handle it."""
    if type(seed) is not Tensor and not isinstance(seed, torch.nn.Parameter):
        return True
    dual = in_forward_mode() and torch.autograd.forward_ad.unpack_dual(seed).tangent is not None
    return dual or is_batched(seed) or seed.layout is not torch.strided


class Run:
    """One run of `step` on `inputs`. Its gradients go to `sources`, one for each of the step's."""

    __slots__ = (
        *("frees", "gradients", "inputs", "numbers", "pending", "sizes", "sources"),
        *("borrowed", "step", "versions"),
    )
    gradients: Sequence[Tensor] | None
    pending: set[int]

    def __init__(
        self,
        step: CompiledStage,
        inputs: list[Tensor],
        sources: list[Tensor],
        sizes: tuple[int, ...],
        numbers: Sequence[Any],
        versions: list[int] | None = None,
    ) -> None:
        self.step, self.inputs, self.sources = step, inputs, sources
        self.sizes, self.numbers = sizes, numbers
        self.versions = versions_of(sources) if versions is None else versions
        self.borrowed: list[int] | None = None  # The inputs' versions, if they are no copies.
        # For an attached output, the others whose history a backward pass from it frees too.
        self.frees: dict[int, set[int]] = {}

    def free(self, seeded: Sequence[int]) -> None:
        self.pending.difference_update(*(self.frees.get(output, ()) for output in seeded))
        if not self.pending:
            self.inputs, self.sources, self.gradients = [], [], None

    def attach(self) -> list[Tensor]:
        """The results, attached to the sources. Grad mode must be on."""
        step, sources = self.step, self.sources
        try:
            set_grad_enabled(False)
            results = step.run(self.inputs, self.sizes)
        finally:
            set_grad_enabled(True)
        self.gradients, self.pending = results[step.count :], set(step.whole[0])
        # Autograd calls every node that it can reach, and gives a custom Function zeros. So an
        # output must not lead to the user's nodes by way of its siblings.
        foreign = {i for i, x in enumerate(sources) if _has_users_nodes(x.grad_fn)}
        parts = [step.whole]
        if foreign and len(step.reach) > 1:
            groups = defaultdict(list)
            for output, below in enumerate(step.reach):
                groups[below & foreign].append(output)
            parts = [(g, sorted({i for o in g for i in step.reach[o]})) for g in groups.values()]
        for outputs, reached in parts:
            tensors = tuple([results[step.attached[output]] for output in outputs])
            part = _OutputGroup(self, tensors, outputs, reached, not foreign.isdisjoint(reached))
            # An output may require grad for the sake of a leaf that was made and dropped.
            _apply(part, *([sources[i] for i in reached] or [torch.empty(0, requires_grad=True)]))
        return results[: step.count]


def _has_users_nodes(node: Any) -> bool:
    return node is not None and getattr(node, "has_users_nodes", True)


class _OutputGroup(NamedTuple):
    """Some attached outputs of a run, and their sources, by their places in its lists."""

    run: Run
    tensors: tuple[Tensor, ...]
    outputs: list[int]
    sources: list[int]
    has_users_nodes: bool


class ProgramNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: _OutputGroup, *sources: Tensor) -> Any:
        ctx.run, tensors, ctx.outputs, ctx.sources, ctx.has_users_nodes = part
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        run, step = ctx.run, ctx.run.step
        seeds = {i: seed for i, seed in zip(ctx.outputs, given, strict=True) if seed is not None}
        if not seeds:
            return (None,) * len(ctx.needs_input_grad)
        if not run.pending:
            raise StaleGraphError(
                "Trying to backward through the graph a second time: an earlier pass has freed "
                f"what the code that was first compiled at {step.where} saved. Run it again "
                "on every step, or give the first pass retain_graph=True."
            )
        kept, gradients = graph_is_kept(), None
        if step.fused is not None and len(seeds) == 1 and step.loss in seeds:
            current = run.borrowed is not None or versions_of(run.sources) == run.versions
            if current and not torch.is_grad_enabled():
                gradients, reached = _scaled(run, seeds[step.loss], kept), step.fused
        if gradients is None:
            gradients, reached = step.pull_back(run, [*map(seeds.get, step.whole[0])])
        # As in eager mode, a pass frees only what belongs to the outputs that it went through.
        if not kept:
            run.pending.difference_update(seeds)
            if run.frees:
                # Another node of this run may yet have its turn in the same pass.
                after_backward(partial(run.free, [*seeds]))
            run.free(())
        found = dict(zip(reached, gradients, strict=False))
        return None, *([*map(found.get, ctx.sources)] or [None])


def _scaled(run: Run, seed: Any, kept: bool) -> Sequence[Tensor] | None:
    """The gradients that were computed with the output, for `seed`. `None` if they do not serve."""
    gradients, linear = run.gradients, run.step.linear
    if not gradients:
        return gradients
    if not seed.is_cpu or in_dispatch_mode() or _is_unusual(seed):
        if not linear:
            return None
        seed = seed.reshape(())
        if _is_unusual(seed) or any(g.device != seed.device for g in gradients):
            return [g * seed.to(g.device) for g in gradients]
        return scaled(gradients, seed)
    factor = seed.item()
    if factor == 1 and not kept:
        run.gradients = None  # Autograd may add to them in place.
        return gradients
    return scaled(gradients, factor) if linear or factor == 1 else None


_apply = lean_apply(ProgramNode)
