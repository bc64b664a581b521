"""Runs of compiled stages as nodes of autograd's graph. The derivative of one is another run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._compile.replays import Input, contents, pull_back_by_replay
from gradgrad._compile.stages import CompiledStage, WrongProgram
from gradgrad._record.snapshots import Snapshot
from gradgrad._torch.interception import in_dispatch_mode, in_forward_mode, without_function_modes
from gradgrad._torch.parallel import after_backward
from gradgrad._torch.tracing import graph_is_kept, is_batched, lean_apply, scaled, set_grad_enabled
from gradgrad.errors import StaleGraphError


class Run:
    """One run of `stage` on `inputs`."""

    __slots__ = (
        *("frees", "gradients", "inputs", "numbers"),
        *("pending", "sizes", "sources", "stage"),
    )
    gradients: Sequence[Tensor] | None  # Those that were computed along with the loss.
    sources: Sequence[Tensor]  # The tensors that take the gradients, once it is attached.
    pending: set[int]  # The attached outputs whose history no backward pass has freed.

    def __init__(
        self,
        stage: CompiledStage,
        inputs: Sequence[Input],
        sizes: tuple[int, ...],
        numbers: Sequence[Any],
    ) -> None:
        self.stage, self.inputs, self.sizes, self.numbers = stage, inputs, sizes, numbers
        # For an attached output, the others whose history a backward pass from it frees too.
        self.frees: Mapping[int, set[int]] = {}

    def execute(self, data: list[Tensor]) -> list[Tensor]:
        """The outputs, with no history. `data` has the contents of the inputs."""
        stage, grad = self.stage, torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            results = stage.run(data, self.sizes, self.numbers)
        finally:
            set_grad_enabled(grad)
        self.gradients = results[stage.count :]
        return results[: stage.count]

    def attach(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Give `outputs` a history that leads to `sources`. Grad mode must be on."""
        stage = self.stage
        self.sources, self.pending = sources, set(stage.whole[0])
        # Autograd calls every node that it can reach, and gives a custom Function zeros. So an
        # output must not lead to the user's nodes by way of its siblings.
        foreign = {i for i, x in enumerate(sources) if _has_users_nodes(x.grad_fn)}
        parts = [stage.whole]
        if foreign and len(stage.reach) > 1:
            groups = defaultdict(list)
            for output, below in enumerate(stage.reach):
                groups[below & foreign].append(output)
            parts = [(g, sorted({i for o in g for i in stage.reach[o]})) for g in groups.values()]
        for members, reached in parts:
            tensors = tuple([outputs[stage.attached[output]] for output in members])
            part = _OutputGroup(self, tensors, members, reached, not foreign.isdisjoint(reached))
            # An output may require grad for the sake of a leaf that was made and dropped.
            _apply(part, *([sources[i] for i in reached] or [torch.empty(0, requires_grad=True)]))

    def is_current(self) -> bool:
        """Whether eager mode's backward pass would work with the values that this run read."""
        with without_function_modes():
            changed = [x for x in self.inputs if type(x) is Snapshot and not x.holds(True)]
            return not any(
                x.is_overwritten() or (x.layout.requires_grad and x.is_stale()) for x in changed
            )

    def pull_back(self, seeds: dict[int, Tensor], keeps: bool) -> dict[int, Tensor | None]:
        """From seeds for some attached outputs to gradients, by their places among the sources."""
        stage, again, is_current = self.stage, torch.is_grad_enabled(), self.is_current()
        if is_current and not again and stage.fused is not None and [*seeds] == [stage.loss]:
            gradients = self._scaled(seeds[stage.loss], keeps)
            if gradients is not None:
                return dict(zip(stage.fused, gradients, strict=True))
        seeds = {stage.attached[output]: seed for output, seed in seeds.items()}
        if is_current and not any(map(_is_unusual, seeds.values())):
            found = stage.derivative(tuple(seeds), again)
            if found is not None and found[0].sizes_fit(self.sizes):
                with suppress(WrongProgram):
                    gradients = self._derived(found[0], [*seeds.values()]) if found[1] else []
                    return dict(zip(found[1], gradients, strict=True))
        sources = dict(zip(stage.sources, self.sources, strict=True))
        replay = lambda inputs: stage.replay(inputs, self.numbers)  # noqa: E731
        return dict(enumerate(pull_back_by_replay(replay, self.inputs, sources, seeds)))

    def _derived(self, derivative: CompiledStage, seeds: list[Tensor]) -> list[Tensor]:
        attaches = torch.is_grad_enabled() and derivative.attached
        given = [seed.detach().clone() for seed in seeds] if attaches else seeds
        run = Run(derivative, [*self.inputs, *given], self.sizes, self.numbers)
        with without_function_modes():
            data = [*map(contents, run.inputs)]
        gradients = run.execute(data)
        if attaches:
            run.attach(gradients, [*self.sources, *seeds])
        return gradients

    def _scaled(self, seed: Tensor, keeps: bool) -> Sequence[Tensor] | None:
        """The gradients that came with the loss, for `seed`. `None` if they do not serve."""
        gradients, linear = self.gradients, self.stage.linear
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
        if factor == 1 and not keeps:
            self.gradients = None  # Autograd may add to them in place.
            return gradients
        return scaled(gradients, factor) if linear or factor == 1 else None

    def free(self, seeded: Sequence[int]) -> None:
        self.pending.difference_update(*(self.frees.get(output, ()) for output in seeded))
        if not self.pending:
            self.inputs, self.sources, self.gradients = (), (), None


def _is_unusual(seed: Tensor) -> bool:
    """Whether `seed` is more than its data, so that only PyTorch's own operators can handle it."""
    if type(seed) is not Tensor and not isinstance(seed, torch.nn.Parameter):
        return True
    dual = in_forward_mode() and torch.autograd.forward_ad.unpack_dual(seed).tangent is not None
    return dual or is_batched(seed) or seed.layout is not torch.strided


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
        run = ctx.run
        seeds = {i: seed for i, seed in zip(ctx.outputs, given, strict=True) if seed is not None}
        if not seeds:
            return (None,) * len(ctx.needs_input_grad)
        if not run.pending:
            raise StaleGraphError(
                "Trying to backward through the graph a second time: an earlier pass has freed "
                f"what the code that was first compiled at {run.stage.where} saved. Run it again "
                "on every step, or give the first pass retain_graph=True."
            )
        found = run.pull_back(seeds, keeps := graph_is_kept())
        # As in eager mode, a pass frees only what belongs to the outputs that it went through.
        if not keeps:
            run.pending.difference_update(seeds)
            if run.frees:
                # Another node of this run may yet have its turn in the same pass.
                after_backward(partial(run.free, [*seeds]))
            run.free(())
        return None, *([*map(found.get, ctx.sources)] or [None])


_apply = lean_apply(ProgramNode)
