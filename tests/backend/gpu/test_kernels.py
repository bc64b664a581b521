"""The workloads' kernels as PTX. These tests need no device, and some need `ptxas`."""

import re
import shutil

import pytest
import torch

from benchmarks.gpu import kernels
from benchmarks.losses.workloads import WORKLOADS
from gradgrad._backend.gpu.instructions import Uncovered
from gradgrad._backend.gpu.machine import kernel
from gradgrad._backend.gpu.native import new_listing
from gradgrad._backend.gpu.target import GpuTarget
from tests.backend.cpu.machine.test_maths import EXACT
from tests.backend.cpu.test_native import slope_loss
from tests.backend.harness import Compiled
from tests.devices.helpers import penalty

needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit")


def listing_of(compiled, sizes):
    return new_listing(compiled.graph, sizes, GpuTarget(kernels.CARDS["H100"], torch.device("cpu")))


def every_function(dtype):
    def function(x):
        return sum(getattr(torch, name)(x) for name in EXACT) + x.pow(x).atan2(x).sqrt()

    (made,) = listing_of(Compiled(function, torch.rand(100, dtype=dtype)), (100,)).kernels
    return made.ptx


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
    compiled = Compiled(lambda x: penalty(model, x), torch.randn(10, 33, 32))
    for length in 10, 32768:
        made = listing_of(compiled, (length, *compiled.sizes[1:])).kernels
        assert len(made) <= kernels.BUDGETS["gru_penalty"]["launches"]


def test_rows_that_may_be_any_number_are_never_left_to_one_block():
    scale = torch.tensor(2.0)
    listing = listing_of(Compiled(lambda x: x * scale.exp(), torch.randn(100)), (32768,))
    _, _, blocks, _ = listing.measure.function("sizes")((10**8,))
    assert blocks[-1] >= kernels.CARDS["H100"].processors


def test_a_large_table_of_gradients_is_not_copied_for_each_block():
    table = torch.randn(40_000, 32, requires_grad=True)
    index = torch.randint(len(table), (50_000,))
    with pytest.raises(Uncovered, match="4 MB of sums"):
        listing_of(Compiled(lambda i: table[i].sin().sum(), index, dynamic=False), ())


def test_llvm_neither_drops_nor_copies_a_barrier_or_a_shuffle(monkeypatch):
    """The emulator runs the IR, so it could not see that."""
    texts, ptx_of = [], kernel.ptx_of
    monkeypatch.setattr(kernel, "ptx_of", lambda text: texts.append(text) or ptx_of(text))
    made = listing_of(Compiled(slope_loss(20), torch.randn(3001, 3)), (4096,)).kernels
    ir, ptx = "".join(texts), "".join(each.ptx for each in made)
    assert ir.count("call void @llvm.nvvm.barrier0") == len(re.findall(r"\tbar\.sync", ptx)) > 10
    assert ir.count("call i32 @llvm.nvvm.shfl") == ptx.count("shfl.sync.bfly") > 0
