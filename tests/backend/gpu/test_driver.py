"""The bindings against NVIDIA's own header, and their use on two devices and from any thread."""

import ctypes
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gradgrad as gg
from gradgrad._backend.gpu import driver

HOMES = [Path(shutil.which("nvcc") or "/").resolve().parent.parent, Path("/usr/local/cuda")]
HEADER = next((path for home in HOMES if (path := home / "include/cuda.h").exists()), None)
needs_the_header = pytest.mark.skipif(HEADER is None, reason="needs cuda.h, from the CUDA toolkit")
# What the header's types are to C. Its other names are enumerations.
HANDLES = ("CUcontext", "CUmodule", "CUfunction", "CUstream")


def ctype_of(declaration):
    name, stars = declaration.replace("const ", "").split()[0], declaration.count("*")
    if name in ("char", "void"):
        is_text = name == "char" or "const" in declaration
        kind, stars = ctypes.c_char_p if is_text else ctypes.c_void_p, stars - 1
    else:
        kinds = {"unsigned": ctypes.c_uint, **dict.fromkeys(HANDLES, ctypes.c_void_p)}
        kind = kinds.get(name, ctypes.c_int)
    return ctypes.POINTER(kind) if stars else kind


@needs_the_header
@pytest.mark.parametrize("symbol", driver.SIGNATURES)
def test_a_function_is_declared_as_in_the_header(symbol):
    text, name = HEADER.read_text(), symbol.removesuffix("_v2")
    newest = re.search(rf"^#define {name} +({name}_v\d)", text, re.MULTILINE)
    assert symbol == (newest[1] if newest else name)
    parameters = re.search(rf"^CUresult CUDAAPI {name}\((.*?)\);", text, re.MULTILINE | re.DOTALL)
    assert driver.SIGNATURES[symbol] == tuple(map(ctype_of, parameters[1].split(",")))


@needs_the_header
def test_the_constants_are_those_of_the_header():
    text = HEADER.read_text()
    found = {name: re.search(rf"\b{name}\b +=? *(0x\w+|\d+)", text) for name in driver.CONSTANTS}
    assert {name: int(match[1], 0) for name, match in found.items()} == driver.CONSTANTS


def test_each_device_runs_its_own_kernels_from_any_thread(two_gpus):
    compiled = gg.compile(lambda x: x.sin().sum(0), backend="native", strict=True)
    for device in two_gpus:
        x = torch.randn(300, 4, device=device)
        with torch.cuda.device(two_gpus[0]), ThreadPoolExecutor(1) as pool:
            for found in compiled(x), pool.submit(compiled, x).result():
                torch.testing.assert_close(found, x.sin().sum(0))
            assert torch.cuda.current_device() == 0
        assert "native kernel" in compiled.explain(x) and "Inductor" not in compiled.explain(x)


def test_a_launch_in_the_current_context_leaves_it_current(cuda):
    compiled = gg.compile(lambda x: x.sin().sum(0), backend="native", strict=True)
    x, context = torch.randn(300, 4, device=cuda), driver._context(cuda.index)
    with driver._inside(context):
        torch.testing.assert_close(compiled(x), x.sin().sum(0))
        assert driver._result(ctypes.c_void_p, "cuCtxGetCurrent") == context
