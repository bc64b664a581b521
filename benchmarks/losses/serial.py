"""How much of each compiled step is serial, and what that leaves of many cores.

    python -m benchmarks.losses.serial [NAME ...] [--cores 16]

The plan for that many cores runs on one, a thread's share at a time. The estimate counts only the
longest share of each region. It leaves out the memory bandwidth that real cores compete for, and
the few microseconds that it takes to start a team.
"""

import argparse
import ctypes
import time
from unittest import mock

import torch

import gradgrad as gg
from benchmarks.harness.memory import keep_freed_memory
from benchmarks.losses.reference import make
from benchmarks.losses.workloads import WORKLOADS
from benchmarks.operators.scaling import table


class Turns:
    """Stands in for GNU OpenMP, and keeps the seconds of each thread of each team."""

    def __init__(self, cores):
        self.cores, self.thread, self.teams = cores, 0, []
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self.entries = [
            ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, pointer), pointer)(self._parallel),
            ctypes.CFUNCTYPE(number)(lambda: self.thread),
            ctypes.CFUNCTYPE(number)(lambda: cores),
        ]

    def _parallel(self, work, job):
        begun, shares = time.thread_time(), []
        for self.thread in range(self.cores):  # noqa: B020
            start = time.thread_time()
            work(job)
            shares.append(time.thread_time() - start)
        self.teams.append((time.thread_time() - begun, *shares))

    def addresses(self):
        return [ctypes.cast(entry, ctypes.c_void_p).value for entry in self.entries]


def row(name, turns):
    model, loss, args = make(name)
    compiled, serial, teams = gg.compile(loss, strict=True), [], []
    for _ in range(12):
        model.zero_grad()
        turns.teams, start = [], time.thread_time()
        compiled(*args).backward()
        serial.append(time.thread_time() - start - sum(team[0] for team in turns.teams))
        teams.append([team[1:] for team in turns.teams])
    shares = torch.tensor(teams[2:]).reshape(10, len(turns.teams), turns.cores).amin(0)
    whole, longest = (min(serial) + t.sum().item() for t in (shares, shares.amax(1)))
    return f"`{name}`", 1e3 * whole, f"{min(serial) / whole:.1%}", f"{whole / longest:.1f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--cores", type=int, default=16)
    options = parser.parse_args()
    if options.cores < 2 or set(options.names) - set(WORKLOADS):
        parser.error("give at least 2 cores, and only names of workloads")
    keep_freed_memory()
    torch.set_num_threads(1)
    turns = Turns(options.cores)
    with (
        mock.patch("gradgrad._backend.cpu.assemble.plan.openmp", turns.addresses),
        mock.patch("torch.get_num_threads", lambda: options.cores),
    ):
        header = (
            "workload",
            "ms of work",
            "serial share",
            f"estimated gain from {turns.cores} cores",
        )
        table("The serial share", header, (row(name, turns) for name in options.names or WORKLOADS))
