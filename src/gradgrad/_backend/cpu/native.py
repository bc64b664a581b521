"""The native back end on the CPU: its plans, and the memory that calls run in."""

import warnings
from collections.abc import Sequence
from functools import partial

import torch

from gradgrad._backend.codegen.listings import remembered
from gradgrad._backend.codegen.plans import InPyTorch, Plans, schedule_for
from gradgrad._backend.codegen.tensors import UnexpectedInput
from gradgrad._backend.cpu.assemble.plan import Bound, Listing, Plan, listing_of
from gradgrad._backend.cpu.machine.kernel import Kernel, Register, Specialised
from gradgrad._backend.cpu.processor import Processor, host
from gradgrad._backend.cpu.target import CpuTarget
from gradgrad._backend.explain import describe
from gradgrad._backend.program import Program
from gradgrad._backend.prune import first_data_size
from gradgrad._backend.replay import Replay
from gradgrad._backend.schedule.layout import Schedule
from gradgrad._backend.split import Split
from gradgrad._backend.windows import widened
from gradgrad._ir.graph import Graph
from gradgrad._ir.sizes import Estimate

# Fresh memory costs a page fault for every 4 kB, so calls hand their workspace on, up to this size.
_KEPT_BYTES = 512 << 20
_KEPT_SIZES = 64
_workspaces: list[tuple[torch.Tensor, int, int]] = []


def _new_plan(graph: Graph, typical: tuple[int, ...], target: CpuTarget) -> Plan:
    processor = target.processor

    def make() -> Listing:
        schedule = schedule_for(graph, typical, target)
        return listing_of(graph, schedule, processor, lambda body: native_program(body, processor))

    kinds = Listing, Specialised, Kernel, Register
    return Plan(remembered(graph, (typical, target), make, kinds), processor)


class Native:
    def __init__(self, graph: Graph, processor: Processor | None = None) -> None:
        self._graph, self._processor = graph, processor or host()
        self._plans = Plans(graph, partial(_new_plan, graph))
        self._bound: dict[tuple[tuple[int, ...], int], tuple[Plan, Bound]] = {}
        self._has_failed = False
        self._in_pytorch = InPyTorch(graph)

    def plan(self, sizes: tuple[int, ...], threads: int) -> Plan:
        return self._plans.plan(sizes, CpuTarget(self._processor, threads))

    def schedule(self, sizes: tuple[int, ...], threads: int) -> Schedule:
        return self._plans.schedule(sizes, CpuTarget(self._processor, threads))

    def _bind(self, sizes: tuple[int, ...], threads: int) -> tuple[Plan, Bound] | None:
        if self._has_failed:
            return None
        try:
            plan = self.plan(sizes, threads)
        except Exception as error:
            self._has_failed = True
            warnings.warn(
                f"gradgrad could not make native code ({error!r}), and runs PyTorch's kernels "
                "instead. The results are the same. This is a fault in gradgrad: please report it.",
                RuntimeWarning,
                stacklevel=1,
            )
            return None
        if (bound := plan.bind(sizes)) is None:
            return None
        if len(self._bound) >= _KEPT_SIZES:
            self._bound.clear()
        self._bound[sizes, threads] = plan, bound
        return plan, bound

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        threads = torch.get_num_threads()
        ready = self._bound.get((sizes, threads)) or self._bind(sizes, threads)
        if ready is None:
            return self._in_pytorch(inputs, sizes)
        plan, (_, table, shared, each) = ready
        needed = shared + each * threads
        try:
            workspace = _workspaces.pop()
        except IndexError:
            workspace = _new_workspace(needed)
        if workspace[2] < needed:
            workspace = _new_workspace(needed)
        try:
            return plan.run(inputs, sizes, table, workspace[1], workspace[1] + shared, threads)
        except UnexpectedInput:
            pass
        finally:
            if workspace[2] <= _KEPT_BYTES:
                _workspaces.append(workspace)
        return self._in_pytorch(inputs, sizes)

    def explain(self, sizes: tuple[int, ...]) -> str:
        schedule = self.schedule(sizes, torch.get_num_threads())
        return describe(schedule, Estimate(dict(zip(self._graph.sizes, sizes, strict=True))))


def _new_workspace(size: int) -> tuple[torch.Tensor, int, int]:
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory, memory.data_ptr(), size


def native_program(graph: Graph, processor: Processor | None = None) -> Program:
    if any("as_strided" in str(node.op) for node in graph.nodes):
        return Replay(graph)  # it reads memory as PyTorch's kernels lay it out
    if cut := first_data_size(graph):
        return Split(graph, cut, lambda part: native_program(part, processor))
    return Native(widened(graph), processor)
