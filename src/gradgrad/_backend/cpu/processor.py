"""The processor that code is made for."""

import ctypes
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import torch

from gradgrad._backend.cpu.library import vector_symbols


@dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: str
    has_vector_library: bool = False
    cache_bytes: int = 512 << 10  # the largest cache that a core has to itself

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def is_slow_on_subnormals(self) -> bool:
        """Intel's are. Only AMD's have SSE4a."""
        return self.triple.startswith("x86") and not self._has("sse4a")

    @property
    def fork(self) -> str:
        """What starts a team of threads. Intel's OpenMP runtime for Windows lacks GNU's names."""
        return "__kmpc_fork_call" if self.is_windows else "GOMP_parallel"

    @property
    def vector_bytes(self) -> int:
        return _vector_bytes(self)

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


@cache
def _vector_bytes(processor: Processor) -> int:
    return 64 if processor._has("avx512f") else 32 if processor._has("avx2") else 16


@cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    processor = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    # A build of PyTorch exports SLEEF for some vector widths and not for others.
    names = vector_symbols(processor.vector_bytes)
    # Elsewhere, as on Windows, C does not pass a vector in one register as LLVM would.
    in_registers = (
        processor.triple.startswith(("x86_64", "aarch64", "arm64")) and not processor.is_windows
    )
    has_library = in_registers and all(map(symbol, names))
    return replace(processor, has_vector_library=has_library, cache_bytes=_own_cache())


def _own_cache() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return Processor.cache_bytes


def library_names(platform: str, folder: Path) -> list[str | None]:
    """Where to look for functions: PyTorch's library in `folder`, OpenMP and the C library."""
    if platform == "win32":
        # Windows does not search what a library depends on. ntdll has the probe for large frames.
        return [*map(str, folder.glob("libiomp5md.dll")), "ucrtbase", "ntdll"]
    return [*map(str, folder.glob("libtorch_cpu.*")), None]


@cache
def _libraries() -> list[ctypes.CDLL]:
    return [*map(ctypes.CDLL, library_names(sys.platform, Path(torch.__file__).parent / "lib"))]


def symbol(name: str) -> int | None:
    """The address of a function that this process has loaded already."""
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return None


def openmp() -> list[int]:
    """The entry points of PyTorch's own thread pool, or zeros: a second pool would fight it."""
    names = (host().fork, "omp_get_thread_num", "omp_get_num_threads")
    addresses = [symbol(name) or 0 for name in names]
    return addresses if all(addresses) else [0] * len(names)
