"""NVIDIA's driver, which every CUDA user has: it reports a card's limits, and runs PTX."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any, NamedTuple

from gradgrad._backend.gpu.instructions import THREADS

# These names, types and numbers are those of cuda.h.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadDataEx": (POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE": 38,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 81,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "CU_JIT_ERROR_LOG_BUFFER": 5,
    "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": 6,
    "CU_LAUNCH_PARAM_END_AS_INT": 0,
    "CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT": 1,
    "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT": 2,
}
_BUFFER, _SIZE, _END = (
    CONSTANTS[f"CU_LAUNCH_PARAM_{name}_AS_INT"] for name in ("BUFFER_POINTER", "BUFFER_SIZE", "END")
)
_Extra = c_void_p * 5


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


class Card(NamedTuple):
    """The limits of one GPU."""

    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    block_shared_bytes: int  # The most shared memory that one block may ask for.
    processor_shared_bytes: int
    cache_bytes: int  # of the second level


def open_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _driver() -> Any:
    library = open_library()
    for name, arguments in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_int
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorName(status, byref(text := c_char_p()))
        raise DriverError(f"{name} gave {text.value.decode() if text.value else status}")


def _result(kind: Any, name: str, *arguments: Any) -> Any:
    """What the driver writes to the first argument of this call."""
    _call(name, byref(result := kind()), *arguments)
    return result.value


def _device(index: int) -> int:
    _call("cuInit", 0)
    return _result(c_int, "cuDeviceGet", index)


@cache
def card_of(index: int) -> Card:
    def attribute(name: str) -> int:
        number = CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return _result(c_int, "cuDeviceGetAttribute", number, _device(index))

    return Card(
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        attribute("L2_CACHE_SIZE"),
    )


@cache
def _context(index: int) -> int:
    """The device's primary context, which is the one that holds PyTorch's memory and streams."""
    return _result(c_void_p, "cuDevicePrimaryCtxRetain", _device(index))


@contextmanager
def _inside(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _result(c_void_p, "cuCtxPopCurrent_v2")


class LoadedKernel:
    """A kernel on one device. It is never unloaded, since a CUDA graph may still launch it."""

    def __init__(self, ptx: str, name: str, shared_bytes: int, index: int) -> None:
        self._context, self._shared_bytes = _context(index), shared_bytes
        log = ctypes.create_string_buffer(4096)
        names = "CU_JIT_ERROR_LOG_BUFFER", "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"
        options = (c_int * 2)(*map(CONSTANTS.__getitem__, names))
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        with _inside(self._context):
            try:
                module = _result(c_void_p, "cuModuleLoadDataEx", ptx.encode(), 2, options, values)
            except DriverError as error:
                raise DriverError(f"{error} {log.value.decode(errors='replace')}".strip()) from None
            self._function = _result(c_void_p, "cuModuleGetFunction", module, name.encode())
            # Without this, a block may have only 48 kB.
            attribute = CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
            _call("cuFuncSetAttribute", self._function, attribute, shared_bytes)

    def launch(self, blocks: int, stream: int, arguments: bytes) -> None:
        """Queue the kernel on `stream`. The driver has copied `arguments` when this returns."""
        size, buffer = c_size_t(len(arguments)), ctypes.create_string_buffer(arguments)
        extra = _Extra(_BUFFER, ctypes.addressof(buffer), _SIZE, ctypes.addressof(size), _END)
        call = self._function, blocks, 1, 1, THREADS, 1, 1, self._shared_bytes, stream, None, extra
        if _result(c_void_p, "cuCtxGetCurrent") == self._context:
            _call("cuLaunchKernel", *call)
        else:
            # Another device is current, or this thread has not used CUDA yet.
            with _inside(self._context):
                _call("cuLaunchKernel", *call)


# Programs that are built again, as in a search over models, share their kernels.
load_kernel = cache(LoadedKernel)
