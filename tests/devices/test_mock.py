"""The tests that take `device`, on the mock. It changes a process for good, so it gets its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import mock

pytestmark = pytest.mark.skipif(not mock.POSSIBLE, reason=mock.NEEDS)


def on_the_mock(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--device", "mock", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_the_quick_part():
    files = "tests/devices", "tests/backend/test_cuda_graphs.py", "tests/backend/gpu"
    on_the_mock("-m", "on_device and not sweep", *files, "tests/backend/lower/test_sums.py")


@pytest.mark.sweep
def test_everything():
    on_the_mock("-m", "on_device")
