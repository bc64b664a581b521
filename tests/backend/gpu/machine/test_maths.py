"""The GPU's elementary functions: their error against mpmath, and their special values."""

import itertools
import math

import mpmath
import pytest
import torch

from tests.backend.cpu.machine.test_maths import BOUND, EXACT, arguments
from tests.backend.harness import Compiled

pytestmark = [
    pytest.mark.usefixtures("on_the_gpu"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64]),
]
QUICK = ("sin", "erfc", "acos")
EDGES = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-40, 1e-30, 1e30, 2.0**60, math.inf, math.nan]
EDGES += [-x for x in EDGES]


def computed(function, *args):
    compiled = Compiled(function, *args, dynamic=False)
    assert compiled.program.plan(compiled.sizes).kernels and not compiled.left_to_pytorch
    return compiled()[0]


def worst_error(name, exact, *args):
    """In units of the last place."""
    info, worst = torch.finfo(args[0].dtype), 0.0
    columns = (x.tolist() for x in (computed(getattr(torch, name), *args), *args))
    with mpmath.workprec(100):
        for got, *numbers in zip(*columns, strict=True):
            want = exact(*map(mpmath.mpf, numbers))
            unit = mpmath.ldexp(info.eps / 2, mpmath.frexp(max(abs(want), info.tiny))[1])
            worst = max(worst, math.inf if math.isnan(got) else float(abs(got - want) / unit))
    return worst


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.sweep) for n in EXACT]
)
def test_error_bound(name, dtype):
    assert worst_error(name, EXACT[name][0], arguments(name, dtype)) <= BOUND


def test_sines_next_to_their_zeros(dtype):
    turns = torch.cat([torch.arange(1, 300), torch.logspace(3, 15, 300).long()]).double()
    x = (turns * (math.pi / 2)).to(dtype)
    # No float64 is nearer to a multiple of π/2 than this one.
    x[0] = 6381956970095103 * 2.0**797 if dtype is torch.float64 else 16367173 * 2.0**72
    assert max(worst_error(name, EXACT[name][0], x) for name in ("sin", "cos")) <= BOUND


def test_error_bound_of_powers(dtype):
    reach = math.log(torch.finfo(dtype).max) - 0.01
    logs = torch.randn(1200, dtype=torch.float64) * torch.logspace(-5, 1.2, 1200)
    x = logs.exp().to(dtype)
    x = x[x != 1]
    y = ((torch.rand(len(x), dtype=torch.float64) * 2 - 1) * reach / x.double().log()).to(dtype)
    assert worst_error("pow", mpmath.power, x, y) <= BOUND


def test_error_bound_of_angles(dtype):
    y, x = torch.randn(2, 1200, dtype=dtype) * torch.randn(2, 1200, dtype=dtype).exp()
    assert worst_error("atan2", mpmath.atan2, y, x) <= BOUND


def test_exact_cases_are_exact(dtype):
    n = torch.arange(-9.0, 10.0, dtype=dtype)
    assert torch.equal(computed(torch.log2, 2**n), n)
    assert torch.equal(computed(torch.log10, 10 ** n.abs()), n.abs())
    assert torch.equal(computed(torch.pow, torch.full_like(n, 2), n), 2**n)
    assert torch.equal(computed(torch.pow, n, torch.full_like(n, 3)), n * n * n)


def test_special_values_and_signs_of_zero(dtype):
    def everything(x, y):
        unary = [getattr(torch, name)(x) for name in EXACT]
        return torch.stack([*unary, x.pow(y), x.atan2(y)])

    x, y = torch.tensor([*itertools.product(EDGES, repeat=2)], dtype=dtype).T.contiguous()
    got, want = computed(everything, x, y), everything(x.double(), y.double()).to(dtype)
    tiny = torch.finfo(dtype).tiny
    torch.testing.assert_close(got, want, rtol=1e-6, atol=tiny * 1e-6, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())
