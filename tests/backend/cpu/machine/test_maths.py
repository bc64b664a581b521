"""The error of each function in units of the last place, against mpmath."""

import math
import platform
from dataclasses import replace

import mpmath
import pytest
import torch

from gradgrad._backend.cpu.processor import host
from tests.backend.harness import Compiled, narrower_targets

BOUND = 4  # docs/architecture.md states it

# Name: the exact function, and whether it takes negative numbers.
EXACT = {
    "exp": (mpmath.exp, True),
    "expm1": (mpmath.expm1, True),
    "tanh": (mpmath.tanh, True),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), True),
    "log": (mpmath.log, False),
    "log1p": (mpmath.log1p, False),
    "sin": (mpmath.sin, True),
    "cos": (mpmath.cos, True),
    "erf": (mpmath.erf, True),
    "erfc": (mpmath.erfc, True),
    "tan": (mpmath.tan, True),
    "asin": (mpmath.asin, True),
    "acos": (mpmath.acos, True),
    "atan": (mpmath.atan, True),
    "sinh": (mpmath.sinh, True),
    "cosh": (mpmath.cosh, True),
    "asinh": (mpmath.asinh, True),
    "acosh": (mpmath.acosh, False),
    "atanh": (mpmath.atanh, True),
    "log2": (lambda x: mpmath.log(x, 2), False),
    "log10": (mpmath.log10, False),
}
# The largest argument, where it is not the largest number.
REACH = {
    **dict.fromkeys(("exp", "expm1", "sigmoid"), lambda info: math.log(info.max) - 2),
    **dict.fromkeys(("sinh", "cosh"), lambda info: math.log(info.max) + 0.5),
    **dict.fromkeys(("asin", "acos", "atanh"), lambda info: 1 - info.eps),
    "erfc": lambda info: math.sqrt(-math.log(info.tiny)),
}
TARGETS = [host(), replace(host(), has_vector_library=False), *narrower_targets()]


def arguments(name, dtype):
    """Dense near the origin, and spread over every magnitude that gives a finite result."""
    info = torch.finfo(dtype)
    top = REACH[name](info) if name in REACH else info.max / 2
    spread = torch.linspace(math.log(info.tiny) - 5, math.log(top), 300, dtype=torch.float64).exp()
    near = torch.rand(3, 300, dtype=torch.float64)
    x = torch.cat([spread, near[0] * 3, near[1] * min(top, 100), 0.999 + near[2] * 2e-3])
    x = x.clamp(max=top) + (name == "acosh")
    if EXACT[name][1]:
        x = x * (torch.randint(2, x.shape) * 2 - 1)
    elif name == "log1p":
        x = torch.cat([x, -near[0], -spread[spread < 1]])
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", EXACT)
def test_error_bound(name, dtype):
    x, info = arguments(name, dtype), torch.finfo(dtype)
    with mpmath.workprec(100):
        exact = [EXACT[name][0](mpmath.mpf(number)) for number in x.tolist()]
        units = [mpmath.ldexp(info.eps / 2, mpmath.frexp(max(abs(y), info.tiny))[1]) for y in exact]
        for target in TARGETS:
            compiled = Compiled(getattr(torch, name), x, target=target)
            assert not compiled.left_to_pytorch
            rows = zip(compiled()[0].tolist(), exact, units, strict=True)
            errors = [float(abs(got - want) / unit) for got, want, unit in rows]
            assert all(error <= BOUND for error in errors), (target.cpu, max(errors))


@pytest.mark.skipif(
    platform.system() != "Linux" or not host().triple.startswith("x86") or host().vector_bytes < 32,
    reason="PyTorch exports SLEEF on x86-64 Linux, for AVX2 and wider",
)
def test_the_vector_library_is_found_and_called_as_an_intel_processor_would():
    assert host().has_vector_library
    # LLVM prefers half-width vectors there, which must not reach the calling convention.
    target = replace(host(), cpu="skylake-avx512" if host().vector_bytes == 64 else "skylake")
    x, y = torch.rand(2, 100, 7, dtype=torch.float64) + 0.5
    got = Compiled(lambda x, y: torch.atan2(x.sin(), y) + x**y, x, y, target=target)()[0]
    torch.testing.assert_close(got, torch.atan2(x.sin(), y) + x**y, rtol=1e-14, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exp_overflows_and_underflows_where_pytorch_does(dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor(
        [math.log(info.max), math.log(info.tiny), math.log(info.tiny * info.eps)], dtype=dtype
    )
    x = (edges[:, None] + torch.linspace(-2, 2, 40, dtype=dtype)).flatten()
    got = Compiled(torch.exp, x)()[0]
    torch.testing.assert_close(got, x.exp(), rtol=BOUND * info.eps, atol=info.tiny * info.eps)
    assert got.isinf().any()
    assert got.eq(0).any()


@pytest.mark.skipif(
    not host().triple.startswith(("aarch64", "arm64")) or host().is_windows,
    reason="needs a 64-bit Arm processor",
)
def test_the_vector_library_is_found_on_arm():
    assert host().has_vector_library
