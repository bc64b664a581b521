"""Both uses of the search find a variable wherever Python keeps it, and at any depth."""

from functools import partial
from types import SimpleNamespace

import pytest
from torch import nn

from gradgrad._effects.reachable import reachable
from gradgrad._effects.state import Reach


def in_a_closure(box):
    return lambda: box


def in_a_global(box):
    return eval("lambda: box", {"box": box, "__name__": __name__})


def in_a_class(wrap):
    def hide(box):
        return type(
            "Holder", (), {"get": wrap(lambda *_: box), "__call__": lambda self: self.get}
        )()

    return hide


def in_a_module(box):
    class Outer(nn.Module):
        def forward(self):
            return self.inner.box

    outer = Outer()
    outer.inner = nn.Identity()
    outer.inner.box = box
    return outer


def in_a_method(box):
    class Owner:
        def get(self):
            return self.box

    owner = Owner()
    owner.box = box
    return owner.get


def deep_down(box):
    for _ in range(30):
        box = {"next": [(box,)]}
    return lambda: box


def in_a_namespace(box):
    space = SimpleNamespace(box=box)
    return lambda: space.box


PLACES = {
    "closure": (in_a_closure, "box"),
    "global": (in_a_global, "box"),
    "default": (lambda box: lambda given=box: given, "given"),
    "keyword default": (lambda box: lambda *, given=box: given, "given"),
    "partial": (lambda box: partial(lambda given: given, box), "given"),
    "partial keyword": (lambda box: partial(lambda given: given, given=box), "given"),
    "method": (in_a_method, "self.box"),
    "namespace": (in_a_namespace, "space.box"),
    "module": (in_a_module, "f.inner.box"),
    "staticmethod": (in_a_class(staticmethod), "box"),
    "classmethod": (in_a_class(classmethod), "box"),
    "property": (in_a_class(property), "box"),
    "deep": (deep_down, "box" + "['next'][0][0]" * 30),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_variable_is_named_as_the_user_would_spell_it(place):
    hide, name = PLACES[place]
    found = reachable([("f", hide(box := [0]))])
    assert next(name for _, name, thing in found if thing is box) == name


@pytest.mark.parametrize("place", PLACES)
def test_the_proof_holds_until_the_variable_changes(place):
    proof = Reach([PLACES[place][0](box := [0])])
    assert proof.unknown is None and proof.holds()
    box[0] = 1
    assert not proof.holds()


def test_what_ends_the_proof_does_not_end_the_naming():
    stream, box = iter([1]), [0]

    def f():
        return stream, box

    assert Reach([f]).unknown == "a list_iterator"
    assert {"stream", "box[0]"} <= {name for _, name, _ in reachable([("f", f)])}


def test_a_variable_that_is_not_set_yet():
    def f():
        return later

    assert Reach([f]).unknown == "a variable that is not set yet"
    assert [name for _, name, _ in reachable([("f", f)])] == ["f"]
    later = None


def test_naming_does_not_wander_through_a_data_set():
    rows = [[0.0] * 1000] * 1000
    assert len(reachable([("rows", rows)])) == 201
