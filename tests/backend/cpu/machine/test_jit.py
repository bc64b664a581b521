import ctypes.util
import gc
import subprocess
import sys
import weakref
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

from gradgrad._backend.cpu import native
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.machine.kernel import Specialised
from gradgrad._backend.cpu.machine.transfers import ClearUnusedLanes
from gradgrad._backend.cpu.processor import Processor, host
from tests.backend.harness import Compiled, threads

# How an object file starts, and where it names its processor.
HEADERS = {
    "aarch64": (b"\x7fELF", 18, 183),
    "x86_64": (b"\x7fELF", 18, 62),
    "arm64": (b"\xcf\xfa\xed\xfe", 4, 12),
}
OTHERS = [
    Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    Processor("arm64-apple-darwin23.0.0", "apple-m1", "+neon", True),
    Processor("x86_64-pc-windows-msvc-elf", "x86-64", "+sse2"),
    Processor(
        "x86_64-unknown-linux-gnu",
        "skylake-avx512",
        "+avx512f,+avx512bw,+avx512dq,+avx512vl,+fma",
        True,
    ),
]


@pytest.mark.parametrize("target", OTHERS, ids=lambda target: target.cpu)
def test_every_kind_of_kernel_compiles_for_other_processors(target, monkeypatch):
    objects = {}

    def compile_only(kernels, target):
        objects.update({kernel: jit.machine_code(kernel, "kernel", target) for kernel in kernels})
        return dict.fromkeys(kernels, 1)

    monkeypatch.setattr(jit, "load", compile_only)
    table, cell, head = nn.Embedding(9, 7), nn.RNN(7, 32), nn.Linear(32, 5)

    def loss(tokens, weights):
        scores = head(cell(table(tokens))[0]).sin().double()
        return (scores.erf().logsumexp(-1) * weights).sum()

    compiled = Compiled(loss, torch.randint(9, (4, 70)), torch.rand(70), target=target)
    compiled.program.plan(compiled.sizes, 2)
    kinds = {type(getattr(kernel, "kernel", kernel)).__name__ for kernel in objects}
    assert kinds >= {
        "Fused",
        "WeightProduct",
        "DotSum",
        "PanelSum",
        "IndexedTransfer",
        "Repeat",
        "Driver",
    }
    magic, place, machine = HEADERS[target.triple.split("-")[0]]
    assert all(code[:4] == magic and code[place] == machine for code in objects.values())


def test_a_fault_in_planning_costs_speed_and_no_more(monkeypatch):
    monkeypatch.setattr(native, "schedule_for", lambda *_: 1 / 0)
    compiled = Compiled(torch.exp, torch.randn(100))
    with pytest.warns(RuntimeWarning, match="could not make native code") as caught:
        compiled.check().check()
    assert len(caught) == 1


def test_a_ban_on_executable_memory_costs_speed_and_no_more(monkeypatch):
    def refuse():
        raise OSError(13, "cannot allocate executable memory")

    monkeypatch.setattr(jit.llvm, "check_jit_execution", refuse)
    monkeypatch.setattr(jit, "_prepare", jit._prepare.__wrapped__)
    with pytest.warns(RuntimeWarning, match="executable memory"):
        Compiled(torch.exp, torch.randn(100)).check()


def test_machine_code_lives_as_long_as_a_plan_that_uses_it(monkeypatch):
    engines, new_engine = [], jit._new_engine

    def watched(target):
        engines.append(weakref.ref(engine := new_engine(target)))
        return engine

    monkeypatch.setattr(jit, "_new_engine", watched)
    monkeypatch.setattr(jit, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(jit, "_recent", deque(maxlen=0))
    first, second = (Compiled(torch.exp, torch.randn(100)).check() for _ in range(2))
    assert len(engines) == 2  # The driver's and the kernels', which both plans share.
    del first
    gc.collect()
    assert all(engine() for engine in engines)
    second.check()
    del second
    gc.collect()
    assert not any(engine() for engine in engines)


WINDOWS_DRIVER = """
import ctypes, sys, torch
from gradgrad._backend.cpu import processor
from gradgrad._backend.cpu.assemble import plan
from tests.backend.cpu.test_native import slope_loss
from tests.backend.harness import Compiled

runtime = ctypes.CDLL(sys.argv[1])
names = "__kmpc_fork_call", "omp_get_thread_num", "omp_get_num_threads"
plan.openmp = lambda: [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in names]
processor.Processor.is_windows = True
torch.set_num_threads(3)
runtime.omp_set_num_threads(3)
compiled = Compiled(slope_loss(32), torch.randn(3000, 3))
assert runtime.__kmpc_global_num_threads(None) == 1
compiled.check()
assert runtime.__kmpc_global_num_threads(None) == 3
"""


@pytest.mark.sweep
def test_the_driver_for_windows_starts_the_threads_of_llvms_runtime(tmp_path, monkeypatch):
    """LLVM's OpenMP runtime has the entry points of Intel's, which PyTorch ships for Windows."""
    runtime = ctypes.util.find_library("omp")
    if sys.platform != "linux" or not runtime:
        pytest.skip("needs LLVM's libomp on Linux")
    monkeypatch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", WINDOWS_DRIVER, runtime]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[4])


def test_threads_compile_the_same_code_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path))
    clears = (ClearUnusedLanes("float", 8 * i) for i in range(1, 13))
    keys = {Specialised(k, (None,), ((4 * k.tile,),), ()): f"key{k.tile}" for k in clears}
    with threads(4):
        together = jit._compile_all(keys, host())
    assert together == [jit.machine_code(kernel, f"k{key}", host()) for kernel, key in keys.items()]
