"""Patches beside those of other libraries."""

from types import ModuleType

import pytest

from gradgrad._autodiff.patches import Patches


def tagged(tag, inner):
    return lambda: [tag, *inner()]


@pytest.fixture
def owner():
    module = ModuleType("owner")
    module.call = list
    return module


@pytest.fixture
def patches(owner):
    ours = Patches()
    ours.add(owner, "call", lambda original: tagged("ours", original))
    return ours


def test_the_last_user_restores(owner, patches):
    with patches.applied():
        with patches.applied():
            lease = patches.lease()
        assert owner.call() == ["ours"]
    assert owner.call() == ["ours"]
    del lease
    assert owner.call is list


def test_a_later_patch_stays_and_ours_is_not_doubled(owner, patches):
    with patches.applied():
        beneath, owner.call = owner.call, tagged("theirs", owner.call)
    with patches.applied():
        assert owner.call() == ["theirs", "ours"]
    assert owner.call() == ["theirs", "ours"]
    owner.call = beneath
    with patches.applied():
        assert owner.call() == ["ours"]
    assert owner.call is list


def test_ours_comes_back_after_an_earlier_patch_has_been_undone_over_it(owner, patches):
    owner.call = tagged("theirs", list)
    with patches.applied():
        owner.call = list
    with patches.applied():
        assert owner.call() == ["ours"]
    assert owner.call is list


def test_an_inherited_class_method_is_inherited_again():
    class Base:
        @classmethod
        def name(cls):
            return cls.__name__

    class Child(Base):
        pass

    patches = Patches()
    patches.add(Child, "name", lambda old: classmethod(lambda cls: old.__func__(cls).upper()))
    with patches.applied():
        assert (Base.name(), Child.name()) == ("Base", "CHILD")
    assert "name" not in vars(Child)
