"""Run the benchmarks, the audit and the tests on CUDA, and write one report.

The most important results come first, and the report is written after each, so a run that is cut
short keeps them. Nothing else runs while a step is timed. The exit status is 1 if the audit or a
test fails, or if gradgrad has no time for some workload.
"""

import argparse
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu.race import COLUMNS, LOOPS, STEPS, GpuRace
from benchmarks.gpu.report import PROGRAM_GOALS, STEP_GOALS, Report
from benchmarks.loops import LOOPS as PROGRAMS
from benchmarks.losses.race import installed
from benchmarks.losses.workloads import WORKLOADS

_CHECKS = ("audit", "tests")
PARTS = ("benchmarks", "programs", *_CHECKS)
_PROGRAM_FORMS = ("native, graphs", "native", "Inductor, graphs")
_PACKAGES = ("torch", "triton", "jax", "llvmlite")
_WORKER_BYTES = 1 << 30  # Of the GPU's memory: a CUDA context, and a workload.


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}; by default, all")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), metavar="NAME")
    add("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS), metavar="TITLE")
    add("--pytest", default="-m 'on_device and not sweep'", help="which tests, as for pytest")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that compile or test at once")
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--seconds", type=float, default=0.06, help="length of a turn")
    add("--program-seconds", type=float, default=20, help="of a whole program in eager mode")
    add("--limit", type=float, default=150, help="CPU seconds that a compile may take")
    add("--out", type=Path, default=Path("out/gpu"), help="folder for the report")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if (
        min(options.jobs, options.rounds, options.seconds, options.program_seconds, options.limit)
        <= 0
    ):
        parser.error("--jobs, --rounds, --seconds, --program-seconds and --limit must be positive")
    if not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} sees no CUDA device")
    options.parts = options.parts or PARTS
    return options


def start(part, options):
    workers = max(1, options.jobs // (2 if "benchmarks" in options.parts else 1))
    tests = f"pytest -q --tb=short --device cuda -n {workers} {options.pytest}"
    command = tests if part == "tests" else "gradgrad audit --device cuda"
    with (options.out / f"{part}.log").open("w") as log:
        arguments = [sys.executable, "-m", *shlex.split(command)]
        return subprocess.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)


def heats(names, titles, memory):
    """The workloads and the contenders that share the memory at one time."""
    at_once = max(1, memory // _WORKER_BYTES // max(1, len(titles)))
    for first in range(0, len(names) if titles else 0, at_once):
        yield names[first : first + at_once], titles


def agenda(options, memory):
    """What to do, in order: `("steps", names, titles)`, `("program", name)` or `("checks",)`."""
    names = options.workloads * ("benchmarks" in options.parts)
    programs = options.programs * ("programs" in options.parts)
    steps, loops = ([t for t in options.columns if t in group] for group in (STEPS, LOOPS))
    with_goals = [name for name in STEP_GOALS if name in names]
    # The very first workload races alone, so that its figures wait for no other's compile.
    for group in with_goals[:1], with_goals[1:]:
        yield from (("steps", *heat) for heat in heats(group, steps, memory))
    yield from (("program", name) for name in programs if name in PROGRAM_GOALS)
    yield ("checks",)
    for group, titles in (
        ([name for name in names if name not in with_goals], steps),
        (names, loops),
    ):
        yield from (("steps", *heat) for heat in heats(group, titles, memory))
    yield from (("program", name) for name in programs if name not in PROGRAM_GOALS)


def main(arguments=None):
    options, began = parse(arguments), time.monotonic()
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    options.out.mkdir(parents=True, exist_ok=True)
    gpu, checks = torch.cuda.get_device_properties(0), {}
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = ", ".join(f"{name} {installed(name) or 'is missing'}" for name in _PACKAGES)

    def heading():
        took = f"{options.jobs} jobs, {time.monotonic() - began:.0f} s"
        return (
            f"# gradgrad on {gpu.name}\n\nPython {platform.python_version()}, {versions}; {took}."
        )

    def progress(news):
        print(f"{time.monotonic() - began:4.0f} s  {news}")

    def wait_for_checks():
        for part, process in checks.items():
            report.checks[part] = process.wait()
            report.write()

    report, race = Report(options.out, heading), GpuRace(options, progress)
    try:
        with tempfile.TemporaryDirectory() as caches:
            for kind, *what in agenda(options, min(gpu.total_memory, host * 2 // 3)):
                if kind == "checks":  # They run while the next contenders compile.
                    checks |= {
                        part: start(part, options) for part in _CHECKS if part in options.parts
                    }
                elif kind == "steps":
                    for name, entries in race(*what, Path(caches), wait_for_checks):
                        report.steps.setdefault(name, {}).update(entries)
                        report.write()
                else:
                    wait_for_checks()
                    for form in _PROGRAM_FORMS:
                        progress(f"{what[0]}: {form}")
                        entry = race.program(*what, form, Path(caches, *what, form))
                        report.programs.setdefault(*what, {})[form] = entry
                        report.write()
        wait_for_checks()
    finally:
        for process in checks.values():
            process.terminate()
    print(f"{report.write()}\n\nWritten to {options.out}")
    ours = [
        entry
        for entries in report.steps.values()
        for title, entry in entries.items()
        if title.startswith(("native", "Inductor"))
    ]
    return int(any(report.checks.values()) or any("failure" in entry for entry in ours))


if __name__ == "__main__":
    # A stopped worker cannot end itself, so this process must live to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise SystemExit(main())
