import pytest
import torch

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import race as gpu_race


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "sees no CUDA device" in capsys.readouterr().err


def test_a_failure_is_shown_with_its_reason():
    entries = {"eager": {"ms": 12.34, "first": {"cpu": 0.2}}, "peer": {"failure": "over 9 s"}}
    report = "\n".join(gpu.benchmark_sections({"burgers": entries}, ["eager", "peer", "absent"]))
    assert "| burgers | 12.3 | none |  |" in report
    assert "- burgers, peer: over 9 s" in report


def test_a_step_without_graphs_starts_after_the_one_whose_kernels_it_finds():
    titles = [title for _, title, *_ in gpu_race.jobs(["maml"], gpu_race.STEPS)]
    assert titles[:2] == ["torch.compile + func", "gradgrad, graphs"]
    assert titles[-1] == "gradgrad"
