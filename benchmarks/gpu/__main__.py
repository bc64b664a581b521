"""Run the audit, the tests and the benchmarks on CUDA, and write one report.

The parts run side by side, but steps are timed only once all else has ended. The exit status is 1
if the audit or a test fails, or if gradgrad has no time for some workload.
"""

import argparse
import json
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
from benchmarks.gpu.steps import LOOP_STEPS
from benchmarks.losses.race import installed
from benchmarks.losses.workloads import WORKLOADS

PARTS = ("audit", "tests", "benchmarks")
_WORKER_BYTES = 1 << 30  # Of the GPU's memory: a CUDA context, and a workload.


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}; by default, all")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    add("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS), metavar="TITLE")
    add("--pytest", default="-m 'on_device and not sweep'", help="which tests, as for pytest")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that compile or test at once")
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--seconds", type=float, default=0.06, help="length of a turn")
    add("--limit", type=float, default=150, help="CPU seconds that a compile may take")
    add("--out", type=Path, default=Path("out/gpu"), help="folder for the report")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    if min(options.jobs, options.rounds, options.seconds, options.limit) <= 0:
        parser.error("--jobs, --rounds, --seconds and --limit must be positive")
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


def table(results, titles, number):
    rows = [["workload", *titles], ["---"] + ["---:"] * len(titles)]
    for name, entries in results.items():
        cells = {title: "none" if "failure" in e else number(e) for title, e in entries.items()}
        rows.append([name, *(cells.get(title, "") for title in titles)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def benchmark_sections(results, titles):
    if steps := [title for title in titles if title not in LOOPS]:
        yield "## Milliseconds for a step"
        yield table(results, steps, lambda entry: f"{entry['ms']:.3g}")
        yield "## CPU seconds for the first steps"
        yield "Each cache is empty, but gradgrad without graphs finds the kernels made with them."
        yield table(results, steps, lambda entry: f"{entry['first']['cpu']:.0f}")
    if loops := [title for title in titles if title in LOOPS]:
        yield "## Milliseconds for a step of a whole loop, with Adam"
        yield table(results, loops, lambda entry: f"{entry['ms'] / LOOP_STEPS:.3g}")
    yield "\n".join(
        f"- {name}, {title}: {entry['failure']}"
        for name, entries in results.items()
        for title, entry in entries.items()
        if "failure" in entry
    )


def heats(options, memory):
    """The workloads and the contenders that share the memory at one time."""
    for group in (STEPS, LOOPS):
        if titles := [title for title in options.columns if title in group]:
            at_once = max(1, memory // _WORKER_BYTES // len(titles))
            for first in range(0, len(options.workloads), at_once):
                yield options.workloads[first : first + at_once], titles


def main(arguments=None):
    options, began = parse(arguments), time.monotonic()
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    options.out.mkdir(parents=True, exist_ok=True)
    checks = {part: start(part, options) for part in PARTS[:2] if part in options.parts}

    def wait():
        return [process.wait() for process in checks.values()]

    results, gpu = {}, torch.cuda.get_device_properties(0)
    try:
        if "benchmarks" in options.parts:
            race = GpuRace(
                options, lambda news: print(f"{time.monotonic() - began:4.0f} s  {news}")
            )
            host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            with tempfile.TemporaryDirectory() as caches:
                for names, titles in heats(options, min(gpu.total_memory, host * 2 // 3)):
                    for name, entries in race(names, titles, Path(caches), wait).items():
                        results.setdefault(name, {}).update(entries)
                    (options.out / "results.json").write_text(json.dumps(results, indent=1))
        failed = any(wait())
    finally:
        for process in checks.values():
            process.terminate()

    sections = [
        f"# gradgrad on {gpu.name}",
        f"PyTorch {torch.__version__}, Triton {installed('triton')}, Python "
        f"{platform.python_version()}, {options.jobs} jobs, {time.monotonic() - began:.0f} s.",
    ]
    for part, process in checks.items():
        lines = (options.out / f"{part}.log").read_text().splitlines()
        if part == "tests":
            lines = [line for line in lines[:-1] if line.startswith(("FAILED", "ERROR"))] + lines[
                -1:
            ]
        sections.append(f"## The {part}: {'FAILED' if process.returncode else 'passed'}")
        sections.append("\n".join(["```", *lines, "```"]))
    if results:
        sections += benchmark_sections(results, options.columns)
    (options.out / "report.md").write_text(report := "\n\n".join(sections), encoding="utf-8")
    print(f"{report}\n\nWritten to {options.out}")
    ours = [e for entries in results.values() for t, e in entries.items() if "gradgrad" in t]
    return int(failed or any("failure" in entry for entry in ours))


if __name__ == "__main__":
    # A stopped worker cannot end itself, so this process must live to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise SystemExit(main())
