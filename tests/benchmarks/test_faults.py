"""The sweep of planted faults: its edits are valid Python, and it tells a find from a miss."""

import ast

import pytest

from benchmarks.faults.__main__ import outcome, programs
from benchmarks.faults.planting import FAULTS, MARK


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_a_place_in_several_programs(fault):
    planted = list(filter(None, map(FAULTS[fault][1], programs().values())))
    assert len(planted) >= 5
    for source in planted:
        ast.parse(source)
        assert f"{MARK}\n" in source


@pytest.mark.sweep
def test_outcomes(monkeypatch):
    source = programs()["sum_of_slopes"]
    assert outcome(source, None)[0] == "quiet"
    assert outcome(source, "never zeroed")[0] == "found"
    monkeypatch.setitem(FAULTS, "harmless", ({"inert_term"}, lambda source: source + MARK))
    assert outcome(source, "harmless")[0] == "missed"
