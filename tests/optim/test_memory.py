import sys

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._optim import memory

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/batch/job", "batch/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit_counts(membership, file, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "self")
    (tmp_path / "self").write_text(f"{membership}\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("max\n")
    assert memory.capacity(CPU) > 100_000_000
    (tmp_path / file).write_text("100000000\n")
    assert memory.capacity(CPU) == 100_000_000
    with pytest.raises(ValueError, match=r"over half of the 0\.1 GB"):
        gg.optim.Broyden(nn.Linear(60, 60).parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_limit_on_the_address_space_counts():
    import resource

    with open("/proc/self/statm", encoding="ascii") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), before[1]))
    try:
        assert memory.capacity(CPU) == pytest.approx(1 << 30, rel=0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
