"""Compiles kernels, or finds them in the cache, and keeps them loaded while a plan uses them."""

import ctypes
import hashlib
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import llvmlite.binding as llvm
import torch

from gradgrad._backend.codegen import cache as disk
from gradgrad._backend.codegen.code import Emitter
from gradgrad._backend.cpu.library import scalar_symbols, vector_symbols
from gradgrad._backend.cpu.processor import Processor, symbol

_KERNELS_FOR_A_THREAD = 2


class Compilable(Protocol):
    def module(self, name: str, processor: Processor) -> Emitter: ...


class _Library:
    """Kernels that were loaded together. LLVM frees their memory when this is freed."""

    def __init__(self, objects: dict[Compilable, tuple[str, bytes]], processor: Processor) -> None:
        self._engine = engine = _new_engine(processor)
        for _, code in objects.values():
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.addresses = {
            kernel: engine.get_function_address(name) for kernel, (name, _) in objects.items()
        }


class Addresses(dict[Compilable, int]):
    """The address of each kernel. They are valid for as long as this is alive."""

    def __init__(self, libraries: dict[Compilable, _Library]) -> None:
        super().__init__({kernel: each.addresses[kernel] for kernel, each in libraries.items()})
        self._libraries = libraries


_lock = threading.RLock()
_loaded: WeakValueDictionary[tuple[Compilable, Processor], _Library] = WeakValueDictionary()
# A program that is dropped and built again, as in a search over models, finds its kernels here.
_recent: deque[_Library] = deque(maxlen=32)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _new_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.cpu, features=processor.features, opt=2, codemodel="jitdefault", jit=True
    )


# LLVM works in several threads at once if each has its own context and its own machine.
_idle_machines: dict[Processor, list[Any]] = defaultdict(list)


@cache
def _prepare(processor: Processor) -> None:
    # Where a policy forbids executable memory, this raises. Running a kernel there would crash.
    llvm.check_jit_execution()
    for name in scalar_symbols() + vector_symbols(processor.vector_bytes):
        if address := symbol(name):
            llvm.add_symbol(name, address)


def _new_engine(processor: Processor) -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(processor))


def machine_code(kernel: Compilable, name: str, processor: Processor) -> bytes:
    module = llvm.parse_assembly(str(kernel.module(name, processor)), llvm.create_context())
    try:
        machine = _idle_machines[processor].pop()
    except IndexError:
        machine = _new_machine(processor)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    code = _emit_object(machine, module)
    _idle_machines[processor].append(machine)
    return code


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, without the lock that llvmlite holds around every call."""
    library = llvm.ffi.lib
    if (emit := getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)) is None:
        return machine.emit_object(module)
    with llvm.ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def _compile_all(keys: dict[Compilable, str], processor: Processor) -> list[bytes]:
    """On as many threads as PyTorch may use."""

    def compile_one(kernel: Compilable) -> bytes:
        disk.write(keys[kernel], code := machine_code(kernel, f"k{keys[kernel]}", processor))
        return code

    threads = min(torch.get_num_threads(), len(keys) // _KERNELS_FOR_A_THREAD)
    # Python starts no new thread once the main one has ended, as in a handler of `atexit`.
    if threads < 2 or not threading.main_thread().is_alive():
        return list(map(compile_one, keys))
    with ThreadPoolExecutor(threads, "gradgrad-compile") as pool:
        return list(pool.map(compile_one, keys))


def load(kernels: Iterable[Compilable], processor: Processor) -> Addresses:
    with _lock:
        _prepare(processor)
        libraries, objects, missing = {}, {}, {}
        for kernel in dict.fromkeys(kernels):
            if (known := _loaded.get((kernel, processor))) is not None:
                libraries[kernel] = known
                continue
            about = f"{kernel} {processor} {disk.versions()}"
            key = hashlib.sha256(about.encode()).hexdigest()[:32]
            if (code := disk.read(key)) is None:
                missing[kernel] = key
            else:
                objects[kernel] = f"k{key}", code
        for kernel, code in zip(missing, _compile_all(missing, processor), strict=True):
            objects[kernel] = f"k{missing[kernel]}", code
        if objects:
            _recent.append(new := _Library(objects, processor))
            for kernel in objects:
                libraries[kernel] = _loaded[kernel, processor] = new
        return Addresses(libraries)
