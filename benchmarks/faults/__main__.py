"""Plants each fault in the examples and the whole programs, and runs `check` on the result."""

import argparse
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from benchmarks.faults.planting import FAULTS, MARK, OF_POINTS
from benchmarks.loops import LOOPS
from gradgrad._diagnose.script import check_script

_ROOT = Path(__file__).parents[2]
# The first starts processes of its own, and the second downloads a model.
_LEFT_OUT = ("data_parallel", "adversarial_distilbert")
_POINTWISE = (
    *("burgers", "fit_slope", "inverse_diffusion", "kdv", "poisson_100d", "schrodinger"),
    *("sobolev", "sum_of_slopes", "script_lbfgs"),
)


def programs():
    """The source of each program, as a script."""
    examples = sorted((_ROOT / "examples").glob("*.py"))
    found = {path.stem: path.read_text("utf-8") for path in examples if path.stem not in _LEFT_OUT}
    for name, builder in LOOPS.items():
        module, function = builder.split(":")
        source = (_ROOT / f"benchmarks/loops/{module}.py").read_text("utf-8")
        # A file may hold other programs, and a fault that is planted in those would never run.
        for other in {b.split(":")[1] for b in LOOPS.values() if b.startswith(f"{module}:")}:
            if other != function:
                source = re.sub(rf"(?ms)^def {other}\(.*?(?=^\S|\Z)", "", source)
        found[name] = f"{source}\n{function}()[0](100)\n"
    return found


def checked(source):
    """The command's exit status, its findings as `(kind, file, line)`, and all that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        script, output = Path(folder, "train.py").resolve(), Path(folder, "output.txt")
        script.write_text(source, "utf-8")
        child = multiprocessing.get_context("fork").Process(target=_check, args=(script, output))
        child.start()
        child.join()
        text = output.read_text("utf-8", "replace").replace(str(script), script.name)
    found = re.findall(r"^(\w+_\w+|broadcast) at (\S+):(\d+)", text, re.MULTILINE)
    return child.exitcode, [(kind, file, int(line)) for kind, file, line in found], text


def _check(script, output):
    """What the command does, in a fork that has the seconds of importing behind it."""
    os.chdir(script.parent)
    sys.argv = [str(script)]
    with output.open("w", encoding="utf-8") as sys.stdout:
        sys.stderr, status = sys.stdout, 3
        try:
            status = check_script(lambda: runpy.run_path(str(script), run_name="__main__"))
        except Exception:
            traceback.print_exc()
    os._exit(status)


def outcome(source, fault):
    """How `check` does on `source` with `fault` in it, or on `source` itself if that is None."""
    if fault is None:
        status, findings, text = checked(source)
        return "false alarm" if findings else "quiet" if status == 0 else "failed", text
    kinds, plant = FAULTS[fault]
    if (source := plant(source)) is None:
        return None, ""
    _, findings, text = checked(source)
    lines = [n for n, line in enumerate(source.split("\n"), 1) if line.endswith(MARK)]
    if any(kind in kinds and file == "train.py" and n in lines for kind, file, n in findings):
        return "found", text
    return "elsewhere" if findings else "missed", text


def main():
    sources = programs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(sources))
    parser.add_argument("--fault", action="append", choices=[*FAULTS, "none"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="plant each Nth fault")
    parser.add_argument("--show", action="store_true", help="print each report that falls short")
    options = parser.parse_args()
    if unknown := set(options.programs).difference(sources):
        parser.error(f"there is no program {unknown.pop()!r}")
    for module in ("torch._dynamo", "matplotlib.pyplot", "tqdm"):
        with suppress(ImportError):
            import_module(module)
    counts = {fault: Counter() for fault in (None, *FAULTS)}
    for name in options.programs or sources:
        # Each program begins at another fault, so that a thinned sweep still has all of them.
        start = list(sources).index(name) % options.every
        for fault in (None, *list(FAULTS)[start :: options.every]):
            is_wanted = not options.fault or (fault or "none") in options.fault
            if not is_wanted or (fault in OF_POINTS and name not in _POINTWISE):
                continue
            began = time.perf_counter()
            result, text = outcome(sources[name], fault)
            if result is None:
                continue
            counts[fault][result] += 1
            seconds = time.perf_counter() - began
            print(f"{name:24}{fault or 'unchanged':30}{result:12}{seconds:4.0f} s", flush=True)
            if options.show and result not in ("found", "quiet"):
                print(text[-3000:], flush=True)
    print("\n| fault | planted | found at its line | found elsewhere | missed |")
    print("| --- | --- | --- | --- | --- |")
    unchanged = counts.pop(None)
    for fault, count in (*counts.items(), ("all", sum(counts.values(), Counter()))):
        cells = count.total(), count["found"], count["elsewhere"], count["missed"]
        print(f"| {fault} | {' | '.join(map(str, cells))} |")
    print(f"\nUnchanged: {', '.join(f'{n} {result}' for result, n in unchanged.items())}.")


if __name__ == "__main__":
    main()
