"""The short way of noting a call, against the full way."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._record import mode, repeats
from gradgrad._record.cursor import forget_trails
from gradgrad._record.placeholders import HANDLES
from gradgrad._record.recording import cut, never, reach

SETTINGS = [nullcontext, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
CALLS = {
    "layer": lambda h, w, n: F.linear(h, w),
    "method": lambda h, w, n: h.sum(n % 2, keepdim=n > 1),
    "operand": lambda h, w, n: h * (n + 0.5),
    "reflected": lambda h, w, n: n - h,
    "whole or not": lambda h, w, n: h ** (n / 2 + 1),
    "slice": lambda h, w, n: h[:, n:],
    "list": lambda h, w, n: torch.cat([h, w][: 1 + n % 2]),
    "several": lambda h, w, n: h.chunk(n + 1, 1)[-1],
    "dtype": lambda h, w, n: h.to((torch.float32, torch.float64)[n % 2]),
    "keyword": lambda h, w, n: torch.add(h, h, alpha=n),
}


def noted(call):
    """The recording and the layout that `call` gives, under each of many conditions in turn."""
    found = []
    with gg.compiling():
        for _ in range(2):
            for setting in SETTINGS:
                for rows, n in [(4, 0), (4, 1), (5, 2), (1, 1), (4, 2)]:
                    w = torch.ones(3, 3, requires_grad=True)
                    h = torch.ones(rows, 3) @ w
                    with setting():
                        y = call(h, w, n)
                    handle = HANDLES[id(y)]
                    recording = cut(reach([handle.slot], never, set()))
                    found.append((recording.structure, recording.numbers, handle.slot.layout))
                    found.append([view.numbers for view in handle.path])
    return found


@pytest.mark.parametrize("name", CALLS)
def test_it_notes_what_the_full_way_notes(name, monkeypatch):
    repeats.PATTERNS.clear()
    forget_trails()
    with monkeypatch.context() as patch:
        patch.setattr(mode, "learn", lambda *call: None)
        in_full = noted(CALLS[name])
    assert not repeats.PATTERNS
    assert noted(CALLS[name]) == in_full
    assert repeats.PATTERNS


def test_a_known_step_takes_the_short_way_throughout():
    w, counts = torch.ones(3, 3, requires_grad=True), []
    with gg.compiling():
        for rows in (4, 4, 7):
            recorder = mode.recording_mode().recorder
            before = recorder.noted_in_full
            (torch.ones(rows, 3) @ w).tanh().sum(1).mul(rows / 10).mean().backward()
            counts.append(recorder.noted_in_full - before)
    assert counts[1:] == [0, 0]
