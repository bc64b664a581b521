import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.stacks.ranks import SCENARIOS

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")


def test_two_ranks_train_as_one_process_does(tmp_path):
    """One test, not one for each scenario: every worker of a parallel run would start a pair."""
    (tmp_path / "kernels").mkdir()
    environment = os.environ | LOOPBACK | {"GRADGRAD_CACHE_DIR": str(tmp_path / "kernels")}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-m", "tests.stacks.ranks", rank, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment)))
            stack.callback(ranks[-1].kill)
        statuses = [rank.wait(600) for rank in ranks]
    for rank in "01":
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}\n{error}" for name, error in outcomes.items() if error]
        assert not failures, "\n".join(failures)
        assert list(outcomes) == list(SCENARIOS)
    assert statuses == [0, 0]


def test_the_torchrun_example():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, "examples/data_parallel.py", "--steps=400"]
    printed = subprocess.check_output(
        command, cwd=ROOT, env=os.environ | LOOPBACK, text=True, timeout=300
    )
    *_, last_loss, spread = (float(line.split()[-1]) for line in printed.splitlines())
    assert last_loss < 0.01
    assert spread == 0
