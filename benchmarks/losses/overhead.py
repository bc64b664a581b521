"""What `higher_order()` adds to an eager step that PyTorch already gets right.

python -m benchmarks.losses.overhead [NAME ...]
"""

import argparse

import gradgrad as gg
from benchmarks.harness.memory import keep_freed_memory
from benchmarks.losses.reference import make
from benchmarks.losses.workloads import WORKLOADS
from benchmarks.operators.scaling import milliseconds, table

# PyTorch alone raises on this one.
NAMES = [name for name in WORKLOADS if name != "attention_penalty"]


def row(name, seconds):
    model, loss, args = make(name)
    losses = [lambda args, f=f: f(*args) for f in (loss, gg.higher_order()(loss))]
    plain, mended = milliseconds(model, losses, args, seconds)
    return f"`{name}`", plain, mended, f"{mended / plain:.2f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(NAMES)}")
    parser.add_argument("--seconds", type=float, default=4.0, help="time spent on each row")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no workload named {', '.join(unknown)}")
    keep_freed_memory()
    table(
        "Milliseconds an eager step",
        ("workload", "PyTorch", "under `higher_order()`", "ratio"),
        (row(name, options.seconds) for name in options.names or NAMES),
    )
