"""Draws that are made again after a generator has been wound back, as checkpointing does.

Each traced draw really advances its generator, so a state names a point of the trace. A draw from a
state that has been drawn from before gets the earlier draw's values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator

from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._torch.tracing import generator_id
from gradgrad._trace.refusal import Untraceable

aten = torch.ops.aten

# What these draw depends on the layout of their tensor, and not on its data.
_NOISE = {
    *(aten.rand, aten.randn, aten.randint, aten.randperm),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.uniform, aten.normal_functional, aten.exponential, aten.random),
}


def reseeding() -> Untraceable:
    return Untraceable("sets the state of a random generator", "Seed it outside the function.")


class Rewinds:
    def __init__(self) -> None:
        self._first: dict[int, tuple[Generator, torch.Tensor]] = {}
        self._latest: dict[int, bytes] = {}
        self._drawn: dict[bytes, tuple[Any, Any]] = {}

    def saving(self, generator: Generator) -> None:
        """The function is about to save the state of `generator`."""
        if generator_id(generator) not in self._first:
            self._first[generator_id(generator)] = generator, generator.get_state()

    def is_saved(self, generator: Generator) -> bool:
        return generator_id(generator) in self._first

    def draw(
        self, op: Any, law: Any, generator: Generator | None, record: Callable[[], Any]
    ) -> Any:
        """`record()`, unless this draw has been made. `law` is all that it takes but data."""
        if generator is None or not self.is_saved(generator):
            return record()
        with without_dispatch_modes():
            before = _state(generator)
            torch.empty(1, device=generator.device).uniform_(generator=generator)
            after = _state(generator)
        if before not in self._drawn:
            self._drawn[before] = law, record()
            self._latest[generator_id(generator)] = after
        elif law != self._drawn[before][0] or not (
            op.overloadpacket in _NOISE or op is aten.bernoulli.p
        ):
            raise reseeding()
        return self._drawn[before][1]

    def has_wound_back(self) -> bool:
        """Whether the next call would repeat this one's draws."""
        return any(_state(self._first[key][0]) != state for key, state in self._latest.items())

    def restore(self) -> None:
        """Leave the generators as the trace found them."""
        for key in self._latest:
            generator, state = self._first[key]
            generator.set_state(state)


def default_generator(device: torch.device) -> Generator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator if device.type == "cpu" else None


def _state(generator: Generator) -> bytes:
    with without_dispatch_modes():
        return bytes(generator.get_state().tolist())
