"""What a piece of work adds to this process's memory. Only Linux can say."""

import ctypes
import gc
import re
import sys
from pathlib import Path


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(work):
    """The process's peak while `work()` runs, and how far that is above its rest, in megabytes."""
    # gradgrad keeps its workspace between steps, which would pass for the process at rest.
    getattr(sys.modules.get("gradgrad._codegen.native"), "_workspaces", []).clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    # Forgets earlier peaks. `getrusage` cannot, and even inherits the parent process's.
    Path("/proc/self/clear_refs").write_text("5")
    rest = _megabytes("VmRSS")
    work()
    return {"process": _megabytes("VmHWM"), "step": max(0, _megabytes("VmHWM") - rest)}
