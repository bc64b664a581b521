"""Finite differences of a program that runs only once.

Whatever depends on the weights is computed three more times, in float64: where the weights are,
and a small step to either side. The program itself sees only its own values.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.record import KernelRun
from gradgrad._diagnose.watch.shadow import Shadows, directions, widened
from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.pytree import tensors_in


class _Position(Shadows):
    """The values for one position of the weights. Float64 tensors have shadows too."""

    wider = Shadows.wider | {dtype: dtype for dtype in (torch.float64, torch.complex128)}


class Nearby(_Position):
    """As `Shadows`, these are the values where the weights are; `sides` has the others."""

    def __init__(self, distances: Sequence[float], is_held: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.sides = [_Position() for _ in distances]
        # The direction of each weight that has been moved. It lasts, whatever the weight becomes.
        self.directions = WeakIdKeyDictionary()
        # While this is set, kernels run in float64 at the unmoved weights only, and not at `sides`.
        self.takes_gradient = False
        self.distances, self._is_held = distances, is_held
        # The weights that have been moved within each storage. A flat vector may hold many.
        self._weights: WeakKeyDictionary[UntypedStorage, list[Tensor]] = WeakKeyDictionary()
        self._seeds = count()

    def move(self, weight: Tensor) -> None:
        """Give `weight` its nearby values, unless it has them."""
        if not self.is_shadowed(weight) or 0 in weight.stride():
            return
        moved = self._weights.setdefault(weight.untyped_storage(), [])
        if not self.sides[0].holds(weight):
            moved.clear()
        if any(weight is other for other in moved):
            return
        moved.append(weight)
        if self.directions.get(weight, weight).shape != weight.shape:
            del self.directions[weight]
        if weight not in self.directions:
            (self.directions[weight],) = directions([weight], next(self._seeds))
        self.writable(weight)
        for side, distance in zip(self.sides, self.distances, strict=True):
            side.writable(weight).copy_(self.read(weight) + distance * self.directions[weight])

    def holds_a_weight(self, tensor: Tensor) -> bool:
        return has_memory(tensor) and tensor.untyped_storage() in self._weights

    def moves(self, tensor: Tensor) -> bool:
        if not self.sides[0].holds(tensor) or self._is_held(tensor):
            return False
        weights = self._weights.get(tensor.untyped_storage())
        return weights is None or any(weight.requires_grad for weight in weights)

    def values(self, tensor: Tensor) -> list[Tensor]:
        """`tensor` here and at each side."""
        return [world.read(tensor) for world in (self, *self.sides)]

    def run(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
        statistics: list[Tensor],
        op: KernelRun,
    ) -> Any:
        moving = {id(x) for x in inputs if self.moves(x)}
        is_constant = op.stopped or op.dropped_by is not None or op.flat or not moving
        worlds: list[Shadows] = (
            [self] if self.takes_gradient else [] if is_constant else [self, *self.sides]
        )
        is_random = torch.Tag.nondeterministic_seeded in kernel.tags
        copies, results = [], []
        for world in worlds:

            def read(x: Tensor, world: Shadows = world) -> Tensor:
                return (world if id(x) in moving else self).read(x)

            copies.append({id(x): read(x).clone() for x in (*written, *statistics)})
            if is_random:
                # A second run would draw other numbers, so every side takes the real run's.
                break
            try:
                results.append(
                    kernel(*widened(args, copies[-1], read), **widened(kwargs, copies[-1], read))
                )
            except RuntimeError:  # The kernel has no float64 form.
                break
        result = kernel(*args, **kwargs)
        if len(results) < len(worlds):
            op.opaque, worlds = True, []
        for x in written:
            self._overwrite(x, [copy[id(x)] for copy in copies[: len(worlds)]])
        for world, wide in zip(worlds, results, strict=False):
            for y, value in zip(tensors_in(result), tensors_in(wide), strict=False):
                if (
                    world.is_shadowed(y)
                    and y.shape == value.shape
                    and not any(y is x for x in inputs)
                ):
                    world.keep(y, value)
        return result

    def _overwrite(self, tensor: Tensor, values: list[Tensor]) -> None:
        """A kernel has written to `tensor`, and made these `values` for the first few worlds."""
        if not self.is_shadowed(tensor):
            return
        for i, world in enumerate((self, *self.sides)):
            if self.holds_a_weight(tensor):
                # A weight's moved copies are made again, from its new value, when it is next read.
                world.forget(tensor)
            elif i < len(values) or world.holds(tensor):
                value = values[i] if i < len(values) else tensor
                if value.shape == tensor.shape:
                    world.writable(tensor).copy_(value)
                else:
                    world.forget(tensor)
