"""Time whole iterations of each program inside `gg.compiling()`, against the same program without.

Both run in one process and take turns. "Whole run" is the gain from an empty cache, compiling
included, and "steady" is the gain after that run. Each result is written as it comes. The
libraries come with `pip install ".[loops]"`.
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
    add("--seconds", type=float, default=30, help="how long a whole run takes in eager mode")
    add("--quick", action="store_true", help="time eager mode on a third of each run")
    add("--out", type=Path, default=Path("out/bench"), help="folder for the results")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in LOOPS]:
        parser.error(f"no program named {', '.join(unknown)}; choose from {', '.join(LOOPS)}")
    if min(options.threads, options.seconds) <= 0:
        parser.error("--threads and --seconds must be positive")
    return options


def row(name, result):
    if "failure" in result:
        return [f"`{name}`", result["failure"], "", "", "", "", ""]
    return [
        f"`{name}`",
        figure(result["eager_ms"]),
        figure(result["compiled_ms"]),
        times(result["steady"]),
        times(result["whole"]),
        f"{result['start_up_s']:.0f}",
        f"{result['update_error']:.0e}",
    ]


def markdown(results):
    header = ["program", "eager, ms", "gradgrad, ms", "steady", "whole run", "start, s", "error"]
    text = table(header, [row(name, result) for name, result in results.items()])
    if timed := [result for result in results.values() if "failure" not in result]:
        steady, whole = (
            times(statistics.geometric_mean(result[key] for result in timed))
            for key in ("steady", "whole")
        )
        text += f"\n\nGeometric means of {len(timed)}: {steady} steady, {whole} for a whole run"
    return text


def main(arguments=None):
    options, results = parse(arguments), {}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in tqdm(options.names or LOOPS, unit="program"):
        with (
            tempfile.TemporaryDirectory() as cache,
            Worker(options.threads, _CPU_SECONDS, stock_malloc=True) as process,
        ):
            try:
                job = name, cache, options.seconds, options.quick
                results[name] = process.call(timing.measure, *job)
            except Failure as failure:
                results[name] = {"failure": str(failure)}
        tqdm.write(" | ".join(row(name, results[name])))
        (options.out / "loops.json").write_text(json.dumps(results, indent=1))
        (options.out / "loops.md").write_text(markdown(results), encoding="utf-8")
    print(markdown(results))
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
