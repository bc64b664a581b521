"""The proof that a function still reads the same state."""

import enum

import pytest

from gradgrad._effects.state import Reach


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.Flag])
@pytest.mark.parametrize("read", ["method", "property", "call", "attribute"])
def test_an_enum_does_not_hide_what_its_methods_read(base, read):
    config = {"weight": 1.0}

    class Term(base):
        PDE = 1

        def method(self):
            return config["weight"]

        def __call__(self):
            return config["weight"]

        weight = property(method)

    term = Term.PDE
    term.config = config
    functions = {
        "method": lambda: term.method(),
        "property": lambda: term.weight,
        "call": lambda: term(),
        "attribute": lambda: term.config["weight"],
    }
    reach = Reach([functions[read]])
    assert reach.unknown is None and reach.holds()
    config["weight"] = 2.0
    assert not reach.holds()


def test_a_change_inside_the_value_of_an_enum_is_seen():
    term = enum.Enum("Term", {"PDE": [1.0]}).PDE
    reach = Reach([lambda: term.value[0]])
    assert reach.unknown is None and reach.holds()
    term.value[0] = 2.0
    assert not reach.holds()
