"""How much memory a device has, and how many rows of a Jacobian to hold at once."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_ASSUMED = 16 << 30
_GROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_BLOCK_NUMBERS = 1 << 21  # Smaller blocks cost more in Python than they save in the cache.


def block_rows(columns: int) -> int:
    return max(_BLOCK_NUMBERS // columns, 1)


def capacity(device: torch.device) -> int:
    """In bytes. Linux grants any allocation, and kills the process that then uses too much."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [*_group_limits(), *_address_space_left()]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=_ASSUMED)


def _text(path: Path) -> str:
    """Empty where the system has no such file."""
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _group_limits() -> Iterator[int]:
    """Those of a container or batch job: of the process's control group, and each above it."""
    for name in ["", *re.findall(r"^\d+:(?:memory)?:/(.*)$", _text(_MEMBERSHIPS), re.MULTILINE)]:
        for group in (Path(name), *Path(name).parents):
            for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
                if (limit := _text(_GROUPS / file).strip()).isdigit():
                    yield int(limit)


def _address_space_left() -> Iterator[int]:
    """Under `ulimit -v` or `ulimit -d`, where PyTorch's libraries alone count for gigabytes."""
    limits, status = _text(Path("/proc/self/limits")), _text(Path("/proc/self/status"))
    for name, field in (("address space", "VmSize"), ("data size", "VmData")):
        limit = re.search(rf"Max {name}\s+(\d+)", limits)
        if limit and (used := re.search(rf"{field}:\s+(\d+) kB", status)):
            yield max(int(limit[1]) - 1024 * int(used[1]), 0)
