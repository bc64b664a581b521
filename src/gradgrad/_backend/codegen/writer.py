"""A schedule as one Python function: launches of native regions, with PyTorch's calls between."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from gradgrad._backend.codegen.storage import Buffer, Home, laid_out, tile_layout, whole_lines
from gradgrad._backend.codegen.tensors import Held, Tensors, held_for
from gradgrad._backend.program import Fresh, Program
from gradgrad._backend.replay import call_line
from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._backend.schedule.steps import touched
from gradgrad._backend.source import Code, Source
from gradgrad._ir.graph import Graph, Size
from gradgrad._ir.primitives import Call, Given, Number, Op
from gradgrad._ir.sizes import canonical
from gradgrad._torch.sizes import ceil_div


class PlanWriter(ABC):
    """A target calls `place` and then `write`, and gives the lines that launch its regions."""

    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        device: torch.device,
        build: Callable[[Graph], Program],
    ) -> None:
        self.schedule, self.source, self._build = schedule, Source(graph.sizes), build
        lowered = schedule.lowered
        self._outputs = list(zip(lowered.outputs, graph.outputs, strict=True))
        calls = [stage for stage in schedule.stages if isinstance(stage, Call)]
        operands = [(view, value) for call in calls for value, view in call.operands.items()]
        held: dict[Op, Held] = {}
        for view, value in self._outputs + operands:
            if not isinstance(view.base, Given | Number):
                held.setdefault(view.base, held_for(view, value))
        self.tensors = Tensors(self.source, held, device)
        self.tensors.names.update(
            {op: self.source.name_of(t) for op, t in lowered.constants.items()}
        )
        self.uses = {stage: _uses(stage) for stage in schedule.stages}
        self.arrays: dict[Op, Home] = {}
        self.spills: dict[Op, Home] = {}

    @abstractmethod
    def launch(self, stages: Sequence[Stage]) -> None:
        """Add the lines that run these regions, between which PyTorch has nothing to do."""

    def place(self, times: Sequence[int]) -> list[Buffer]:
        """Find a home for all that outlives its region, and give the buffers of the workspace.

        `times` says when each stage runs. Stages with the same time may run side by side.
        """
        timed = list(zip(self.schedule.stages, times, strict=True))
        in_time_order = sorted(timed, key=lambda pair: pair[1])
        last_use = {op: time for stage, time in in_time_order for op in self.uses[stage]}
        buffers = []

        def shared(size: Size, op: Op, first: int) -> Buffer:
            buffers.append(Buffer(size, first, last_use[op]))
            return buffers[-1]

        for stage, time in timed:
            if isinstance(stage, Call):
                continue
            for op in self.uses[stage]:
                if op not in self.arrays and (isinstance(op, Given) or op in stage.arrays):
                    held = self.tensors.held.get(op)
                    layout = held.layout if held else range(len(op.shape))
                    size, strides = laid_out(op.shape, layout, op.dtype.itemsize)
                    buffer = None if held or isinstance(op, Given) else shared(size, op, time)
                    self.arrays[op] = Home(buffer, strides, is_shared=True)
                if op in stage.spilled:
                    size, strides = tile_layout(op, self.schedule, stage.tile)
                    size, tiles = whole_lines(size), stage.groups * ceil_div(stage.rows, stage.tile)
                    self.spills[op] = Home(
                        shared(canonical(size * tiles), op, time), strides, True, size
                    )
        return buffers

    def write(self) -> None:
        source, tensors, stages = self.source, self.tensors, self.schedule.stages
        inputs = [view.base for view in self.schedule.lowered.inputs]
        source.lines.append(f"{source.text(list(map(tensors.name, inputs)))} = inputs")
        for op in filter(self.arrays.__contains__, inputs):
            tensors.memory(op)
        returned = {view.base for view, _ in self._outputs}
        last_user = {op: stage for stage in stages for op in self.uses[stage]}
        for call, run in groupby(stages, lambda stage: stage if isinstance(stage, Call) else None):
            part = list(run)
            if not isinstance(call, Call):
                self.launch([stage for stage in part if isinstance(stage, Stage)])
            else:
                self._call(call)
            for stage in part:
                for op in self.uses[stage]:
                    if last_user[op] is stage and op not in returned:
                        tensors.release(op)
        results = [tensors.shown(view, value, in_order=True) for view, value in self._outputs]
        made = {tensors.name(op) for op in tensors.held}
        is_fresh = made.issuperset(results) and len(set(results)) == len(results)
        text = source.call(Fresh, [results], {}) if is_fresh else source.text(results)
        source.lines.append(f"return {text}")

    def _call(self, call: Call) -> None:
        # A view of memory, such as one in another dtype, depends on its operand's strides.
        in_order = getattr(call.node.op, "is_view", False)
        operands = {v: self.tensors.shown(view, v, in_order) for v, view in call.operands.items()}
        targets = [self.tensors.name(op) if op else Code("_") for op in call.results]
        self.source.lines.append(
            call_line(self.source, call.node, operands.__getitem__, targets, self._build)
        )


def _uses(stage: Stage | Call) -> Sequence[Op]:
    if isinstance(stage, Call):
        return list(dict.fromkeys(view.base for view in stage.operands.values()))
    return list(dict.fromkeys(op for step in stage.steps for op in touched(step)))
