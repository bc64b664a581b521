"""Compiles kernels, or finds them in the cache, and keeps them loaded while a plan uses them."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import llvmlite.binding as llvm

from gradgrad._backend.codegen import cache as disk
from gradgrad._backend.codegen.code import Emitter
from gradgrad._backend.cpu.library import scalar_symbols, vector_symbols
from gradgrad._backend.cpu.processor import Processor, symbol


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


_machine = cache(_new_machine)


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
    module = llvm.parse_assembly(str(kernel.module(name, processor)))
    module.triple, module.data_layout = processor.triple, str(_machine(processor).target_data)
    module.verify()
    return _machine(processor).emit_object(module)


def load(kernels: Iterable[Compilable], processor: Processor) -> Addresses:
    with _lock:
        _prepare(processor)
        libraries, objects, is_grown = {}, {}, False
        for kernel in dict.fromkeys(kernels):
            if (known := _loaded.get((kernel, processor))) is not None:
                libraries[kernel] = known
                continue
            key = hashlib.sha256(f"{kernel} {processor} {disk.versions()}".encode()).hexdigest()[
                :32
            ]
            if (code := disk.read(key)) is None:
                code, is_grown = machine_code(kernel, f"k{key}", processor), True
                disk.write(key, code)
            objects[kernel] = f"k{key}", code
        if objects:
            _recent.append(new := _Library(objects, processor))
            for kernel in objects:
                libraries[kernel] = _loaded[kernel, processor] = new
        if is_grown:
            disk.trim()
        return Addresses(libraries)
