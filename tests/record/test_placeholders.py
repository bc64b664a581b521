"""A placeholder's shell is used again only if nothing could tell."""

import weakref

import pytest
import torch

import gradgrad as gg
from gradgrad._record.placeholders import HANDLES


def test_a_step_uses_the_shells_that_the_last_one_dropped():
    w, seen = torch.ones(3, requires_grad=True), []
    with gg.compiling():
        for _ in range(3):
            seen.append(weakref.getweakrefs(y := w.sin())[0])
            loss = y.sum()
            del y
            loss.backward()
    assert seen[1] is seen[2]
    assert not HANDLES


def _as_a_gradient(y):
    holder = torch.zeros(3)
    holder.grad = y
    return lambda: holder.grad


@pytest.mark.parametrize("hold", [lambda y: lambda: y, _as_a_gradient], ids=["python", "c++"])
def test_one_that_is_held_keeps_its_value(hold):
    w, held = torch.ones(3, requires_grad=True), []
    with gg.compiling():
        for step in range(5):
            held.append(hold((w * step).detach().clone()))
            w.sin().sum().backward()
    assert [each()[0].item() for each in held] == [0, 1, 2, 3, 4]


def test_no_attribute_or_weak_reference_passes_to_a_later_result():
    w, references = torch.ones(3, requires_grad=True), []
    with gg.compiling():
        for _ in range(4):
            a, b = w.sin(), w.cos()
            assert not hasattr(a, "label") and not hasattr(b, "label")
            assert all(reference() is None for reference in references)
            a.label, references = "mine", [weakref.ref(b)]
            loss = (a * b).sum()
            del a, b
            loss.backward()
