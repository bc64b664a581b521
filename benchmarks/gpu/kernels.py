"""Print what each workload's native kernels take, as NVIDIA's assembler counts it. It needs no GPU.

The kernels are planned for each card's limits, compiled to PTX, and given to `ptxas`. The driver
runs the same assembler when it loads a kernel, so its time counts as compile time. The exit status
is 1 if a workload misses its budget.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import NamedTuple
from unittest.mock import patch

import torch

import gradgrad as gg
from benchmarks.losses import reference
from benchmarks.losses.workloads import WORKLOADS
from gradgrad._backend.gpu.driver import Card
from gradgrad._backend.gpu.instructions import Uncovered
from gradgrad._backend.gpu.native import new_listing, unsuitable
from gradgrad._backend.gpu.target import GpuTarget
from gradgrad._backend.prune import prune
from gradgrad._backend.replay import Replay
from gradgrad._backend.windows import widened

CARDS = {
    "T4": Card((7, 5), 40, 64 << 10, 64 << 10, 4 << 20),
    "A100": Card((8, 0), 108, 163 << 10, 164 << 10, 40 << 20),
    "H100": Card((9, 0), 132, 227 << 10, 228 << 10, 50 << 20),
}
EQUATIONS = ("burgers", "navier_stokes", "kuramoto", "poisson", "eikonal")


class Needs(NamedTuple):
    """Registers and shared memory are the most that any one kernel takes."""

    launches: int
    registers: int
    spilled_bytes: int
    shared_kb: float
    workspace_mb: float
    seconds: float  # Of CPU time, from the graph to machine code.


BUDGETS = {
    name: {"launches": 4, "spilled_bytes": 0, "shared_kb": 99, "seconds": 10} for name in EQUATIONS
} | {"gru_penalty": {"launches": 12}}


def graph_of(name):
    """What `gg.compile` hands to a back end for one step of the workload."""
    graphs = []

    def build(graph, **options):
        graphs.append(prune(graph))
        return Replay(graphs[-1])

    _, loss, args = reference.make(name)
    with patch("gradgrad._backend.backends.build", build):
        gg.compile(loss, backend="native")(*args).backward()
    (graph,) = graphs
    return widened(graph)


def assembled(ptx, card):
    """The registers of each thread, and the bytes of them that spill."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(ptx)
        command = ["ptxas", "-v", "-arch=sm_{}{}".format(*card.capability), source.name]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [
        int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill stores")
    ]


def _cpu_seconds():
    return time.process_time() + sum(getrusage(RUSAGE_CHILDREN)[:2])


def needs_of(graph, card):
    """Raises `Uncovered` if the graph goes to Inductor."""
    if reason := unsuitable(graph):
        raise Uncovered(reason)
    began, sizes = _cpu_seconds(), tuple(graph.sizes.values())
    # The kernels do not depend on which device holds the tensors.
    listing = new_listing(graph, sizes, GpuTarget(card, torch.device("cpu")))
    registers, spills = zip(*(assembled(k.ptx, card) for k in listing.kernels), strict=True)
    _, workspace, *_ = listing.measure.function("sizes")(sizes)
    shared = max(kernel.shared_bytes for kernel in listing.kernels)
    counts = len(listing.kernels), max(registers), sum(spills)
    return Needs(*counts, shared / 1024, workspace / 2**20, _cpu_seconds() - began)


def misses(name, needs):
    return [field for field, most in BUDGETS.get(name, {}).items() if getattr(needs, field) > most]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.kernels", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    options = parser.parse_args(arguments)
    if not shutil.which("ptxas"):
        parser.error("ptxas is not on the PATH. It comes with the CUDA toolkit.")
    titles = "launches", "registers", "spilled bytes", "shared kB", "workspace MB", "seconds"
    print(f"| workload | card | {' | '.join(titles)} |\n| --- | --- |{' ---: |' * len(titles)}")
    notes, has_missed = [], False
    for name in options.workloads:
        graph = graph_of(name)
        for card in options.cards:
            try:
                needs = needs_of(graph, CARDS[card])
            except Uncovered as reason:
                notes.append(f"- {name}, {card}: it goes to Inductor, as {reason}")
                continue
            cells = [*(f"{number:.0f}" for number in needs[:-1]), f"{needs.seconds:.1f}"]
            print(f"| {name} | {card} | {' | '.join(cells)} |", flush=True)
            if missed := misses(name, needs):
                notes.append(f"- {name}, {card}: OVER ITS BUDGET in {', '.join(missed)}")
                has_missed = True
    print("", *notes, sep="\n")
    return int(has_missed)


if __name__ == "__main__":
    raise SystemExit(main())
