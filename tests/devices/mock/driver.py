"""The CUDA driver of the mock devices. It refuses what cuda.h says that the real one refuses.

Its functions are C callbacks with prototypes of their own, so a wrong argument type or layout in
gradgrad's bindings shows. A kernel runs in the emulator, from the IR that its PTX was made from.
"""

import ctypes
import itertools
import re
import struct
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from gradgrad._backend.gpu import driver as bindings
from gradgrad._backend.gpu.machine import kernel
from tests.devices.mock import emulator
from tests.devices.mock.graphs import CUDAGraph, Stream
from tests.devices.mock.libraries import backend

ERRORS = {
    "CUDA_ERROR_INVALID_VALUE": 1,
    "CUDA_ERROR_NOT_INITIALIZED": 3,
    "CUDA_ERROR_INVALID_DEVICE": 101,
    "CUDA_ERROR_INVALID_CONTEXT": 201,
    "CUDA_ERROR_INVALID_PTX": 218,
    "CUDA_ERROR_INVALID_HANDLE": 400,
    "CUDA_ERROR_NOT_FOUND": 500,
    "CUDA_ERROR_ILLEGAL_ADDRESS": 700,
    "CUDA_ERROR_LAUNCH_FAILED": 719,
    "CUDA_ERROR_UNKNOWN": 999,
}
_NAMES = {number: ctypes.create_string_buffer(name.encode()) for name, number in ERRORS.items()}
# By attribute: processors, cache, capability, and shared memory for a processor and for a block.
# They are like an A10 and a T4, with so few processors that small tests give a block several tiles.
CARDS = (
    {16: 3, 38: 1 << 20, 75: 8, 76: 6, 81: 100 << 10, 97: 99 << 10},
    {16: 2, 38: 1 << 20, 75: 7, 76: 5, 81: 64 << 10, 97: 64 << 10},
)
_FIRST_CONTEXT = 0x7F00_0000_0000  # Handles have more than 32 bits.
_IR = "\n//ir "


class Refusal(Exception):
    pass


def _require(condition, error):
    if not condition:
        raise Refusal(ERRORS[f"CUDA_ERROR_{error}"])


