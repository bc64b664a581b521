import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.loops import LOOPS, timing

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


def test_every_program_names_a_builder():
    folder = Path(__file__).parents[2] / "benchmarks" / "loops"
    for module, _, builder in (place.partition(":") for place in LOOPS.values()):
        assert f"\ndef {builder}():" in (folder / f"{module}.py").read_text(encoding="utf-8")


@pytest.mark.sweep
def test_a_short_run_checks_and_times_an_unedited_deepxde_program(tmp_path):
    command = [sys.executable, "-m", "benchmarks.loops", "deepxde_inverse", "--threads=1"]
    command += ["--quick", "--seconds=3", f"--out={tmp_path}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    result = json.loads((tmp_path / "loops.json").read_text())["deepxde_inverse"]
    # Native code rounds otherwise than eager mode, so no error at all would mean that none ran.
    assert result["steady"] > 0 < result["whole"] and 0 < result["update_error"] < 1e-3


@pytest.mark.parametrize(
    "name", ["tiny_slope", "ntk_weights", "md_inference", "vmc_ferminet", "phonon_hessian"]
)
def test_an_iteration_moves_the_parameters(name):
    train, parameters = timing.builder(name)()
    before = parameters[0].detach().clone()
    train(1)
    assert parameters[0].isfinite().all() and not parameters[0].equal(before)


def test_a_program_is_timed_by_the_work_that_it_did(monkeypatch):
    monkeypatch.setattr(timing, "once", lambda turn: turn() or 6.0)
    assert (timing.pace(lambda n: None, 3), timing.pace(lambda n: 0.5, 3)) == (2, 12)
