"""Judge PyTorch's own operators and layers to order 3, in all 14 mixes of modes.

`python -m tests.twins.sweep [--alone] [--layers] [--log FILE] [NAME ...]` prints the counts that
docs/operators.md quotes. With `--log`, a second run skips the names that the file already holds,
but for those given on the command line.
"""

import argparse
import json
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch

import gradgrad as gg
from gradgrad._diagnose.differences import Curve, every_mix, judge
from tests.twins.opdb import LAYERS, OPERATORS, layer_cases, operator_cases

MIXES = every_mix(3)
WORST_FIRST = ["wrong", "not finite", "raises", "right", "no oracle"]


class Outcome(NamedTuple):
    status: str
    detail: str = ""


def case_outcome(case, mixes):
    try:
        curve = Curve(case.f, case.inputs)
    except Exception as error:
        return Outcome("raises", f"{case.description}: {error}")
    if set(curve.dtypes) != {torch.float64}:
        return Outcome("no oracle", f"returns {curve.dtypes}")
    verdicts = list(judge(curve, mixes))
    for status in ("wrong", "not finite", "raises", "no oracle"):
        if found := [verdict for verdict in verdicts if verdict.status == status]:
            first = found[0]
            why = first.error or f"{first.value} for {first.expected}"
            return Outcome(status, f"{' '.join(v.modes for v in found)}: {case.description}: {why}")
    return Outcome("right")


def outcome(cases, mixes=MIXES):
    """The worst outcome among `cases`. One on a kink has no oracle, and is passed over."""
    with warnings.catch_warnings(action="ignore"):
        outcomes = [case_outcome(case, mixes) for case in cases] or [
            Outcome("no oracle", "no sample")
        ]
    return min(outcomes, key=lambda found: WORST_FIRST.index(found.status))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--alone", action="store_true", help="PyTorch without gradgrad")
    parser.add_argument("--layers", action="store_true", help="module_db in place of op_db")
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    names, cases = (LAYERS, layer_cases) if options.layers else (OPERATORS, operator_cases)
    log = options.log
    done = json.loads(log.read_text()) if log and log.exists() else {}
    for name in options.names or [name for name in names if name not in done]:
        chosen = cases(name)
        with nullcontext() if options.alone else gg.higher_order():
            done[name] = status, detail = outcome(chosen)
        if status != "right":
            print(f"{name}: {status}: {' '.join(detail.split())[:330]}", flush=True)
        if log:
            log.write_text(json.dumps(done, indent=0))
    print(len(done), dict(Counter(status for status, _ in done.values())))


if __name__ == "__main__":
    main()
