"""Where the calls that are being noted stand among those that have been noted before.

The calls since the last computation form a *trail*. All trails so far form a tree, in which two
trails share a way for as long as they make the same calls on the same earlier results. The cursor
walks down this tree. Each turn of it remembers which call came next last time, and the answers to
questions that depend only on the way there, such as which calls a derivative passes through.

A step that differs from all known ones just grows a new branch, so nothing is ever taken back.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gradgrad._record.ops import NotedOp
from gradgrad._record.recording import Slot

# Lists of slots, and anything else that holds no slot.
Answer = tuple[Sequence[Sequence[Slot]], Any]

# In turns and remembered slots. A loop whose calls never repeat would grow the tree for ever.
_LARGEST_TREE = 1 << 20
_TURN_SIZE = 32
_REAL, _CARRIED = object(), object()


class Turn:
    __slots__ = ("answers", "branches", "expected")

    def __init__(self) -> None:
        self.branches: dict[tuple[Any, ...], Turn] = {}
        self.answers: dict[Hashable, tuple[list[list[int]], Any]] = {}
        self.expected: Any = None  # The pattern of the call that last came next.


class _Trails:
    def __init__(self) -> None:
        self.root, self.size = Turn(), 0


_tree = _Trails()


def forget_trails() -> None:
    _tree.root, _tree.size = Turn(), 0


class Cursor:
    """The slot at each place of the trail has that place, plus `_start`, as its own `place`."""

    __slots__ = ("_start", "at", "carried", "is_trusted", "trail")

    def __init__(self) -> None:
        self._start = 0
        self.at = _tree.root
        self.trail: list[Slot] = []
        self.carried: list[Slot] = []  # The results from before the trail that it reads.
        self.is_trusted = True  # False once another thread has computed a slot on the trail.

    def restart(self) -> None:
        """Call this whenever a slot on the trail is computed, or changes its nature."""
        if _tree.size > _LARGEST_TREE:
            forget_trails()
        self._start += len(self.trail)
        self.at, self.trail, self.carried = _tree.root, [], []
        self.is_trusted = True

    def add(self, slot: Slot) -> None:
        """Go on by the call that `slot` is the result of."""
        start, trail = self._start, self.trail
        way: list[NotedOp | object] = [slot.op]
        for arg in slot.args:
            if arg.place < start:
                arg.place = start + len(trail)
                trail.append(arg)
                if arg.op is None:
                    way.append(_REAL)
                else:
                    way.append(_CARRIED)
                    self.carried.append(arg)
            else:
                way.append(arg.place - start)
        slot.place = start + len(trail)
        trail.append(slot)
        if (turn := self.at.branches.get(key := tuple(way))) is None:
            turn = self.at.branches[key] = Turn()
            _tree.size += _TURN_SIZE
        self.at = turn

    def recall(
        self, question: Any, about: Sequence[Slot], work_out: Callable[[], Answer]
    ) -> Answer:
        """`work_out()`, or what it gave at this turn of an earlier trail, for this trail's slots.

        The caller must know that the answer does not depend on what lies behind `carried`.
        """
        start, trail = self._start, self.trail
        places = [slot.place - start for slot in about]
        if not self.is_trusted or (places and min(places) < 0):
            return work_out()
        if (known := self.at.answers.get(key := (question, *places))) is not None:
            return [[trail[place] for place in each] for each in known[0]], known[1]
        lists, rest = work_out()
        found = [[slot.place - start for slot in each] for each in lists]
        if all(place >= 0 for each in found for place in each):
            self.at.answers[key] = found, rest
            _tree.size += _TURN_SIZE + sum(map(len, found))
        return lists, rest
