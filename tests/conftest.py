import os
from collections import defaultdict

import pytest
import torch
from hypothesis import settings

from gradgrad._backend import backends
from gradgrad._ir.dump import DUMPED, STAGES
from gradgrad._record import cursor, recording, repeats
from tests.devices import mock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", help="for tests that take `device`: cuda, mock, ..."
    )


def pytest_configure(config):
    # Workers that each spin up every core slow one another many times over.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    config.addinivalue_line("markers", "on_device: takes `device`; set by itself")
    config.addinivalue_line("filterwarnings", "error:gradgrad could not compile with Inductor")
    # Tolerances are those of float32, and cuDNN would round to TF32's ten bits.
    torch.backends.cudnn.allow_tf32 = False
    # PyTorch has no TorchScript on the newest Pythons.
    for name in ("script", "trace"):
        vars(torch.jit).setdefault(name, lambda *args, **kwargs: pytest.skip("needs TorchScript"))
    if config.getoption("--device") == "mock":
        if not mock.POSSIBLE:
            raise pytest.UsageError(mock.NEEDS)
        mock.install()


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker("on_device")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def forget_programs():
    recording.structure.cache_clear()
    cursor.forget_trails()


@pytest.fixture
def device(request):
    # Programs are shared by structure, and an earlier test may have built them another way.
    forget_programs()
    name = request.config.getoption("--device")
    if name == "mock" and "interpreted_triton" not in request.fixturenames:
        request.getfixturevalue("without_inductor")  # The mock can launch no Triton kernel.
    chosen = torch.device("cuda" if name == "mock" else name)
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.empty(0, device=chosen).device


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda or --device mock")
    return device


@pytest.fixture
def two_gpus(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or --device mock")
    return torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def without_inductor(monkeypatch):
    """PyTorch's own kernels stand in for Inductor's, which take seconds to make."""
    monkeypatch.setattr(
        "gradgrad._backend.inductor.compile_with_inductor",
        lambda function, *_: (lambda sizes: True, function),
    )


@pytest.fixture
def built(monkeypatch):
    """The graphs that get built from here on. Programs of earlier tests are forgotten."""
    graphs, build = [], backends.build

    def counting(graph, **options):
        graphs.append(graph)
        return build(graph, **options)

    forget_programs()
    monkeypatch.setattr(backends, "build", counting)
    return graphs


@pytest.fixture
def dumped(built, capsys):
    """As under `GRADGRAD_DUMP=all`. Gives a function that reads each stage's lines so far."""

    def read():
        stages = defaultdict(list)
        for block in capsys.readouterr().err.split("== ")[1:]:
            title, _, text = block.partition(" ==\n")
            stages[title] += text.strip().splitlines()
        return stages

    before = set(DUMPED)
    DUMPED.update(STAGES)
    repeats.PATTERNS.clear()  # The calls that are known so far were noted without their lines.
    yield read
    DUMPED.intersection_update(before)
