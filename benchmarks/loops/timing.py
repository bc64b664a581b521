"""One program, with gradgrad and without."""

import os
import pkgutil
import statistics
from contextlib import nullcontext

import torch

import gradgrad as gg
from benchmarks.harness.timing import once
from benchmarks.loops import LOOPS

_TURNS = 10
_STEADY_TURNS = 3
# A block runs a step eagerly until it has repeated, so fewer would not check compiled code.
_CHECKED = 3


def builder(name):
    return pkgutil.resolve_name(f"benchmarks.loops.{LOOPS[name]}")


def pace(train, iterations, block=nullcontext):
    """The seconds for each iteration, in a turn of about `iterations`."""
    done = []

    def turn():
        with block():
            done.append(train(iterations) or iterations)

    return once(turn) / done[0]


def update_error(build, compiling=gg.compiling):
    """How far the weights end from where `higher_order()` takes them, over how far they move."""
    updates = []
    for block in (gg.higher_order, compiling):
        train, parameters = build()
        start = torch.cat([p.detach().flatten() for p in parameters])
        pace(train, _CHECKED, block)
        updates.append(torch.cat([p.detach().flatten() for p in parameters]) - start)
    return (torch.dist(*updates) / updates[0].norm()).item()


def _iterations_in(seconds, train):
    pace(train, 2)  # What a library does once would count against whichever came first.
    count = 1
    while (each := pace(train, count)) * count < seconds / 4:
        count *= 3
    return max(1, round(seconds / each))


def measure(name, cache, seconds, quick, *, builder=builder, compiling=gg.compiling):
    """A run that takes eager mode about `seconds`, from an empty cache, and the pace after it.

    With `quick`, eager mode takes every third turn of the run, and the later turns are shorter.
    """
    os.environ["GRADGRAD_CACHE_DIR"] = cache
    build = builder(name)
    count = _iterations_in(seconds / _TURNS, build()[0])
    eager, compiled, block = build()[0], build()[0], compiling()
    theirs, ours = [], []
    for turn in range(_TURNS):
        if not quick or turn % 3 == 1:
            theirs.append(pace(eager, count))
        ours.append(pace(compiled, count, lambda: block))
    short = -(-count // 3) if quick else count
    steady = [
        (pace(eager, short), pace(compiled, short, lambda: block)) for _ in range(_STEADY_TURNS)
    ]
    slow, fast = (statistics.median(each) for each in zip(*steady, strict=True))
    return {
        "eager_ms": 1e3 * slow,
        "compiled_ms": 1e3 * fast,
        "steady": statistics.median(a / b for a, b in steady),
        "whole": statistics.mean(theirs) / statistics.mean(ours),
        "start_up_s": max(0.0, count * (sum(ours) - _TURNS * fast)),
        "update_error": update_error(build, compiling),
    }
