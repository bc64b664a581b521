"""This process's memory, under Linux with glibc."""

import ctypes
import gc
import re
import sys
from contextlib import suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from <malloc.h>


def keep_freed_memory():
    """Stop `free` from returning pages, which a step would then fault in again one by one.

    That cost falls mostly on gradgrad's peers, and an expert would remove it.
    """
    with suppress(OSError, AttributeError, TypeError):
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(work):
    """The process's peak while `work()` runs, and how far that is above its rest, in megabytes."""
    # gradgrad keeps its workspace between steps, which would pass for the process at rest.
    for name, module in [*sys.modules.items()]:
        if name.startswith("gradgrad."):  # Another checkout may keep it in another module.
            vars(module).get("_workspaces", []).clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    # Forgets earlier peaks. `getrusage` cannot, and even inherits the parent process's.
    Path("/proc/self/clear_refs").write_text("5")
    rest = _megabytes("VmRSS")
    work()
    return {"process": _megabytes("VmHWM"), "step": max(0, _megabytes("VmHWM") - rest)}
