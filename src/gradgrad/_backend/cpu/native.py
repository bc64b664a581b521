"""The native back end on the CPU: its plans, and the memory that calls run in."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gradgrad._backend.codegen.listings import remembered
from gradgrad._backend.codegen.plans import InPyTorch, Plans, schedule_for
from gradgrad._backend.codegen.tensors import UnexpectedInput, is_dense
from gradgrad._backend.cpu.assemble.plan import Bound, Listing, Plan, listing_of
from gradgrad._backend.cpu.gaussians import with_wide_gaussians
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
from gradgrad._ir.graph import Graph, Value
from gradgrad._ir.sizes import Estimate
from gradgrad._torch.tracing import TensorGuards

# Fresh memory costs a page fault for every 4 kB, so calls hand their workspace on, up to this size.
_KEPT_BYTES = 512 << 20
_KEPT_SIZES = 64
_PLAIN, _address = (torch.Tensor, torch.nn.Parameter), torch.Tensor.data_ptr
_workspaces: list[tuple[torch.Tensor, int, int]] = []


def _new_plan(graph: Graph, typical: tuple[int, ...], target: CpuTarget) -> Plan:
    processor = target.processor

    def make() -> Listing:
        schedule = schedule_for(graph, typical, target)
        return listing_of(graph, schedule, processor, lambda body: native_program(body, processor))

    kinds = Listing, Specialised, Kernel, Register
    return Plan(remembered(graph, (typical, target), make, kinds), processor)


class _KnownInputs:
    """Layouts that a plan has checked once. One call into C++ then vouches for all its inputs."""

    def __init__(self) -> None:
        self._guards: Any = None
        self._misses = 0

    def match(self, inputs: Sequence[torch.Tensor]) -> bool:
        guards = self._guards
        # The guards do not see that a tensor's memory has been freed.
        return guards is not None and guards.check(*inputs) and all(map(_address, inputs))

    def learn(self, inputs: Sequence[torch.Tensor], values: Sequence[Value]) -> None:
        """Sizes may never come again, and layouts may alternate, so it learns ever more rarely."""
        self._misses += 1
        if self._misses.bit_count() > 1 or self._misses == 1 or not (TensorGuards and inputs):
            return
        for x, value in zip(inputs, values, strict=True):
            is_plain = type(x) in _PLAIN and x.layout is torch.strided and x.is_cpu
            if not (is_plain and is_dense(x.permute(value.order) if value.order else x)):
                return
        self._guards = TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)


_Ready = tuple[Plan, Bound, _KnownInputs]


class Native:
    def __init__(self, graph: Graph, processor: Processor | None = None) -> None:
        self._graph, self._processor = graph, processor or host()
        self._plans = Plans(graph, partial(_new_plan, graph))
        self._bound: dict[tuple[tuple[int, ...], int], _Ready] = {}
        self._has_failed = False
        self._in_pytorch = InPyTorch(graph)

    def plan(self, sizes: tuple[int, ...], threads: int) -> Plan:
        return self._plans.plan(sizes, CpuTarget(self._processor, threads))

    def schedule(self, sizes: tuple[int, ...], threads: int) -> Schedule:
        return self._plans.schedule(sizes, CpuTarget(self._processor, threads))

    def _bind(self, sizes: tuple[int, ...], threads: int) -> _Ready | None:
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
        ready = self._bound[sizes, threads] = plan, bound, _KnownInputs()
        return ready

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        threads = torch.get_num_threads()
        ready = self._bound.get((sizes, threads)) or self._bind(sizes, threads)
        if ready is None:
            return self._in_pytorch(inputs, sizes)
        plan, (_, table, shared, each), known = ready
        needed = shared + each * threads
        try:
            workspace = _workspaces.pop()
        except IndexError:
            workspace = _new_workspace(needed)
        if workspace[2] < needed:
            workspace = _new_workspace(needed)
        try:
            start, are_dense = workspace[1], known.match(inputs)
            results = plan.run(inputs, sizes, table, start, start + shared, threads, are_dense)
            if not are_dense:
                known.learn(inputs, self._graph.inputs)
            return results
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
    if (processor or host()).is_slow_on_subnormals:
        graph = with_wide_gaussians(graph)
    return Native(widened(graph), processor)
