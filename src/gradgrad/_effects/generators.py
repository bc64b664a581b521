"""The random generators that code draws from without naming one."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gradgrad._effects.undo import Undo


class _DeviceGenerator(NamedTuple):
    """For devices such as Apple's, PyTorch gives no handle on the generator, only on its state."""

    module: Any
    device: int

    def get_state(self) -> torch.Tensor:
        return self.module.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self.module.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.module.manual_seed(seed)


def default_generators() -> list[Any]:
    """Those that PyTorch draws from when it is given none: the CPU's, and one for each device."""
    generators: list[Any] = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            generators += backend.default_generators
    other = torch.accelerator.current_accelerator()
    if other is not None and other.type not in ("cuda", "xpu") and torch.accelerator.is_available():
        module = torch.get_device_module(other)
        if getattr(module, "is_initialized", lambda: True)():
            generators += [_DeviceGenerator(module, i) for i in range(module.device_count())]
    return generators


def python_generators() -> list[Any]:
    """The modules `random` and `numpy.random`, each of which acts as a generator."""
    # NumPy imports its own on first use, which may be after this call.
    numpy = getattr(sys.modules.get("numpy"), "random", None)
    return [random] if numpy is None else [random, numpy]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The block draws from `seed` on every device, and leaves each generator as it found it."""
    generators = default_generators()
    with Undo(generators):
        for generator in generators:
            generator.manual_seed(seed)
        yield
