import pytest
import torch

import gradgrad as gg
from gradgrad._backend.codegen import cache, listings, plans
from tests.backend.harness import Compiled, threads


@pytest.fixture
def schedules(tmp_path, monkeypatch):
    """Checks a function as a new process would run it, and gives how often it was scheduled."""
    monkeypatch.setenv("GRADGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(listings, "_FEWEST_NODES", 0)
    make_schedule = plans.make_schedule

    def run(fn, rows=100, **options):
        made = []
        monkeypatch.setattr(plans, "make_schedule", lambda *a: made.append(a) or make_schedule(*a))
        Compiled(fn, torch.randn(rows, 3, requires_grad=True), **options).check()
        return len(made)

    return run


def loss(number=2.0, constant=(1.0, 2.0, 3.0)):
    """It has a constant, and an operator that is left to PyTorch."""
    return lambda x: (x * number * torch.tensor(constant)).lgamma().tanh().sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_same_graph_is_scheduled_once(schedules, dynamic):
    assert [schedules(loss(), dynamic=dynamic) for _ in range(2)] == [1, 0]


def test_whatever_decides_a_plan_has_an_entry_of_its_own(schedules, monkeypatch):
    assert schedules(loss())
    assert schedules(loss(number=2.5))
    assert schedules(loss(constant=(1.0, 2.0, 4.0)))
    assert schedules(loss(), rows=5000)
    with threads(torch.get_num_threads() + 1):
        assert schedules(loss())
    monkeypatch.setattr(cache, "versions", lambda: "newer")
    assert schedules(loss())


def test_a_damaged_entry_is_scheduled_again_and_mended(schedules, tmp_path):
    schedules(loss())
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [schedules(loss()) for _ in range(2)] == [1, 0]


def test_a_plan_that_holds_another_program_is_not_kept(schedules):
    def looped(x):
        last, _ = gg.scan(lambda c, row: (c.sin() + row, c), x[0], x, recompute=True)
        return last.sum()

    first = schedules(looped, rows=4)
    assert 0 < schedules(looped, rows=4) <= first
