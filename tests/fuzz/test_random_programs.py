"""Seeded random programs: a few on every commit, and over 10,000 in the sweep."""

import shutil

import pytest

from tests.fuzz.judges import verdict

QUICK = {"compiled": 6, "rewritten": 4, "taylor": 50, "pointwise": 20, "check": 15}
LONG = {"compiled": 200, "rewritten": 200, "taylor": 7_000, "pointwise": 2_000, "check": 800}
BATCH = 100


def assert_mostly_judged(judge, seeds):
    verdicts = [verdict(judge, seed) for seed in seeds]
    excused = sum(found in ("ill-conditioned", "not finite") for found in verdicts)
    assert excused <= len(verdicts) // 10
    if judge == "check":
        assert verdicts.count("quiet, and found a cut") > len(verdicts) // 4


@pytest.mark.parametrize("judge", QUICK)
def test_a_few(judge):
    assert_mostly_judged(judge, range(QUICK[judge]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("judge", "first"),
    [(judge, first) for judge, count in LONG.items() for first in range(0, count, BATCH)],
)
def test_many(judge, first):
    assert_mostly_judged(judge, range(first, first + BATCH))


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_many_through_inductor(first):
    """Each program takes Inductor about 15 seconds, so there are fewer."""
    assert_mostly_judged("inductor", range(first, first + 10))
