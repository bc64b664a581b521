"""Deciding from counted work what is worth noting, and what is worth compiling.

No clock and no cache has a say, so a run repeats to the bit. All figures are in the nominal
microseconds of `_record/work.py`.

A *step* is one turn of the user's loop. It starts with a noted call, and ends with a backward pass,
or else when a line that has started a step before starts another. Each such line has an account of
what its steps have gained. Where they keep losing, the recorder *rests*: it notes nothing for so
many calls that the loss becomes a small share of their time.

What ends without a backward pass may yet be a part of a longer step, as in an adaptive solver. So
the whole *span* from one backward pass to the next has an account too.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from gradgrad._compile.programs import Built, Usage
from gradgrad._compile.stages import CLOCKS
from gradgrad._ir.location import user_location
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Recording
from gradgrad._record.work import BYTES_PER_MICROSECOND, PROBED, Work
from gradgrad._rewrite.rewriting import weight_to_trace
from gradgrad._trace.refusal import Untraceable

# Whether to build a program for a recording now, later (`False`) or never. It is told whether a
# backward pass is to follow.
MayBuild: TypeAlias = Callable[[Recording, Usage, bool], bool | Untraceable]

# What the recorder's own Python costs, beyond what the mode would cost while it rests.
_SHORT_NOTE, _FULL_NOTE, _ESCAPE, _REPLAYED_CALL = 4.0, 50.0, 1.0, 10.0
RUN, REPLAY, WAKING = 120.0, 250.0, 40.0
INPUT = 15.0  # To copy one, to compare it, and to hand it its gradient.
ENGINE = 120.0  # What a backward pass saves if it needs no engine.
# A backward pass takes about twice the work of what it differentiates.
BACKWARD = 2

_PATIENCE = 8  # Steps in a row that lose.
_WARMING = 2  # The first steps lose in any case, on probes and on waiting for a repeat.
_DEBT, _OVERDRAFT, _MOST_CREDIT = 1e6, 2e6, 2e6
_REST_PER_DEBT, _EAGER_CALL = 30, 8.0
_LONGEST_REST = 1 << 24
_KEPT_ACCOUNTS = 1024

_BUILD, _BUILT_OPERATOR = 2e5, 1.3e3
# A build is short if its program would repay it within this much of eager mode's time.
_HORIZON = 2e7
_ALLOWANCE, _MOST_IDLE = 1.2e7, 6
_ANNOUNCED = 2e6


@dataclass(eq=False, kw_only=True)
class Tally:
    """What a step or a span has come to so far."""

    gain: float = 0.0
    work: float = 0.0  # Of its recordings, in eager mode.
    # For each structure that is still without a program, what that would have saved.
    promises: dict[Usage, float] = field(default_factory=dict)
    probed: float = field(default_factory=lambda: PROBED.total)  # Before it began.


class Account:
    def __init__(self) -> None:
        self.balance = 0.0
        self.rest = 0  # The calls that are left of it.
        self.trains = False  # Whether its steps have been seen to end with a backward pass.
        self._calls = 1
        self._losses = self._waits = self._rests = 0

    def is_gaining(self) -> bool:
        return self.balance > 0 and not self._losses

    def overdraft(self) -> float:
        """What one step may lose before it is given up. Much of that is only lost once."""
        return _OVERDRAFT * 2**self._rests + max(self.balance, 0)

    def add(self, tally: Tally, calls: int) -> None:
        """A step or a span of so many noted `calls` has ended."""
        gain, self._calls = tally.gain, max(calls, 1)
        if gain > 0:
            self.balance = min(max(self.balance, 0) + gain, _MOST_CREDIT)
            self._losses = self._waits = self._rests = 0
            return
        self.balance, self._waits = self.balance + gain, self._waits + 1
        # Probes end once the sizes are known, and programs come. If that takes long, rest anyway.
        hoped_for = PROBED.total - tally.probed + sum(tally.promises.values())
        if gain + hoped_for <= 0 or self._waits >= _PATIENCE:
            self._losses += 1
            limit = 0 if self._losses >= _PATIENCE else -_DEBT
            if self.balance < limit and self._losses > _WARMING:
                # What only the first steps lost would not be lost again after the rest.
                self.start_rest(min(-self.balance, -_PATIENCE * gain), tally.work / self._calls)
                for usage, promise in tally.promises.items():
                    usage.forgone += promise * self.rest / self._calls

    def rests_for_a_step(self) -> bool:
        """For a compiled function, whose calls nothing counts while it rests."""
        is_resting, self.rest = self.rest > 0, max(self.rest - self._calls, 0)
        return is_resting

    def start_rest(self, debt: float, work_of_a_call: float) -> None:
        calls = debt * _REST_PER_DEBT * 2**self._rests / max(work_of_a_call, _EAGER_CALL)
        self.rest, self.balance = min(int(calls) + 1, _LONGEST_REST), 0.0
        # It takes two steps to see a structure repeat, and one more for its program to gain.
        self._losses, self._rests = _PATIENCE - 4, min(self._rests + 1, 16)
        self._waits = 0


@dataclass(eq=False)
class Step(Tally):
    """What has happened in one step."""

    account: Account | None = None  # Known from its first noted call.
    programs: list[tuple[Built, tuple[int, ...]]] = field(default_factory=list)
    obstacle: Untraceable | None = None  # The first.
    has_eager_work: bool = False  # Whether a recording that was worth a program had none.
    has_computed: bool = False
    has_rested: bool = False
    counted_as: str | None = None  # In the report.
    # For the report: the time, and the seconds spent on builds and saved by programs until then.
    clocks: tuple[float, float, float] = field(
        default_factory=lambda: (perf_counter(), CLOCKS.building, CLOCKS.saved)
    )

    def elapsed(self, now: float) -> tuple[float, float, float]:
        """Its seconds so far: in all, spent on builds, and saved by programs."""
        return now - self.clocks[0], CLOCKS.building - self.clocks[1], CLOCKS.saved - self.clocks[2]

    def absorb(self, earlier: "Step") -> None:
        self.programs = earlier.programs + self.programs
        self.obstacle = earlier.obstacle or self.obstacle
        self.has_eager_work |= earlier.has_eager_work
        if earlier.clocks < self.clocks:  # Its builds have been counted.
            self.clocks = (
                earlier.clocks[0] + self.clocks[1] - earlier.clocks[1],
                self.clocks[1],
                earlier.clocks[2],
            )


def replay_cost(recording: Recording) -> float:
    return REPLAY + _REPLAYED_CALL * len(recording.calls)


def saving(work: Work, trains: bool) -> float:
    """What a program saves, each time, over a replay of the same calls."""
    return work.saved * (1 + BACKWARD * trains) - RUN


class Budget:
    """The accounts of one block or compiled function, which last from one entry to the next."""

    def __init__(self) -> None:
        self.accounts: dict[Any, Account] = {}
        self.obstacle: Untraceable | None = None  # The first that the running span has met.
        # The structures whose programs have hardly been used, and the runs that would end that.
        self._idle: dict[Usage, int] = {}
        self._unpaid = 0.0  # The builds that neither savings nor time have yet made up for.

    def account(self, site: Any) -> Account:
        if (known := self.accounts.get(site)) is not None:
            return known
        if len(self.accounts) >= _KEPT_ACCOUNTS:
            self.accounts = {key: each for key, each in self.accounts.items() if each.is_gaining()}
        return self.accounts.setdefault(site, Account())

    def earn(self, amount: float) -> None:
        self._unpaid = max(self._unpaid - amount, 0.0)

    def may_build(self, recording: Recording, usage: Usage, trains: bool) -> bool:
        """A short build starts when its structure repeats. A long one waits until it is missed."""
        weight = weight_to_trace(recording.structure, recording.numbers)
        cost = _BUILD + _BUILT_OPERATOR * weight * (1 + BACKWARD * trains)
        work = recording.work()
        is_short = cost * work.eager <= _HORIZON * work.saved and self._unpaid + cost <= _ALLOWANCE
        self._idle = {each: runs for each, runs in self._idle.items() if each.runs < runs}
        is_short = is_short and len(self._idle) < _MOST_IDLE
        # What a step reads before an obstacle is often computed again for that obstacle.
        is_short = is_short and (trains or self.obstacle is None)
        if usage.runs < (2 if trains else 3) or not (is_short or usage.forgone >= cost / 2):
            return False
        if cost > _ANNOUNCED and getattr(sys.stderr, "isatty", bool)():
            print(f"gradgrad is compiling the step at {user_location()} ...", file=sys.stderr)
        self._unpaid += cost
        usage.forgone, self._idle[usage] = 0.0, usage.runs + _PATIENCE
        return True


class Meter:
    """Reads what a recorder has cost since the last reading."""

    def __init__(self, recorder: Recorder) -> None:
        self._last = self._total(recorder)

    def read(self, recorder: Recorder) -> float:
        before, self._last = self._last, self._total(recorder)
        return self._last - before

    @staticmethod
    def _total(recorder: Recorder) -> float:
        noting = _SHORT_NOTE * recorder.noted + _FULL_NOTE * recorder.noted_in_full
        noting += _ESCAPE * recorder.escapes
        return noting + PROBED.total + recorder.inputs.all_bytes() / BYTES_PER_MICROSECOND
