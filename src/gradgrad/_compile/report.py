"""What a block or a call came to: its steps, what compiling bought, and what stood in the way."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any

from gradgrad._trace.refusal import Untraceable

if TYPE_CHECKING:
    from gradgrad._compile.budget import Step

_KEPT_OBSTACLES, _TIMED_STEPS = 64, 65
_WHY_EAGER = {
    "waiting": "since their calls had not yet repeated often enough to repay a compile",
    "small": "since they were too small to gain",
    "rested": "since noting their calls had cost more than it gained",
}
UNCHECKED = "A program was not checked against eager mode, which might have run out of memory."


@dataclass
class _Obstacle:
    count: int = 0
    seconds: float = 0.0  # Of the steps in which it was the first.
    last_step: int = 0


class CompileReport:
    """A *step* ends with a backward pass. An *evaluation* is a turn of a loop that has none."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[bool, str]] = Counter()  # By whether they train, and their fate.
        self.obstacles: dict[str, _Obstacle] = {}
        self.remarks: dict[str, None] = {}  # On programs, such as that one was rewritten.
        self.refusal: Untraceable | None = None  # The first that left tensor work uncompiled.
        self.programs: list[tuple[Any, tuple[int, ...]]] = []  # Of the last step that had any.
        self.building = 0.0
        # Of the last compiled ones: their seconds, and what their programs saved.
        self._times = {
            trains: deque[tuple[float, float]](maxlen=_TIMED_STEPS) for trains in (True, False)
        }
        self._inner: list[CompileReport] = []

    def add(self, reason: Untraceable, uncompiled: bool, is_listed: bool = True) -> None:
        if uncompiled and self.refusal is None:
            self.refusal = reason
        for report in (self, *self._inner) if is_listed else ():
            if len(report.obstacles) < _KEPT_OBSTACLES or str(reason) in report.obstacles:
                obstacle = report.obstacles.setdefault(str(reason), _Obstacle())
                obstacle.count, obstacle.last_step = obstacle.count + 1, report.counts.total()

    def count(self, step: "Step", trains: bool) -> None:
        """`step` has just ended."""
        seconds, building, saved = step.elapsed(perf_counter())
        if step.obstacle is not None:
            fate = "obstructed"
        elif step.has_rested or step.has_eager_work:
            fate = "rested" if step.has_rested else "waiting"
        else:
            fate = "compiled" if step.programs else "small"
        step.counted_as = None if trains else fate
        for report in (self, *self._inner):
            report.counts[trains, fate] += 1
            report.building += building
            if fate == "compiled" and saved and not building:
                report._times[trains].append((seconds, saved))
            if step.obstacle and (obstacle := report.obstacles.get(str(step.obstacle))):
                obstacle.seconds += seconds - building
            report.note_programs(step)

    def note_programs(self, step: "Step") -> None:
        self.programs = step.programs or self.programs
        for built, _ in step.programs:
            if built.account:
                self.remarks[built.account] = None
            if built.stage.is_unchecked:
                self.remarks[UNCHECKED] = None

    def merge(self, earlier: "Step", step: "Step") -> None:
        """What was taken for an evaluation has turned out to be the first part of `step`."""
        if earlier.counted_as is not None:
            for report in (self, *self._inner):
                report.counts[False, earlier.counted_as] -= 1
                report.counts += Counter()
            step.absorb(earlier)
            earlier.counted_as = None

    @contextmanager
    def sharing(self, outer: "CompileReport") -> Iterator[None]:
        """For a block inside another: all that the outer one comes to meanwhile counts here too."""
        is_new = outer is not self and self not in outer._inner
        try:
            outer._inner += [self] * is_new
            yield
        finally:
            if is_new:
                outer._inner.remove(self)

    def total(self, trains: bool) -> int:
        return sum(count for (kind, _), count in self.counts.items() if kind is trains)

    def summary(self) -> str:
        shares = []
        for trains, name in ((True, "steps"), (False, "evaluations")):
            total, compiled = self.total(trains), self.counts[trains, "compiled"]
            # Most loops end with a stray read or two, which are not worth a word.
            if total and (trains or compiled or not self.total(True)):
                shares.append(f"{compiled} of {total} {name} compiled ({compiled / total:.0%})")
        if not shares:
            return "gradgrad saw no backward pass, and no evaluation of a model"
        count = len(self.obstacle_lines())
        obstacles = f", with {count} obstacle{'s' * (count > 1)}" * bool(count)
        return f"gradgrad ran {' and '.join(shares)}{obstacles}{self._bought()}"

    def _bought(self) -> str:
        if not self.building or not self.programs:
            return ""
        text = f". Compiling took {_duration(self.building)}"
        trains = max((True, False), key=lambda kind: self.counts[kind, "compiled"])
        if not (times := self._times[trains]) or not self.counts[trains, "compiled"]:
            return text
        after, saved = (median(column) for column in zip(*times, strict=True))
        one, many = ("A step", "steps") if trains else ("An evaluation", "evaluations")
        text += f". {one} takes {_duration(after)}, from about {_duration(after + saved)}"
        if saved <= 0:
            return f"{text}, so that is never repaid"
        return f"{text}, so that is repaid after {ceil(self.building / saved):,} {many}"

    def obstacle_lines(self) -> list[str]:
        """The costliest come first. One that only came as the model was set up has cost nothing."""
        has_gone_on = self.counts.total() > 2 and any(f == "compiled" for _, f in self.counts)
        found = [(text, o) for text, o in self.obstacles.items() if o.last_step or not has_gone_on]
        found.sort(key=lambda pair: (-pair[1].seconds, -pair[1].count))
        return [f"- {'once' if o.count == 1 else f'{o.count} times'}, {text}" for text, o in found]

    def __str__(self) -> str:
        lines, trains = [f"{self.summary()}."], bool(self.total(True))
        for fate, why in _WHY_EAGER.items():
            if count := self.counts[trains, fate]:
                lines.append(f"{count} ran eagerly, {why}.")
        plans = [built.stage.program.explain(sizes) for built, sizes in self.programs]
        headings = (line.strip(" :") for plan in plans for line in plan.splitlines())
        on_gpu = (h for h in headings if "CUDA graph" in h or "native kernel" in h)
        routes = dict.fromkeys(f"A program has {heading}." for heading in on_gpu)
        return "\n".join([*lines, *self.remarks, *self.obstacle_lines(), *routes])


def _duration(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
