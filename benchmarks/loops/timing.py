"""One program, with gradgrad and without."""

import os
import pkgutil
import statistics
import time
from contextlib import nullcontext

import torch

import gradgrad as gg
from benchmarks.loops import LOOPS

_WARM_UP = 30
# A block runs a step eagerly until it has repeated, so fewer would not check compiled code.
_CHECKED = 3


def builder(name):
    return pkgutil.resolve_name(f"benchmarks.loops.{LOOPS[name]}")


def elapsed(train, iterations, block=nullcontext):
    start = time.perf_counter()
    with block():
        train(iterations)
    return time.perf_counter() - start


def update_error(build):
    """How far the weights end from where `higher_order()` takes them, over how far they move."""
    updates = []
    for block in (gg.higher_order, gg.compiling):
        train, parameters = build()
        start = torch.cat([p.detach().flatten() for p in parameters])
        elapsed(train, _CHECKED, block)
        updates.append(torch.cat([p.detach().flatten() for p in parameters]) - start)
    return (torch.dist(*updates) / updates[0].norm()).item()


def measure(name, cache, rounds, seconds):
    os.environ["GRADGRAD_CACHE_DIR"] = cache
    build = builder(name)
    eager, compiled = build()[0], build()[0]
    elapsed(eager, 1)  # What a library does once would count against whichever came first.
    start_up = elapsed(compiled, _WARM_UP, gg.compiling) - elapsed(eager, _WARM_UP)
    elapsed(compiled, 10, gg.compiling)
    count = max(3, round(seconds * 10 / elapsed(eager, 10)))
    turns = [(elapsed(eager, count), elapsed(compiled, count, gg.compiling)) for _ in range(rounds)]
    slow, quick = (1e3 * statistics.median(each) / count for each in zip(*turns, strict=True))
    return {
        "eager_ms": slow,
        "compiled_ms": quick,
        "ratio": statistics.median(a / b for a, b in turns),
        "start_up_s": start_up,
        "update_error": update_error(build),
    }
