import pytest
import torch
from torch import nn

from gradgrad._backend.cpu import native
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.target import Target
from tests.backend.harness import Compiled

ELF_MACHINES = {"aarch64": 183, "x86_64": 62}
OTHERS = [
    Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    Target(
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
    machine = ELF_MACHINES[target.triple.split("-")[0]]
    assert all(code[:4] == b"\x7fELF" and code[18] == machine for code in objects.values())


def test_a_fault_in_planning_costs_speed_and_no_more(monkeypatch):
    monkeypatch.setattr(native, "make_schedule", lambda *_: 1 / 0)
    compiled = Compiled(torch.exp, torch.randn(100))
    with pytest.warns(RuntimeWarning, match="could not make native code") as caught:
        compiled.check().check()
    assert len(caught) == 1
