"""Which plan serves which sizes, and what runs where none does."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from gradgrad._backend.replay import Replay
from gradgrad._backend.schedule.layout import Schedule, make_schedule
from gradgrad._backend.target import Target
from gradgrad._effects.exclusive import exclusively
from gradgrad._ir.graph import Graph
from gradgrad._ir.sizes import Estimate

SomePlan = TypeVar("SomePlan")
SomeTarget = TypeVar("SomeTarget", bound=Target)

_DRIFTS = (0.6, 1, 1.6)
LARGEST_BOUNDED_SIZE = 4096  # One plan serves all sizes above this, however large.


def _typical(size: int) -> int:
    """The size for which a plan is tuned."""
    if size <= 1024:
        return 1 << max(size - 1, 1).bit_length()
    return LARGEST_BOUNDED_SIZE if size <= LARGEST_BOUNDED_SIZE else 32768


def _is_near(tuned: Sequence[int], typical: Sequence[int]) -> bool:
    return all(max(a, b) <= 4 * min(a, b) for a, b in zip(tuned, typical, strict=False))


def schedule_for(graph: Graph, typical: tuple[int, ...], target: Target) -> Schedule:
    return make_schedule(graph, Estimate(dict(zip(graph.sizes, typical, strict=True))), target)


class Plans(Generic[SomePlan, SomeTarget]):
    """A plan is right at any sizes, and is tuned for a range of them. `make` builds one."""

    def __init__(
        self, graph: Graph, make: Callable[[tuple[int, ...], SomeTarget], SomePlan]
    ) -> None:
        self._graph, self._make = graph, make
        self._plans: dict[tuple[tuple[int, ...], SomeTarget], SomePlan] = {}

    def _tuned_for(self, sizes: tuple[int, ...], target: SomeTarget) -> tuple[int, ...]:
        typical = tuple(map(_typical, sizes))
        known = [tuned for tuned, its_target in self._plans if its_target == target]
        if len(sizes) <= 1:
            # A drifting size, such as a neighbour list's, keeps its plan a little past its class.
            near = [tuple(_typical(int(n * factor)) for n in sizes) for factor in _DRIFTS]
            return next((tuned for tuned in known if tuned in near), typical)
        # Several sizes that vary together would cross into a new mix of classes for long.
        return next((tuned for tuned in known if _is_near(tuned, typical)), typical)

    def plan(self, sizes: tuple[int, ...], target: SomeTarget) -> SomePlan:
        if (key := (self._tuned_for(sizes, target), target)) not in self._plans:
            with exclusively():
                if key not in self._plans:
                    self._plans[key] = self._make(*key)
        return self._plans[key]

    def schedule(self, sizes: tuple[int, ...], target: SomeTarget) -> Schedule:
        """That of the plan for these sizes, made again: a plan from the cache has none."""
        with exclusively():
            return schedule_for(self._graph, self._tuned_for(sizes, target), target)


class InPyTorch:
    """For empty arrays, sparse tensors and bad indices: PyTorch has the answer or the error."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._replay: Replay | None = None

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        estimate = Estimate(dict(zip(self._graph.sizes, sizes, strict=True)))
        for i, (tensor, value) in enumerate(zip(inputs, self._graph.inputs, strict=True)):
            expected = (tuple(map(estimate, value.shape)), value.dtype, value.device)
            if (given := (tuple(tensor.shape), tensor.dtype, tensor.device)) != expected:
                raise ValueError(
                    f"input {i} has shape, dtype and device {given}, but the graph needs {expected}"
                )
        self._replay = self._replay or Replay(self._graph)
        return self._replay(inputs, sizes)
