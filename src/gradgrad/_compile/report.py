"""What a block or a call came to: its steps, and what kept some of them from running compiled."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gradgrad._backend.program import Program
from gradgrad._trace.refusal import Untraceable

_KEPT_OBSTACLES = 64
_COUNTS = ("steps", "compiled", "warming", "small", "runs")


class CompileReport:
    """A step is a backward pass, with all the work since the one before."""

    def __init__(self) -> None:
        self.steps = self.compiled = self.warming = self.small = 0
        self.runs = 0  # Of programs. A loop may take its gradients with `autograd.grad` alone.
        self.obstacles: Counter[str] = Counter()
        self.accounts: Counter[str] = Counter()  # Of the programs whose derivatives were rewritten.
        self.refusal: Untraceable | None = None  # The first that left tensor work uncompiled.
        self.programs: list[tuple[Program, tuple[int, ...]]] = []  # Of the last step that had any.

    def add(self, reason: Untraceable, uncompiled: bool) -> None:
        text = str(reason)
        if len(self.obstacles) < _KEPT_OBSTACLES or text in self.obstacles:
            self.obstacles[text] += 1
        if uncompiled and self.refusal is None:
            self.refusal = reason

    @contextmanager
    def sharing(self, outer: "CompileReport") -> Iterator[None]:
        """For a block inside another: all that the outer one comes to meanwhile counts here too."""
        counts, obstacles = [getattr(outer, name) for name in _COUNTS], outer.obstacles.copy()
        accounts = outer.accounts.copy()
        try:
            yield
        finally:
            if outer is not self:
                self.obstacles += outer.obstacles - obstacles
                self.accounts += outer.accounts - accounts
                self.programs = outer.programs
                for name, before in zip(_COUNTS, counts, strict=True):
                    setattr(self, name, getattr(self, name) + getattr(outer, name) - before)

    def summary(self) -> str:
        if not self.steps:
            ran = f", and ran {self.runs} compiled program{'s' * (self.runs > 1)}"
            return "gradgrad saw no backward pass" + ran * bool(self.runs)
        share = f"{self.compiled} of {self.steps} steps compiled ({self.compiled / self.steps:.0%})"
        count = len(self.obstacles)
        return f"gradgrad ran {share}" + f", with {count} obstacle{'s' * (count > 1)}" * bool(count)

    def obstacle_lines(self) -> list[str]:
        times = {1: "once"}
        return [
            f"- {times.get(count, f'{count} times')}, {text}"
            for text, count in self.obstacles.most_common()
        ]

    def __str__(self) -> str:
        lines = [f"{self.summary()}."]
        if self.warming:
            lines.append(
                f"{self.warming} ran eagerly, since their structure had not been seen twice."
            )
        if self.small:
            lines.append(f"{self.small} ran eagerly, since they were too small to gain.")
        plans = [program.explain(sizes) for program, sizes in self.programs]
        headings = (line.strip(" :") for plan in plans for line in plan.splitlines())
        on_gpu = (h for h in headings if "CUDA graph" in h or "native kernel" in h)
        routes = dict.fromkeys(f"A program has {heading}." for heading in on_gpu)
        return "\n".join([*lines, *self.accounts, *self.obstacle_lines(), *routes])
