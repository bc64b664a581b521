import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.losses import reference


def test_a_wrong_gradient_is_over_the_tolerance():
    right = [np.ones(100), np.full(2, 0.1)]
    assert reference.error(right, right) == 0
    assert reference.error([right[0], 1.01 * right[1]], right) > reference.TOLERANCE


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_short_run_checks_times_and_draws(tmp_path):
    command = [sys.executable, "-m", "benchmarks.losses", "lyapunov", "-c", "eager", "unchanged"]
    command += ["--threads=1", "--rounds=1", "--seconds=0.01", f"--out={tmp_path}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    entries = json.loads((tmp_path / "results.json").read_text())["workloads"]["lyapunov"][
        "entries"
    ]
    assert [entry["contender"] for entry in entries] == ["eager", "unchanged"]
    assert all(entry["ms"] > 0 and entry["error"] < 1e-5 for entry in entries)
    assert (tmp_path / "chart.png").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
@pytest.mark.sweep
def test_a_checkout_can_be_timed_against_itself():
    command = [sys.executable, "-m", "benchmarks.losses.against", ".", "lyapunov"]
    command += ["--threads=1", "--rounds=1", "--seconds=0.01"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    assert b"| `lyapunov` |" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="stands in for GNU OpenMP")
@pytest.mark.sweep
def test_the_serial_share_is_estimated():
    command = [sys.executable, "-m", "benchmarks.losses.serial", "maml", "--cores=2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    assert b"| `maml` |" in done.stdout
