"""Time a training step of each workload under gradgrad and its peers.

Every contender gets a process of its own and the same threads. Its gradients are checked against
eager float64, and then the contenders are timed in turns. JAX needs `pip install ".[peers]"`.

The peers' compile caches are kept between runs, with what it cost to fill them, and a compile that
ran out of time is tried again only under a higher limit. Delete that folder to measure them anew.
gradgrad starts from an empty cache on every run.
"""

import argparse
import json
import os
import platform
import re
import signal
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from benchmarks.losses import reference, report
from benchmarks.losses.contenders import CONTENDERS
from benchmarks.losses.race import Race, installed
from benchmarks.losses.workloads import WORKLOADS


def parse(arguments):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(
        "python -m benchmarks.losses",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)}")
    add("--contenders", "-c", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--threads", type=int, default=cores)
    add("--rounds", type=int, default=5, help="turns for each contender")
    add("--seconds", type=float, default=0.15, help="length of a turn")
    add("--limit", type=float, default=150, help="CPU seconds that a compile may take")
    add("--stock-malloc", action="store_true", help="let glibc return freed pages between steps")
    add("--out", type=Path, default=Path("out/bench"), help="folder for the results")
    add("--caches", type=Path, default=Path("out/bench/caches"), help="the peers' compile caches")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"no workload named {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(options.threads, options.rounds, options.seconds, options.limit) <= 0:
        parser.error("--threads, --rounds, --seconds and --limit must be positive")
    options.contenders = [key for key in CONTENDERS if key in options.contenders]
    return options


def processor():
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor() or platform.machine()


def main(arguments=None):
    options = parse(arguments)
    # The workers' libraries read these when they load.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(options.threads)))
    options.out.mkdir(parents=True, exist_ok=True)
    packages = ("torch", "jax", "folx", "llvmlite")
    run = {
        "processor": processor(),
        "threads": options.threads,
        "malloc": "stock malloc" if options.stock_malloc else "malloc keeps freed memory",
        "versions": {name: installed(name) for name in packages if installed(name)},
        "contenders": options.contenders,
        "workloads": {},
    }
    with tqdm(options.names or WORKLOADS, unit="workload") as names:
        race = Race(options, names.set_description)
        with race.worker() as process:
            run["peak"] = process.call(reference.peak)
        for name in names:
            run["workloads"][name] = race(name)
            # Written after each workload, so that an interrupted run leaves what it found.
            (options.out / "results.json").write_text(json.dumps(run, indent=1))
            (options.out / "results.md").write_text(report.markdown(run), encoding="utf-8")
    print(report.markdown(run))
    if "eager" in options.contenders and len(options.contenders) > 1:
        report.chart(run, options.out / "chart.png")
    print(f"Written to {options.out}")
    entries = [entry for result in run["workloads"].values() for entry in result["entries"]]
    return int(any("failure" in entry and entry["contender"] in report.OURS for entry in entries))


if __name__ == "__main__":
    # A stopped worker cannot end itself, so this process must live to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise SystemExit(main())
