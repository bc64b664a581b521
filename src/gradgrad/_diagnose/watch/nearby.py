"""Finite differences of a program that runs only once.

Whatever depends on the weights is computed three more times, in float64: where the weights are,
and a small step to either side. The program itself sees only its own values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.record import KernelRun
from gradgrad._diagnose.watch.shadow import Shadows, directions, widened
from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.pytree import tensors_in


class _Position(Shadows):
    """The values for one position of the weights. Float64 tensors have shadows too."""

    wider = Shadows.wider | {dtype: dtype for dtype in (torch.float64, torch.complex128)}


class Rates(NamedTuple):
    """How fast a tensor moves with the weights, as seen from each side."""

    sides: list[Tensor]
    # The root mean square of the tensor, which sets the rounding error of the rates.
    size: float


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
        # The tables of `Rates` that autograd nodes hold.
        self.tables: WeakValueDictionary[int, Any] = WeakValueDictionary()
        # While this is off, each kernel runs only for the program.
        self.is_on = True
        self.ran_out_of_memory = False

    def switch(self, on: bool) -> None:
        """Turn the float64 values on or off. Either way, those that there are now are dropped."""
        self.is_on = on and not self.ran_out_of_memory
        for world in (self, *self.sides):
            world._of.clear()
        for table in list(self.tables.values()):
            table.clear()

    @contextmanager
    def if_memory_allows(self) -> Iterator[None]:
        """Where this block runs out of memory, the program goes on without float64 values."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.give_up()

    def give_up(self) -> None:
        """Memory has run out, so the float64 values are turned off for good."""
        self.ran_out_of_memory = True
        self.switch(False)
        self.directions.clear()

    def rates(self, tensor: Tensor) -> Rates:
        """Differences need no more than single precision, which takes a third of the memory."""
        here, *sides = self.values(tensor)
        narrow = torch.complex64 if here.is_complex() else torch.float32
        pairs = zip(sides, self.distances, strict=True)
        return Rates(
            [((there - here) / s).to(narrow) for there, s in pairs], root_mean_square(here)
        )

    def move(self, weight: Tensor) -> None:
        """Give `weight` its nearby values, unless it has them."""
        if not (self.is_on and self.is_shadowed(weight)) or 0 in weight.stride():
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

    def forget_weight(self, weight: Tensor) -> None:
        """Its moved copies are made again, from its new value, when it is next read."""
        for world in (self, *self.sides) if self.is_shadowed(weight) else ():
            world.forget(weight)

    def _holds_a_weight(self, tensor: Tensor) -> bool:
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
        if not self.is_on:
            return kernel(*args, **kwargs)
        wide: list[tuple[dict[int, Tensor], Any]] = []
        with self.if_memory_allows():
            wide = self._run_wide(kernel, args, kwargs, inputs, [*written, *statistics], op)
        with self.if_memory_allows():
            result = kernel(*args, **kwargs)
            with self.if_memory_allows():
                self._keep_wide(result, wide, inputs, written)
            return result
        # The program's own kernel found no memory, and now has what the float64 values took.
        wide.clear()
        return kernel(*args, **kwargs)

    def _run_wide(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        changed: list[Tensor],
        op: KernelRun,
    ) -> list[tuple[dict[int, Tensor], Any]]:
        """For the first few worlds: the copies that the kernel wrote to, and its result."""
        moving = {id(x) for x in inputs if self.moves(x)}
        is_constant = op.stopped or op.dropped_by is not None or op.flat or not moving
        if is_constant and not self.takes_gradient:
            return []
        if torch.Tag.nondeterministic_seeded in kernel.tags:
            # A second run would draw other numbers, so every side takes the real run's.
            op.opaque = True
            return []
        found = []
        for world in [self] if self.takes_gradient else [self, *self.sides]:

            def read(x: Tensor, world: Shadows = world) -> Tensor:
                return (world if id(x) in moving else self).read(x)

            copies = {id(x): read(x).clone() for x in changed}
            try:
                result = kernel(*widened(args, copies, read), **widened(kwargs, copies, read))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                op.opaque = True  # The kernel has no float64 form.
                return []
            found.append((copies, result))
        return found

    def _keep_wide(
        self,
        result: Any,
        wide: list[tuple[dict[int, Tensor], Any]],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> None:
        for x in written:
            self._overwrite(x, [copies[id(x)] for copies, _ in wide])
        for world, (_, values) in zip((self, *self.sides), wide, strict=False):
            for y, value in zip(tensors_in(result), tensors_in(values), strict=False):
                is_new = not any(y is x for x in inputs)
                if is_new and world.is_shadowed(y) and y.shape == value.shape:
                    world.keep(y, value)

    def _overwrite(self, tensor: Tensor, values: list[Tensor]) -> None:
        """A kernel has written to `tensor`, and made these `values` for the first few worlds."""
        if not self.is_shadowed(tensor):
            return
        if self._holds_a_weight(tensor):
            self.forget_weight(tensor)
            return
        for i, world in enumerate((self, *self.sides)):
            if i < len(values) or world.holds(tensor):
                value = values[i] if i < len(values) else tensor
                if value.shape == tensor.shape:
                    world.writable(tensor).copy_(value)
                else:
                    world.forget(tensor)


def root_mean_square(tensor: Tensor) -> float:
    """An entry that is not finite, such as a mask's, counts as zero."""
    norm = float(torch.linalg.vector_norm(tensor))
    if not math.isfinite(norm):
        norm = float(torch.linalg.vector_norm(tensor.where(tensor.isfinite(), 0)))
    return norm / math.sqrt(max(tensor.numel(), 1))
