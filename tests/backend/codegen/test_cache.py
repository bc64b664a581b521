import itertools
import os
from dataclasses import replace

import pytest
import torch

from gradgrad._backend.codegen import cache
from gradgrad._backend.cpu.machine import jit
from gradgrad._backend.cpu.processor import host
from tests.backend.harness import Compiled


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """Runs a small graph as a new process would, and gives how many kernels that compiled."""
    machine_code = jit.machine_code

    def run(target=None):
        made = []
        monkeypatch.setattr(jit, "_loaded", {})
        monkeypatch.setattr(
            jit, "machine_code", lambda *args: made.append(args) or machine_code(*args)
        )
        Compiled(lambda x: x.tanh().sum(1), torch.randn(100, 3), target=target).check()
        return len(made)

    return run


def test_a_second_process_compiles_nothing(folder, compiles):
    assert compiles() == len(list(folder.iterdir())) > 0
    assert compiles() == 0
    assert os.name == "nt" or folder.stat().st_mode & 0o077 == 0


def test_another_processor_or_version_has_its_own_entries(folder, compiles, monkeypatch):
    count = compiles()
    assert compiles(replace(host(), features=host().features + ",-sha")) == count
    monkeypatch.setattr(cache, "versions", lambda: "newer")
    assert compiles() == count


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"\xff" * 9 + data[108:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, compiles, damage):
    count = compiles()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert compiles() == count
    assert compiles() == 0


def test_an_entry_under_the_wrong_name_is_not_used(folder):
    cache.write("first", b"code")
    (folder / "first.kernel").rename(folder / "second.kernel")
    assert cache.read("second") is None


def test_a_folder_that_cannot_be_written_costs_a_recompile(folder, compiles):
    folder.write_text("a file stands where the folder should be")
    assert compiles() == compiles() > 0


def interrupt_writes(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(os, "replace", fail)


def test_a_refused_write_leaves_nothing(folder, monkeypatch):
    interrupt_writes(monkeypatch, PermissionError)
    cache.write("key", b"code")
    assert not list(folder.iterdir())


def test_an_interrupted_write_leaves_nothing(folder, monkeypatch):
    interrupt_writes(monkeypatch, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.write("key", b"code")
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 25_000)
    monkeypatch.setattr(cache, "_writes", itertools.count(cache._WRITES_FOR_A_TRIM - 4))
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(10_000))
        os.utime(folder / f"{key}.kernel", (age, age))
    (folder / "notes.txt").write_bytes(bytes(50_000))
    assert cache.read("a") == bytes(10_000)
    cache.write("e", bytes(10_000))
    assert sorted(path.name for path in folder.iterdir()) == ["a.kernel", "e.kernel", "notes.txt"]
