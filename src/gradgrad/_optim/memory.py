"""How much memory a device has, and how many rows of a Jacobian to hold at once."""

import os
from contextlib import suppress
from pathlib import Path

import torch

_ASSUMED = 16 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A block of this many numbers stays near the processor. Fewer rows make slow matrix products.
_BLOCK_NUMBERS, _FEWEST_ROWS, _MOST_NUMBERS = 1 << 18, 256, 1 << 24


def block_rows(columns: int) -> int:
    return max(_BLOCK_NUMBERS // columns, min(_FEWEST_ROWS, _MOST_NUMBERS // columns), 1)


def capacity(device: torch.device) -> int:
    """In bytes. Linux grants any allocation, and kills the process that then uses too much."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits, default=_ASSUMED)
