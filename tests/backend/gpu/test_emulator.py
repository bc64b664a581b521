"""Faults that are put into kernels on purpose. Each must make a test on the mock fail."""

import itertools

import pytest
import torch

from gradgrad._backend.gpu import plan
from gradgrad._backend.gpu.assemble import phases, products, region
from gradgrad._backend.gpu.driver import DriverError
from gradgrad._backend.gpu.machine import kernel
from gradgrad._backend.gpu.machine.code import KernelCode, TilePosition
from tests.backend.cpu.test_native import slope_loss
from tests.backend.gpu.test_native import messages
from tests.backend.harness import Compiled
from tests.devices import mock
from tests.devices.mock.driver import DRIVER


@pytest.fixture(autouse=True)
def on_the_mock(on_the_gpu, monkeypatch):
    if not mock.is_installed():
        pytest.skip("these faults would end the process on a real GPU")
    monkeypatch.setattr("gradgrad._backend.gpu.native.remembered", lambda _, __, make, ___: make())
    monkeypatch.setattr(DRIVER, "seeds", itertools.count())


def small_network():
    return Compiled(slope_loss(12), torch.randn(101, 3), dynamic=False)


def check_in_every_order(compiled):
    for seed in range(3):
        DRIVER.seeds = itertools.repeat(seed)
        compiled.check()


def test_without_a_fault_the_same_check_passes():
    check_in_every_order(small_network())


@pytest.mark.parametrize("dropped", [2, 3, 4, 9])
def test_one_missing_barrier(dropped, monkeypatch):
    def emit_phases(tile, phases):
        if len(phases) > dropped + 1:
            phases = [
                *phases[:dropped],
                phases[dropped] + phases[dropped + 1],
                *phases[dropped + 2 :],
            ]
        original(tile, phases)

    original = kernel._emit_phases
    monkeypatch.setattr(kernel, "_emit_phases", emit_phases)
    with pytest.raises(AssertionError, match="not close"):
        check_in_every_order(small_network())


def test_a_barrier_that_only_some_threads_reach(monkeypatch):
    def barrier(code):
        with code.when(code.thread() < 40):
            original(code)

    original = KernelCode.barrier
    monkeypatch.setattr(KernelCode, "barrier", barrier)
    with pytest.raises(DriverError, match="LAUNCH_FAILED"):
        small_network()()


def test_values_that_share_memory_while_both_are_alive(monkeypatch):
    monkeypatch.setattr(phases, "_first_gap", lambda local, placed: 0)
    with pytest.raises(AssertionError, match="not close"):
        small_network().check()


def test_a_read_of_shared_memory_that_nothing_wrote(monkeypatch):
    def step(assembler, step):
        return [] if step is assembler._steps[0] else original(assembler, step)

    original = region.RegionAssembler._step
    monkeypatch.setattr(region.RegionAssembler, "_step", step)
    assert (
        Compiled(lambda x: x.sin().sum(0), torch.randn(5000, 3), dynamic=False)()[0].isnan().all()
    )


def test_unused_rows_in_a_sum(monkeypatch):
    monkeypatch.setattr(products, "_clears", lambda *_: [])
    with pytest.raises(AssertionError, match="not close"):
        small_network().check()


def test_a_read_past_the_last_row(monkeypatch):
    monkeypatch.setattr(TilePosition, "is_always_full", True)
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        Compiled(lambda x: x.sin().sum(), torch.randn(20_001), dynamic=False)()


@pytest.mark.parametrize(("bad", "seed"), [(24, 0), (-25, 1)])
def test_an_index_that_is_not_checked(bad, seed, monkeypatch):
    monkeypatch.setattr(TilePosition, "checked_entry", lambda _, index, *__: index)
    monkeypatch.setattr(DRIVER, "seeds", itertools.repeat(seed))
    compiled = messages()
    compiled.inputs[1][0] = bad
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        compiled()


@pytest.mark.parametrize(
    ("field", "change", "error"),
    [
        ("shared_bytes", lambda size: size // 2, "ILLEGAL_ADDRESS"),
        ("layout", lambda layout: layout + "8x", "INVALID_VALUE"),
    ],
)
def test_a_launch_that_does_not_match_its_kernel(field, change, error, monkeypatch):
    def text(*fields):
        made = original(*fields)
        return made._replace(**{field: change(getattr(made, field))})

    original = plan.KernelText
    monkeypatch.setattr(plan, "KernelText", text)
    with pytest.raises(DriverError, match=error):
        small_network()()
