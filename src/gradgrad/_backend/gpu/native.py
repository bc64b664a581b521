"""The native back end on a CUDA device: what it takes, and what it passes on to Inductor."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from textwrap import indent

import torch

from gradgrad._backend.codegen.listings import remembered
from gradgrad._backend.codegen.plans import InPyTorch, Plans, schedule_for
from gradgrad._backend.codegen.tensors import UnexpectedInput
from gradgrad._backend.cuda_graphs import in_cuda_graphs
from gradgrad._backend.explain import describe
from gradgrad._backend.gpu.driver import card_of
from gradgrad._backend.gpu.instructions import Uncovered
from gradgrad._backend.gpu.machine.kernel import OLDEST_CARD
from gradgrad._backend.gpu.plan import GpuListing, GpuPlan, KernelText, Measured, gpu_listing
from gradgrad._backend.gpu.target import GpuTarget
from gradgrad._backend.inductor import inductor_program
from gradgrad._backend.placement import devices_of, host_first, with_scalars_sent
from gradgrad._backend.program import Headed, Program
from gradgrad._backend.prune import first_data_size
from gradgrad._backend.schedule.layout import Schedule
from gradgrad._backend.split import Split
from gradgrad._backend.windows import widened
from gradgrad._effects.exclusive import exclusively
from gradgrad._ir.graph import Graph, Loop
from gradgrad._ir.primitives import Call
from gradgrad._ir.sizes import Estimate

_KEPT_SIZES = 64
_PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm"))
# A few operators that the primitives lack, such as random draws, run between the kernels. Inductor
# could fuse more than this many, and each of them may cut a region in two.
_MOST_CALLS = 8


def gpu_program(graph: Graph, cuda_graphs: bool = False) -> Program:
    if reason := unsuitable(graph):
        return Headed(f"no native kernels, as {reason}", inductor_program(graph, cuda_graphs))
    if cut := first_data_size(graph):
        return Split(graph, cut, partial(gpu_program, cuda_graphs=cuda_graphs))
    graph = widened(graph)
    if cuda_graphs:
        return in_cuda_graphs(host_first(with_scalars_sent(graph)), _piece_program)
    return _piece_program(graph)


def _piece_program(graph: Graph) -> Program:
    return GpuNative(graph, *gpus) if (gpus := _gpus_of(graph)) else inductor_program(graph)


def _gpus_of(graph: Graph) -> set[torch.device]:
    return {device for node in graph.nodes for device in devices_of(node) if device.type == "cuda"}


def unsuitable(graph: Graph) -> str | None:
    """Why the graph goes to Inductor, as far as that shows before it is scheduled."""
    if torch.version.hip:
        return "they are for NVIDIA's GPUs"
    if len(_gpus_of(graph)) > 1:
        return "it works on several GPUs"
    if any("as_strided" in str(node.op) for node in graph.nodes):
        return "as_strided needs PyTorch's own layouts"
    if any("convolution" in str(node.op) for node in graph.nodes):
        return "convolutions are better left to cuDNN"
    return None


def _check_coverage(schedule: Schedule) -> None:
    calls = [stage.node for stage in schedule.stages if isinstance(stage, Call)]
    calls = [node for node in calls if any(d.type == "cuda" for d in devices_of(node))]
    if any(isinstance(node.op, Loop) for node in calls):
        raise Uncovered("one of its loops cannot run inside a kernel")
    names = [str(getattr(node.op, "__name__", node.op)).partition(".")[0] for node in calls]
    for name, node in zip(names, calls, strict=True):
        if name in _PRODUCTS and (result := node.results[0]):
            if result.dtype in (torch.float32, torch.float64):
                raise Uncovered("its matrix products are wide enough for cuBLAS")
            raise Uncovered(f"its matrix products are in {result.dtype}")
    if len(calls) > _MOST_CALLS:
        some = ", ".join([*dict.fromkeys(names)][:3])
        raise Uncovered(f"they would lack {len(calls)} of its operators, such as {some}")


def new_listing(graph: Graph, typical: tuple[int, ...], target: GpuTarget) -> GpuListing:
    if target.card.capability < OLDEST_CARD:
        raise Uncovered("they need sm_{}{} or later".format(*OLDEST_CARD))
    schedule = schedule_for(graph, typical, target)
    _check_coverage(schedule)
    return gpu_listing(graph, schedule, target)


def _new_plan(graph: Graph, typical: tuple[int, ...], target: GpuTarget) -> GpuPlan | str:
    """A plan, or the reason why there is none."""
    make = partial(new_listing, graph, typical, target)
    try:
        listing = remembered(graph, (typical, target), make, (GpuListing, KernelText))
    except Uncovered as refusal:
        return str(refusal)
    return GpuPlan(listing, target.device)


class GpuNative:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._plans = Plans(graph, partial(_new_plan, graph))
        self._ready: dict[tuple[int, ...], tuple[GpuPlan, Measured]] = {}
        self._failure: str | None = None
        self._in_pytorch = InPyTorch(graph)

    @cached_property
    def _in_inductor(self) -> Program:
        with exclusively():
            return inductor_program(self._graph)

    @property
    def _target(self) -> GpuTarget:
        return GpuTarget(card_of(self._device.index), self._device)

    def plan(self, sizes: tuple[int, ...]) -> GpuPlan | str:
        """The plan for these sizes, or the reason why Inductor serves them."""
        if self._failure is None:
            try:
                return self._plans.plan(sizes, self._target)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                self._failure = f"they could not be built or loaded ({cause})"
                warnings.warn(
                    f"gradgrad could not make native code for the GPU ({cause}), and uses Inductor "
                    "instead. The results are the same.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self._failure

    def schedule(self, sizes: tuple[int, ...]) -> Schedule:
        return self._plans.schedule(sizes, self._target)

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        if (ready := self._ready.get(sizes)) is None:
            if isinstance(plan := self.plan(sizes), str):
                return self._in_inductor(inputs, sizes)
            if (measured := plan.measure(sizes)) is None:
                return self._in_pytorch(inputs, sizes)
            if len(self._ready) >= _KEPT_SIZES:
                self._ready.clear()
            ready = self._ready[sizes] = plan, measured
        try:
            return ready[0].run(inputs, sizes, ready[1])
        except UnexpectedInput:
            pass
        return self._in_pytorch(inputs, sizes)

    def explain(self, sizes: tuple[int, ...]) -> str:
        if isinstance(plan := self.plan(sizes), str):
            return Headed(f"no native kernels, as {plan}", self._in_inductor).explain(sizes)
        estimate = Estimate(dict(zip(self._graph.sizes, sizes, strict=True)))
        count = len(plan.kernels)
        regions = indent(describe(self.schedule(sizes), estimate), "  ")
        return f"{count} native kernel{'s' * (count != 1)}:\n{regions}"
