from pathlib import Path

import pytest

from gradgrad._backend.cpu.processor import library_names

# The libraries in PyTorch's wheels, and those that hold what native code calls.
WHEELS = {
    "win32": ("c10.dll libiomp5md.dll libiompstubs5md.dll torch_cpu.dll", ["libiomp5md.dll"]),
    "darwin": ("libc10.dylib libomp.dylib libtorch_cpu.dylib", ["libtorch_cpu.dylib"]),
    "linux": ("libc10.so libgomp.so.1 libtorch_cpu.so", ["libtorch_cpu.so"]),
}


@pytest.mark.parametrize("platform", WHEELS)
def test_the_library_that_leads_to_openmp_is_found(platform, tmp_path):
    files, wanted = WHEELS[platform]
    for name in files.split():
        (tmp_path / name).touch()
    paths = [Path(name) for name in library_names(platform, tmp_path) if name]
    assert [path.name for path in paths if path.parent == tmp_path] == wanted
