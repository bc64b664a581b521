"""The generators that PyTorch draws from when it is given none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _MpsGenerator:
    """PyTorch gives no public handle on this generator, only on its state."""

    get_state = staticmethod(torch.mps.get_rng_state)
    set_state = staticmethod(torch.mps.set_rng_state)
    manual_seed = staticmethod(torch.mps.manual_seed)


def default_generators() -> list[Any]:
    """The CPU's, and one for each device."""
    generators: list[Any] = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            generators += backend.default_generators
    return [*generators, _MpsGenerator] if torch.backends.mps.is_available() else generators


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The block draws from `seed` on every device, and leaves each generator as it found it."""
    states = [(generator, generator.get_state()) for generator in default_generators()]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
