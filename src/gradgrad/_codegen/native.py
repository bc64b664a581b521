"""The native back end: a plan for each range of sizes, and the memory that calls run in."""

from collections.abc import Sequence

import torch

from gradgrad._codegen.assemble.plan import Bound, Plan
from gradgrad._codegen.assemble.tensors import Surprise
from gradgrad._codegen.explain import describe
from gradgrad._codegen.graph import Graph
from gradgrad._codegen.machine.target import Target, host
from gradgrad._codegen.prune import has_data_sizes
from gradgrad._codegen.replay import Replay
from gradgrad._codegen.schedule.layout import make_schedule
from gradgrad._codegen.sizes import Estimate

# Fresh memory costs a page fault for every 4 kB, so calls hand their workspace on, up to this size.
_KEPT_BYTES = 512 << 20
_workspaces: list[tuple[torch.Tensor, int, int]] = []


def _typical(size: int) -> int:
    """The size for which a plan is tuned. It depends on `size` alone, and so do the bits."""
    if size <= 1024:
        return 1 << max(size - 1, 1).bit_length()
    return 4096 if size <= 4096 else 32768


class Native:
    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        self._graph, self._target = graph, target or host()
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._bound: dict[tuple[tuple[int, ...], int], tuple[Plan, Bound | None]] = {}
        self._replay: Replay | None = None

    def plan(self, sizes: tuple[int, ...], threads: int) -> Plan:
        graph, typical = self._graph, tuple(map(_typical, sizes))
        if (plan := self._plans.get((*typical, threads))) is None:
            estimate = Estimate(dict(zip(graph.sizes, typical, strict=True)))
            schedule = make_schedule(graph, estimate, self._target, threads)
            plan = Plan(
                graph, schedule, self._target, lambda body: native_or_replay(body, self._target)
            )
            self._plans[*typical, threads] = plan
        return plan

    def _bind(self, sizes: tuple[int, ...], threads: int) -> tuple[Plan, Bound | None]:
        if len(self._bound) >= 64:
            self._bound.clear()
        plan = self.plan(sizes, threads)
        self._bound[sizes, threads] = entry = plan, plan.bind(sizes)
        return entry

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        threads = torch.get_num_threads()
        plan, bound = self._bound.get((sizes, threads)) or self._bind(sizes, threads)
        if bound is None:
            return self._in_pytorch(inputs, sizes)
        _, table, shared, each = bound
        needed = shared + each * threads
        try:
            workspace = _workspaces.pop()
        except IndexError:
            workspace = _new_workspace(needed)
        if workspace[2] < needed:
            workspace = _new_workspace(needed)
        try:
            return plan.run(inputs, sizes, table, workspace[1], workspace[1] + shared, threads)
        except Surprise:
            pass
        finally:
            if workspace[2] <= _KEPT_BYTES:
                _workspaces.append(workspace)
        return self._in_pytorch(inputs, sizes)

    def _in_pytorch(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        """For empty arrays, sparse tensors and bad indices: PyTorch has the answer, or the error."""
        estimate = Estimate(dict(zip(self._graph.sizes, sizes, strict=True)))
        for i, (tensor, value) in enumerate(zip(inputs, self._graph.inputs, strict=True)):
            expected = (tuple(map(estimate, value.shape)), value.dtype, value.device)
            if (given := (tuple(tensor.shape), tensor.dtype, tensor.device)) != expected:
                raise ValueError(
                    f"input {i} has shape, dtype and device {given}, but the graph needs {expected}"
                )
        self._replay = self._replay or Replay(self._graph)
        return self._replay(inputs, sizes)

    def explain(self, sizes: tuple[int, ...]) -> str:
        schedule = self.plan(sizes, torch.get_num_threads()).schedule
        return describe(schedule, Estimate(dict(zip(self._graph.sizes, sizes, strict=True))))


def _new_workspace(size: int) -> tuple[torch.Tensor, int, int]:
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory, memory.data_ptr(), size


def native_or_replay(graph: Graph, target: Target | None = None) -> Native | Replay:
    """Native code, unless the graph reads memory by its strides or has sizes that depend on data."""
    if has_data_sizes(graph) or any("as_strided" in str(node.op) for node in graph.nodes):
        return Replay(graph)
    return Native(graph, target)