@dataclass
class Function:
    device: int
    name: str
    parameter_bytes: int
    most_threads: int
    code: emulator.HostKernel
    most_shared_bytes: int = 48 << 10


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class MockDriver:
    def __init__(self):
        self.launches = 0
        self.seeds = itertools.count()  # The order of threads in each launch.
        self._is_initialised = False
        self._contexts, self._functions, self._lock = _Contexts(), [], threading.Lock()

    def _device(self):
        _require(self._contexts.stack, "INVALID_CONTEXT")
        return self._contexts.stack[-1] - _FIRST_CONTEXT

    def _function(self, handle):
        _require(handle and 0 <= handle - _FIRST_CONTEXT < len(self._functions), "INVALID_HANDLE")
        return self._functions[handle - _FIRST_CONTEXT]

    def cuInit(self, flags: c_uint):
        _require(flags == 0, "INVALID_VALUE")
        self._is_initialised = True

    def cuGetErrorName(self, error: c_int, name: POINTER(c_void_p)):
        name[0] = ctypes.addressof(_NAMES[error])

    def cuDeviceGet(self, device: POINTER(c_int), ordinal: c_int):
        _require(self._is_initialised, "NOT_INITIALIZED")
        _require(0 <= ordinal < len(CARDS), "INVALID_DEVICE")
        device[0] = ordinal

    def cuDeviceGetAttribute(self, value: POINTER(c_int), attribute: c_int, device: c_int):
        _require(attribute in CARDS[device], "INVALID_VALUE")
        value[0] = CARDS[device][attribute]

    def cuDevicePrimaryCtxRetain(self, context: POINTER(c_void_p), device: c_int):
        context[0] = _FIRST_CONTEXT + device

    def cuCtxGetCurrent(self, context: POINTER(c_void_p)):
        context[0] = self._contexts.stack[-1] if self._contexts.stack else None

    def cuCtxPushCurrent_v2(self, context: c_void_p):
        _require(context and 0 <= context - _FIRST_CONTEXT < len(CARDS), "INVALID_CONTEXT")
        self._contexts.stack.append(context)

    def cuCtxPopCurrent_v2(self, context: POINTER(c_void_p)):
        self._device()
        context[0] = self._contexts.stack.pop()

    def cuModuleLoadDataEx(
        self,
        module: POINTER(c_void_p),
        image: c_char_p,
        count: c_uint,
        options: POINTER(c_int),
        values: POINTER(c_void_p),
    ):
        device, (ptx, *lines) = self._device(), image.decode().split(_IR)
        given = dict(zip(options[:count], values[:count], strict=True))
        entry = re.search(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry[2])]
        is_too_new = int(re.search(r"\.target sm_(\d+)", ptx)[1]) > (
            10 * CARDS[device][75] + CARDS[device][76]
        )
        if is_too_new or ".extern .func" in ptx or sum(widths) > 4096 or not lines:
            message = b"ptxas fatal: the mock cannot load this"[: given[6] - 1] + b"\0"
            ctypes.memmove(given[5], message, len(message))
            _require(False, "INVALID_PTX")
        assert set(widths) <= {8}, "parameters of other widths would need padding"
        code = emulator.HostKernel("\n".join(lines))
        module[0] = _FIRST_CONTEXT + len(self._functions)
        self._functions.append(Function(device, entry[1], sum(widths), int(entry[3]), code))

    def cuModuleGetFunction(self, function: POINTER(c_void_p), module: c_void_p, name: c_char_p):
        _require(self._function(module).name == name.decode(), "NOT_FOUND")
        function[0] = module

    def cuFuncSetAttribute(self, handle: c_void_p, attribute: c_int, value: c_int):
        function = self._function(handle)
        _require(attribute == 8 and 0 <= value <= CARDS[function.device][97], "INVALID_VALUE")
        function.most_shared_bytes = value

    def cuLaunchKernel(
        self,
        handle: c_void_p,
        blocks: c_uint,
        blocks_y: c_uint,
        blocks_z: c_uint,
        threads: c_uint,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        stream: c_void_p,
        parameters: POINTER(c_void_p),
        extra: POINTER(c_size_t),
    ):
        function, device = self._function(handle), self._device()
        _require(function.device == device == Stream.device_of(stream), "INVALID_HANDLE")
        _require({blocks_y, blocks_z, threads_y, threads_z} == {1}, "INVALID_VALUE")
        _require(0 < blocks < 2**31 and 0 < threads <= function.most_threads, "INVALID_VALUE")
        _require(shared_bytes <= function.most_shared_bytes and not parameters, "INVALID_VALUE")
        settings = {}
        while name := extra[2 * len(settings)]:
            settings[name] = extra[2 * len(settings) + 1]
        size = c_size_t.from_address(settings[2]).value
        _require(size == function.parameter_bytes, "INVALID_VALUE")
        words = struct.unpack(f"{size // 8}Q", ctypes.string_at(settings[1], size))
        run = partial(self._run, function, blocks, threads, shared_bytes, words)
        self.launches += 1
        if CUDAGraph.current is not None:
            CUDAGraph.current.add_launch(run)
        else:
            run()

    def _run(self, function, blocks, threads, shared_bytes, words):
        allocations = [
            _allocation(word, function.device) if is_pointer else None
            for word, is_pointer in zip(words, function.code.is_pointer, strict=True)
        ]
        with self._lock:
            seed = next(self.seeds)
            status = function.code.run(blocks, threads, shared_bytes, words, allocations, seed)
        _require(status != emulator.ILLEGAL_ADDRESS, "ILLEGAL_ADDRESS")
        _require(status != emulator.DIVERGENCE, "LAUNCH_FAILED")


def _allocation(address, device):
    """The start and size of the live memory of `device` that holds `address`."""
    start, size = c_size_t(), c_size_t()
    found = backend().find_allocation(c_void_p(address), ctypes.byref(start), ctypes.byref(size))
    _require(found == device, "ILLEGAL_ADDRESS")
    return start.value, size.value


def _callback(method):
    def status_of(*arguments):
        try:
            method(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            traceback.print_exc()
            return ERRORS["CUDA_ERROR_UNKNOWN"]
        return 0

    return ctypes.CFUNCTYPE(c_int, *method.__annotations__.values())(status_of)


DRIVER = MockDriver()


def install():
    names = [name for name in vars(MockDriver) if name.startswith("cu")]
    library = SimpleNamespace(**{name: _callback(getattr(DRIVER, name)) for name in names})
    bindings.open_library = lambda: library
    # The IR travels in comments, so it is still there when the PTX comes from the cache.
    ptx_of = kernel.ptx_of
    kernel.ptx_of = lambda text: _IR.join([ptx_of(text), *text.splitlines()])
