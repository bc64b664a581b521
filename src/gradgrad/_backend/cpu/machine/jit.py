"""Compiles kernels, or finds them in the cache, and loads them into this process for good."""

import hashlib
import os
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from gradgrad._backend import library
from gradgrad._backend.cpu.machine import cache as disk
from gradgrad._backend.cpu.machine.code import Code
from gradgrad._backend.library import scalar_symbols, vector_symbols
from gradgrad._backend.target import Target, symbol


class Compilable(Protocol):
    def module(self, name: str, target: Target) -> Code: ...


_lock = threading.RLock()
_addresses: dict[tuple[Compilable, Target], int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
    )


_machine = cache(_new_machine)


@cache
def _engine(target: Target) -> Any:
    # Where a policy forbids executable memory, this raises. Running a kernel there would crash.
    llvm.check_jit_execution()
    for name in scalar_symbols() + vector_symbols(target.vector_bytes):
        if address := symbol(name):
            llvm.add_symbol(name, address)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target))


@cache
def _versions() -> str:
    """Everything beside a kernel and its target that decides its machine code."""
    paths = [*sorted(Path(__file__).parent.glob("*.py*")), Path(library.__file__)]
    sources = b"".join(path.read_bytes() for path in paths)
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {hashlib.sha256(sources).hexdigest()}"


def machine_code(kernel: Compilable, name: str, target: Target) -> bytes:
    module = llvm.parse_assembly(str(kernel.module(name, target)))
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    return _machine(target).emit_object(module)


def load(kernels: Iterable[Compilable], target: Target) -> dict[Compilable, int]:
    """The address of each kernel."""
    kernels = dict.fromkeys(kernels)
    with _lock:
        engine, names, is_grown = _engine(target), {}, False
        for kernel in kernels:
            if (kernel, target) in _addresses:
                continue
            key = hashlib.sha256(f"{kernel} {target} {_versions()}".encode()).hexdigest()[:32]
            if (code := disk.read(key)) is None:
                code, is_grown = machine_code(kernel, f"k{key}", target), True
                disk.write(key, code)
            names[kernel] = f"k{key}", code
        for _, code in names.values():
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        for kernel, (name, _) in names.items():
            _addresses[kernel, target] = engine.get_function_address(name)
        if is_grown:
            disk.trim()
        return {kernel: _addresses[kernel, target] for kernel in kernels}
