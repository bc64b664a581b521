import pytest

from gradgrad._record import nested


@pytest.fixture
def nothing_is_unfit(monkeypatch):
    """Cases that share a function's code must each get to try a recording."""
    monkeypatch.setattr(nested, "_unfit", set())
    monkeypatch.setattr(nested, "_pure", set())
