"""Random generators: which there are, and how to put one back as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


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


def saved(generator: Any) -> Callable[[], Any]:
    """A function that puts `generator` back as it is now. It is PyTorch's, Python's or NumPy's."""
    bits: Any = getattr(generator, "bit_generator", None)
    if hasattr(bits, "state"):
        return partial(setattr, bits, "state", bits.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The block draws from `seed` on every device, and leaves each generator as it found it."""
    with ExitStack() as stack:
        for generator in default_generators():
            stack.callback(saved(generator))
            generator.manual_seed(seed)
        yield
