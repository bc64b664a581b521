"""The native back end: a plan for each range of sizes, and the memory that calls run in."""

import warnings
from collections.abc import Sequence

import torch

from gradgrad._backend.cpu.assemble.plan import Bound, Listing, Plan, listing_of
from gradgrad._backend.cpu.assemble.tensors import UnexpectedInput
from gradgrad._backend.cpu.listings import remembered
from gradgrad._backend.explain import describe
from gradgrad._backend.program import Program
from gradgrad._backend.prune import first_data_size
from gradgrad._backend.replay import Replay
from gradgrad._backend.schedule.layout import Schedule, make_schedule
from gradgrad._backend.split import Split
from gradgrad._backend.target import Target, host
from gradgrad._backend.windows import widened
from gradgrad._effects.exclusive import exclusively
from gradgrad._ir.graph import Graph
from gradgrad._ir.sizes import Estimate

# Fresh memory costs a page fault for every 4 kB, so calls hand their workspace on, up to this size.
_KEPT_BYTES = 512 << 20
_KEPT_SIZES = 64
_workspaces: list[tuple[torch.Tensor, int, int]] = []


def _typical(size: int) -> int:
    """The size for which a plan is tuned."""
    if size <= 1024:
        return 1 << max(size - 1, 1).bit_length()
    return 4096 if size <= 4096 else 32768


def _is_near(tuned: Sequence[int], typical: Sequence[int]) -> bool:
    return all(max(a, b) <= 4 * min(a, b) for a, b in zip(tuned, typical, strict=False))


class Native:
    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        self._graph, self._target = graph, target or host()
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._bound: dict[tuple[tuple[int, ...], int], tuple[Plan, Bound]] = {}
        self._has_failed = False
        self._replay: Replay | None = None

    def _tuned_for(self, sizes: tuple[int, ...], threads: int) -> tuple[int, ...]:
        typical = tuple(map(_typical, sizes))
        if len(sizes) <= 1:
            return typical
        # Several sizes that vary together would cross into a new mix of classes for long.
        near = (key[:-1] for key in self._plans if key[-1] == threads and _is_near(key, typical))
        return next(near, typical)

    def plan(self, sizes: tuple[int, ...], threads: int) -> Plan:
        typical = self._tuned_for(sizes, threads)
        if (key := (*typical, threads)) not in self._plans:
            with exclusively():
                self._plans[key] = self._plans.get(key) or self._new_plan(typical, threads)
        return self._plans[key]

    def schedule(self, sizes: tuple[int, ...], threads: int) -> Schedule:
        """That of the plan for these sizes, made again: a plan from the cache has none."""
        with exclusively():
            return self._schedule(self._tuned_for(sizes, threads), threads)

    def _schedule(self, typical: tuple[int, ...], threads: int) -> Schedule:
        estimate = Estimate(dict(zip(self._graph.sizes, typical, strict=True)))
        return make_schedule(self._graph, estimate, self._target, threads)

    def _new_plan(self, typical: tuple[int, ...], threads: int) -> Plan:
        graph, target = self._graph, self._target

        def make() -> Listing:
            schedule = self._schedule(typical, threads)
            return listing_of(graph, schedule, target, lambda body: native_program(body, target))

        return Plan(remembered(graph, (typical, threads, target), make), target)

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

    def _in_pytorch(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        """For empty arrays, sparse tensors and bad indices: PyTorch has the answer or error."""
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
        schedule = self.schedule(sizes, torch.get_num_threads())
        return describe(schedule, Estimate(dict(zip(self._graph.sizes, sizes, strict=True))))


def _new_workspace(size: int) -> tuple[torch.Tensor, int, int]:
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    return memory, memory.data_ptr(), size


def native_program(graph: Graph, target: Target | None = None) -> Program:
    if any("as_strided" in str(node.op) for node in graph.nodes):
        return Replay(graph)  # it reads memory as PyTorch's kernels lay it out
    if cut := first_data_size(graph):
        return Split(graph, cut, lambda part: native_program(part, target))
    return Native(widened(graph), target)
