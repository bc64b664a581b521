import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loops import LOOPS

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


def test_every_program_names_a_builder():
    folder = Path(__file__).parents[2] / "benchmarks" / "loops"
    for module, _, builder in (place.partition(":") for place in LOOPS.values()):
        assert f"\ndef {builder}():" in (folder / f"{module}.py").read_text(encoding="utf-8")


@pytest.mark.sweep
def test_a_short_run_checks_and_times_an_unedited_deepxde_program(tmp_path):
    command = [sys.executable, "-m", "benchmarks.loops", "deepxde_inverse", "--threads=1"]
    command += ["--rounds=1", "--seconds=0.01", f"--out={tmp_path}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    result = json.loads((tmp_path / "loops.json").read_text())["deepxde_inverse"]
    # Native code rounds otherwise than eager mode, so no error at all would mean that none ran.
    assert result["ratio"] > 0 and 0 < result["update_error"] < 1e-3
