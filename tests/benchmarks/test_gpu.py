import json
import os
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import race as gpu_race
from benchmarks.gpu import report


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "sees no CUDA device" in capsys.readouterr().err


def test_a_failure_is_shown_with_its_reason():
    entries = {"eager": {"ms": 12.34, "first": {"cpu": 0.2}}, "JAX": {"failure": "over 9 s"}}
    text = "\n".join(report.step_sections({"burgers": entries}))
    assert "| burgers | 12.3 | none |" in text
    assert "- burgers, JAX: over 9 s" in text


def test_a_step_without_graphs_starts_after_the_one_whose_kernels_it_finds():
    titles = [title for _, title, *_ in gpu_race.jobs(["maml"], gpu_race.STEPS)]
    assert titles[0] == "torch.compile + func"
    assert titles[-2:] == ["Inductor", "native"]


def test_native_kernels_are_held_against_the_best_of_the_others():
    times = {"eager": 9.0, "JAX": 2.0, "Inductor": 3.0, "native": 1.0, "native, graphs": 0.8}
    entries = {title: {"ms": ms} for title, ms in times.items()} | {"JAX, tuned": {"failure": "no"}}
    text = "\n".join(report.goal_section({"burgers": entries}, {}))
    assert "| burgers | native, graphs | JAX | 2.50× | 3× | MISSED |" in text


def test_a_run_that_is_cut_short_keeps_its_most_important_results(monkeypatch, tmp_path):
    def race(self, names, titles, caches, wait):
        for name in names:
            if name == "kuramoto":
                raise KeyboardInterrupt
            yield name, {title: {"ms": 1.0, "first": {"cpu": 1.0}} for title in titles}

    card = SimpleNamespace(name="a card", total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(gpu.GpuRace, "__call__", race)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(KeyboardInterrupt):
        gpu.main(["--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert [*results["steps"]] == ["burgers", "navier_stokes"]
    assert "| navier_stokes | native |" in (tmp_path / "report.md").read_text(encoding="utf-8")
