import pytest

from tests.backend.harness import Compiled


@pytest.fixture
def on_each_target(device, monkeypatch):
    """`Compiled` makes its programs for the device that `--device` names."""
    monkeypatch.setattr(Compiled, "device", device)


@pytest.fixture
def on_the_gpu(cuda, on_each_target):
    return cuda
