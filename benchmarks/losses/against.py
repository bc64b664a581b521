"""Time the compiled step of each workload against another checkout's, in turns.

    mkdir /tmp/old && git archive COMMIT | tar -x -C /tmp/old
    python -m benchmarks.losses.against /tmp/old [NAME ...]

Ratios against eager PyTorch vary between hosts, and this one much less. Both steps are checked
against eager float64. The first step is timed in a new process, with a filled cache.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.harness import worker
from benchmarks.losses import reference, steps
from benchmarks.losses.workloads import WORKLOADS

HEADER = ("workload", "other, ms", "this, ms", "gain", "share of the peak")
HEADER += ("first step, s: eager / other / this", "step's MB: other / this")


def from_checkout(name, workload, checkout, cache):
    """The unchanged loss, compiled by the gradgrad in `checkout`."""
    sys.path.insert(0, f"{checkout}/src")
    step = steps.unchanged(name, workload, "", cache)
    assert Path(sys.modules["gradgrad"].__file__).is_relative_to(checkout)
    return step


def row(name, options, peak, gains):
    with ExitStack() as stack:

        def new():
            return stack.enter_context(worker.Worker(options.threads, 600, False))

        right, flops = new().call(reference.gradients_and_flops, name)
        firsts = [
            new().call(worker.prepare, "benchmarks.losses.steps:eager", name, "", None)[1]["cpu"]
        ]
        processes = []
        for checkout in (options.checkout.resolve(), Path(__file__).resolve().parents[2]):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            job = worker.prepare, "benchmarks.losses.against:from_checkout", name, checkout, cache
            new().call(*job)
            processes.append(new())
            gradients, seconds = processes[-1].call(*job)
            if not reference.error(gradients, right) <= reference.TOLERANCE:
                raise SystemExit(f"{checkout} has wrong gradients for {name}")
            firsts.append(seconds["cpu"])
        turns = [
            [statistics.median(each.call(worker.step_times, options.seconds)) for each in processes]
            for _ in range(options.rounds)
        ]
        memory = [each.call(worker.megabytes) for each in processes]
    other, this = map(statistics.median, zip(*turns, strict=True))
    gains.append(other / this)
    return (
        *(f"`{name}`", f"{1e3 * other:.3g}", f"{1e3 * this:.3g}", f"{other / this:.2f}×"),
        f"{flops / peak / this:.0%}",
        " / ".join(f"{seconds:.1f}" for seconds in firsts),
        " / ".join(f"{each['step']:.0f}" for each in memory if each),
    )


def main():
    from benchmarks.operators.scaling import table  # It loads gradgrad, which the workers must not.

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="a folder with another version's `src`")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="turns for each version")
    parser.add_argument("--seconds", type=float, default=0.15, help="length of a turn")
    options = parser.parse_args()
    if not (options.checkout / "src/gradgrad").is_dir():
        parser.error(f"{options.checkout} has no src/gradgrad")
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no workload named {', '.join(unknown)}")
    if min(options.threads, options.rounds, options.seconds) <= 0:
        parser.error("--threads, --rounds and --seconds must be positive")
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(options.threads)))
    with worker.Worker(options.threads, 600, False) as process:
        peak, gains = process.call(reference.peak), []
    title = f"{options.threads} threads, whose peak is {peak / 1e9:.0f} GFLOP/s"
    table(title, HEADER, (row(name, options, peak, gains) for name in options.names or WORKLOADS))
    print(f"\nGeometric mean of the gains: {statistics.geometric_mean(gains):.2f}×")


if __name__ == "__main__":
    # A stopped worker cannot end itself, so this process must live to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
