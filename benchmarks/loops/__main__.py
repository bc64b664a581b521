"""Time whole iterations of each program inside `gg.compiling()`, against the same program without.

Both run in one process and take turns. The libraries come with `pip install ".[loops]"`.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from tqdm import tqdm

from benchmarks.harness.worker import Failure, Worker
from benchmarks.loops import LOOPS, timing
from benchmarks.losses.report import figure, table, times

_CPU_SECONDS = 900


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(LOOPS)}")
    add("--threads", type=int, default=os.cpu_count())
    add("--rounds", type=int, default=3, help="turns for each of the two")
    add("--seconds", type=float, default=2, help="length of an eager turn")
    add("--out", type=Path, default=Path("out/bench"), help="folder for the results")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in LOOPS]:
        parser.error(f"no program named {', '.join(unknown)}; choose from {', '.join(LOOPS)}")
    if min(options.threads, options.rounds, options.seconds) <= 0:
        parser.error("--threads, --rounds and --seconds must be positive")
    return options


def row(name, result):
    if "failure" in result:
        return [f"`{name}`", result["failure"], "", "", "", ""]
    return [
        f"`{name}`",
        figure(result["eager_ms"]),
        figure(result["compiled_ms"]),
        times(result["ratio"]),
        f"{result['start_up_s']:.0f}",
        f"{result['update_error']:.0e}",
    ]


def markdown(results):
    header = ["program", "eager, ms", "gradgrad, ms", "speed", "compiling, s", "update error"]
    text = table(header, [row(name, result) for name, result in results.items()])
    ratios = [result["ratio"] for result in results.values() if "ratio" in result]
    mean = f"\n\nGeometric mean: {times(statistics.geometric_mean(ratios))}" if ratios else ""
    return text + mean


def main(arguments=None):
    options, results = parse(arguments), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in tqdm(options.names or LOOPS, unit="program"):
        with (
            tempfile.TemporaryDirectory() as cache,
            Worker(options.threads, _CPU_SECONDS, stock_malloc=True) as process,
        ):
            try:
                job = name, cache, options.rounds, options.seconds
                results[name] = process.call(timing.measure, *job)
            except Failure as failure:
                results[name] = {"failure": str(failure)}
        (options.out / "loops.json").write_text(json.dumps(results, indent=1))
        (options.out / "loops.md").write_text(markdown(results), encoding="utf-8")
    print(markdown(results))
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
