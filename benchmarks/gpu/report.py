"""The report of a run on a GPU. It is written anew with each result."""

import json

from benchmarks.gpu.race import LOOPS, NATIVE, STEPS
from benchmarks.gpu.steps import LOOP_STEPS
from benchmarks.losses.report import table

_OTHERS = [title for title in STEPS if title not in NATIVE]
# For a workload: the contenders that native kernels are to beat, and by how much.
STEP_GOALS = {
    **dict.fromkeys(("burgers", "navier_stokes", "kuramoto"), (tuple(_OTHERS), 3)),
    "gru_penalty": (("eager",), 20),
}
PROGRAM_GOALS = {"deepxde_burgers": 5}  # Times eager, for a whole run.


class Report:
    def __init__(self, folder, heading):
        self._folder, self._heading = folder, heading
        self.steps, self.programs = {}, {}  # By name, and then by contender.
        self.checks = {}  # The exit status of the audit and of the tests.

    def write(self):
        sections = [self._heading(), *goal_section(self.steps, self.programs)]
        for part, status in self.checks.items():
            lines = (self._folder / f"{part}.log").read_text().splitlines()
            if part == "tests":
                lines[:-1] = [line for line in lines[:-1] if line.startswith(("FAILED", "ERROR"))]
            sections.append(f"## The {part}: {'FAILED' if status else 'passed'}")
            sections.append("\n".join(["```", *lines, "```"]))
        sections += [*step_sections(self.steps), *program_sections(self.programs)]
        results = {"steps": self.steps, "programs": self.programs}
        (self._folder / "results.json").write_text(json.dumps(results, indent=1))
        (self._folder / "report.md").write_text(text := "\n\n".join(sections), encoding="utf-8")
        return text


def _best(entries, titles, key, pick):
    found = [(entries[title][key], title) for title in titles if key in entries.get(title, ())]
    return pick(found, default=None)


def goal_section(steps, programs):
    rows = []
    for name, (others, goal) in STEP_GOALS.items():
        ours, theirs = (_best(steps.get(name, {}), each, "ms", min) for each in (NATIVE, others))
        if ours and theirs:
            rows.append((name, ours[1], theirs[1], theirs[0] / ours[0], goal))
    for name, goal in PROGRAM_GOALS.items():
        if ours := _best(programs.get(name, {}), NATIVE, "whole", max):
            rows.append((name, ours[1], "eager", ours[0], goal))
    if rows:
        yield "## Native kernels against their goals"
        cells = [
            [*names, f"{ratio:.2f}×", f"{goal}×", "met" if ratio >= goal else "MISSED"]
            for *names, ratio, goal in rows
        ]
        yield table(["workload", "ours", "against", "speed", "goal", ""], cells)


def _grid(results, titles, cell):
    rows = [
        [name, *("none" if "failure" in e else e and cell(e) for e in found)]
        for name, entries in results.items()
        if any(found := [entries.get(title, "") for title in titles])
    ]
    return table(["workload", *titles], rows)


def _titles(results):
    return [*dict.fromkeys(title for entries in results.values() for title in entries)]


def _failures(results):
    lines = [
        f"- {name}, {title}: {entry['failure']}"
        for name, entries in results.items()
        for title, entry in entries.items()
        if "failure" in entry
    ]
    return ["\n".join(lines)] * bool(lines)


def step_sections(results):
    if steps := [title for title in STEPS if title in _titles(results)]:
        yield "## Milliseconds for a step"
        yield _grid(results, steps, lambda entry: f"{entry['ms']:.3g}")
        yield "## CPU seconds for the first steps"
        yield "Each cache is empty, but gradgrad without graphs finds the kernels made with them."
        yield _grid(results, steps, lambda entry: f"{entry['first']['cpu']:.0f}")
    if loops := [title for title in LOOPS if title in _titles(results)]:
        yield "## Milliseconds for a step of a whole loop, with Adam"
        yield _grid(results, loops, lambda entry: f"{entry['ms'] / LOOP_STEPS:.3g}")
    yield from _failures(results)


def program_sections(results):
    def cell(entry):
        text = f"{entry['steady']:.2g}×, {entry['whole']:.2g}×, {entry['update_error']:.0e}"
        return text + " (in part Inductor)" * ("no native kernels" in entry["explain"])

    if results:
        yield "## Whole programs against eager mode"
        yield "The steady speed, that of a whole run from an empty cache, and the updates' error."
        yield _grid(results, _titles(results), cell)
    yield from _failures(results)
