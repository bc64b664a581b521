"""The workloads' kernels as PTX. These tests need no device, and some need `ptxas`."""

import re
import shutil

import pytest
import torch

from benchmarks.gpu import kernels
from benchmarks.losses.workloads import WORKLOADS
from gradgrad._backend.gpu.instructions import Uncovered
from gradgrad._backend.gpu.native import new_listing
from gradgrad._backend.gpu.target import GpuTarget
from tests.backend.cpu.machine.test_maths import EXACT
from tests.backend.harness import Compiled
from tests.devices.helpers import penalty

needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit")


def kernels_of(compiled):
    target = GpuTarget(kernels.CARDS["H100"], torch.device("cpu"))
    return new_listing(compiled.graph, compiled.sizes, target).kernels


def every_function(dtype):
    def function(x):
        return sum(getattr(torch, name)(x) for name in EXACT) + x.pow(x).atan2(x).sqrt()

    (kernel,) = kernels_of(Compiled(function, torch.rand(100, dtype=dtype), dynamic=False))
    return kernel.ptx


@needs_ptxas
@pytest.mark.parametrize(
    "name", [n if n == "burgers" else pytest.param(n, marks=pytest.mark.sweep) for n in WORKLOADS]
)
def test_a_workload_assembles_within_its_budget(name):
    graph = kernels.graph_of(name)
    for card in kernels.CARDS.values():
        if name == "r1_conv":
            with pytest.raises(Uncovered, match="cuDNN"):
                kernels.needs_of(graph, card)
            continue
        needs = kernels.needs_of(graph, card)
        assert kernels.misses(name, needs._replace(seconds=0)) == []
        assert needs.shared_kb * 1024 <= card.block_shared_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernels_need_no_library_and_approximate_nothing(dtype):
    ptx = every_function(dtype)
    assert "div.rn.f" in ptx and "sqrt.rn.f" in ptx
    assert not re.findall(r"\.approx|\.ftz|\.full|\.func|atom\.|red\.global|tf32", ptx)
    if shutil.which("ptxas"):
        kernels.assembled(ptx, kernels.CARDS["T4"])


def test_the_launches_of_a_recurrent_penalty_do_not_grow_with_its_length():
    model = torch.nn.GRU(32, 64)
    for length in 10, 2000:
        compiled = Compiled(lambda x: penalty(model, x), torch.randn(length, 32, 32))
        assert len(kernels_of(compiled)) <= kernels.BUDGETS["gru_penalty"]["launches"]
