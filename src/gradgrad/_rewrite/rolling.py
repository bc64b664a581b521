"""Rolls a Python loop of `autograd.grad` calls through one graph back up.

People write a Hessian, a Laplacian or an operator network's residual so, and a recording has every
turn of the loop written out. This pass finds *columns*: calls that do the same, one in each turn.
It starts from a column of gradient calls, follows their arguments back and their results on, and
makes one op over lanes of each column. The rolled structure does not grow with the turns, but for
the single lanes that something else reads.

The calls of a column have the same depth, which is the length of the longest path from an input.
So none of them depends on another, and the rolled calls have no cycle.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._record import ops
from gradgrad._record.indices import Entry, basic_index, entry_of, numbers_by_call
from gradgrad._record.ops import Function, NotedOp, Pick, Write
from gradgrad._record.recording import Structure
from gradgrad._record.templates import filled
from gradgrad._rewrite.fields import Unproved
from gradgrad._rewrite.lanes import Assigned, Entries, Joined, OverLanes, Stacked, Summed, Unstacked
from gradgrad._rewrite.seeds import Cut, GradientLanes

FEWEST_LANES = 4

_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__, Tensor.add_, Tensor.__iadd__)
_JOINS = {torch.stack: True, torch.cat: False, torch.concat: False}


@dataclass(eq=False)
class _Made:
    """A call of the rolled structure. An argument is another, or a position in the original."""

    op: NotedOp
    args: Sequence["_Made | int"]
    numbers: Sequence[int] = ()  # Where the original has them.
    members: Sequence[int] = ()  # The calls that its lanes stand for, if it has lanes.


class Rolled(NamedTuple):
    """`structure` takes the original's inputs, and those of its numbers that are at `numbers`."""

    structure: Structure
    numbers: list[int]
    outputs: list[int]
    nests: bool  # Whether some gradient call differentiates the result of another.
    turns: int  # How many gradient calls have become lanes.
    saving: int  # In operators, by the gradient calls that need no trace of their own.

    def replay(self, inputs: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        return self.structure.replay(inputs, [numbers[i] for i in self.numbers], self.outputs)

    def account(self) -> str:
        """Of the last replay."""
        return " ".join(
            f"{op.count} calls of autograd.grad that differ only in their seed run as {op.way}."
            for op, _ in self.structure.calls
            if isinstance(op, GradientLanes)
        )


def rolled(
    structure: Structure, numbers: Sequence[Any], labels: Sequence[Any], outputs: Sequence[int]
) -> Rolled | None:
    """`None` if there is no such loop. Numbers with a label may change, as in a `Trace`."""
    if sum(_is_gradient(op) for op, _ in structure.calls) < FEWEST_LANES:
        return None
    try:
        return _Roller(structure, numbers, labels, outputs).rolled()
    except (Unproved, RecursionError):
        return None


def _is_gradient(op: NotedOp) -> bool:
    return type(op) is Function and op.func is torch.autograd.grad


def _is_plain(op: NotedOp) -> bool:
    """Whether `op` is PyTorch's own, and cares only for its arguments' values."""
    if type(op) is not Function or _is_gradient(op):
        return type(op) is Pick
    return not (getattr(op.func, "__module__", None) or "").startswith("gradgrad")


def _gradient_parts(op: Any, args: Sequence[int]) -> tuple[list[int], list[int], dict[str, Any]]:
    """The outputs, the targets and the options of a gradient call."""
    outputs, targets, options = filled(op.template, args, [0] * len(op.scalars))
    return outputs, targets, options


class _Roller:
    def __init__(
        self,
        structure: Structure,
        numbers: Sequence[Any],
        labels: Sequence[Any],
        outputs: Sequence[int],
    ) -> None:
        self._structure, self._calls, self._outputs = structure, structure.calls, outputs
        self._values = numbers_by_call(structure, numbers)
        self._places = numbers_by_call(structure, range(len(numbers)))
        # Equal keys mean equal numbers in every call that the trace will serve.
        keys = [
            (place if scalar and label is not None else repr(number), label)
            for place, (number, label, scalar) in enumerate(
                zip(numbers, labels, structure.scalars, strict=True)
            )
        ]
        self._keys = numbers_by_call(structure, keys)
        self._depths: dict[int, int] = defaultdict(int)
        self._users: dict[int, list[int]] = defaultdict(list)
        self._entries: dict[int, Entry] = {}
        self._pinned: set[int] = set()  # Autograd knows these by identity, so they get no lanes.
        for position, (op, args) in enumerate(self._calls):
            self._depths[position] = 1 + max(map(self._depths.__getitem__, args), default=0)
            for arg in args:
                self._users[arg].append(position)
            entry = entry_of(structure, position, self._values)
            maker = args[0] if type(op) is Pick else position
            if entry and entry.settings[0] and self._is_fixed(maker):
                self._entries[position] = entry
            if _is_gradient(op):
                self._pinned.update(_gradient_parts(op, args)[1])
            elif not _is_plain(op) and type(op) is not Write:
                self._pinned.update(args)
        self._columns: dict[tuple[int, ...], _Made | int] = {}
        self._homes: dict[int, tuple[_Made, int]] = {}  # The rolled call and lane of a call.
        self._replaced: dict[int, _Made] = {}

    def _is_fixed(self, position: int) -> bool:
        return all(label is None for _, label in self._keys[position])

    def rolled(self) -> Rolled | None:
        families = [made for group in self._groups() if (made := self._family(group))]
        if not families:
            return None
        self._follow_results(families)
        after = self._downstream(member for family in families for member in family.members)
        gradients = [p for p, (op, _) in enumerate(self._calls) if _is_gradient(op)]
        # A pass back from one lane costs as much as one from all of them.
        if sum(p in after and p not in self._homes for p in gradients) >= FEWEST_LANES:
            return None
        for position in reversed(range(len(self._calls))):
            self._combine(position)
        nests = not self._downstream(gradients).isdisjoint(gradients)
        turns = sum(len(family.members) for family in families)
        saving = sum(self._calls[p][0].weight for family in families for p in family.members[1:])
        return Rolled(*self._written(), nests, turns, saving)

    def _downstream(self, starts: Iterable[int]) -> set[int]:
        """The calls that depend on any of `starts`."""
        found: set[int] = set()
        pending = list(starts)
        while pending:
            new = [user for user in self._users[pending.pop()] if user not in found]
            found.update(new)
            pending += new
        return found

    def _groups(self) -> list[tuple[int, ...]]:
        """The gradient calls that look alike, with the shallowest first."""
        kinds: dict[int, int] = defaultdict(int)
        known: dict[Any, int] = {}
        groups = defaultdict(list)
        for position, (op, args) in enumerate(self._calls):
            entry = self._entries.get(position)
            key = ("entry", kinds[entry.source]) if entry else (op, *map(kinds.__getitem__, args))
            kinds[position] = known.setdefault(key, len(known) + 1)
            if _is_gradient(op):
                targets = tuple(_gradient_parts(op, args)[1])
                groups[self._depths[position], kinds[position], targets].append(position)
        return [tuple(groups[key]) for key in sorted(groups) if len(groups[key]) >= FEWEST_LANES]

    def _column(self, members: tuple[int, ...]) -> _Made | int:
        """A rolled call with a lane for each of `members`, or the one value that they all have."""
        if members not in self._columns:
            found = members[0] if len({*members}) == 1 else self._as_one(members)
            self._columns[members] = _Made(Stacked(), members) if found is None else found
        return self._columns[members]

    def _as_one(self, members: tuple[int, ...]) -> _Made | int | None:
        if min(members) < 0 or len({*map(self._depths.__getitem__, members)}) > 1:
            return None
        if not self._pinned.isdisjoint(members):
            return None
        homes = [self._homes.get(member) for member in members]
        if (
            homes[0]
            and _is_gradients(homes[0][0])
            and all(h and h[0] is homes[0][0] for h in homes)
        ):
            return self._lanes_of(homes[0][0], [home[1] for home in homes if home])
        entries = [self._entries[member] for member in members if member in self._entries]
        if len(entries) == len(members):
            indices = [entry.key for entry in entries]
            if Entries.fits(indices):
                source = self._column(tuple(entry.source for entry in entries))
                return _Made(Entries(indices, laned=type(source) is _Made), [source], (), members)
        op, first = self._calls[members[0]][0], members[0]
        alike = all(self._calls[m][0] is op and self._keys[m] == self._keys[first] for m in members)
        if not (alike and _is_plain(op)):
            return None
        args = [*map(self._column, zip(*(self._calls[m][1] for m in members), strict=True))]
        laned = [type(arg) is _Made for arg in args]
        if not any(laned):
            return first
        if type(op) is Pick:
            is_whole = isinstance(args[0], _Made) and type(args[0].op) is OverLanes
            return _Made(op, args, (), members) if is_whole else None
        return _Made(OverLanes(op, laned), args, self._places[first], members)

    def _lanes_of(self, made: _Made, lanes: Sequence[int]) -> _Made | None:
        indices = [(lane,) for lane in lanes]
        if list(lanes) == [*range(len(made.members))]:
            return made
        return _Made(_Reordered(indices), [made]) if Entries.fits(indices) else None

    def _family(self, members: tuple[int, ...]) -> _Made | None:
        """The rolled form of these gradient calls, if they differ only in their seeds."""
        op, args = self._calls[members[0]]
        assert type(op) is Function
        outputs, targets, options = _gradient_parts(op, args)
        if op.scalars or options.get("is_grads_batched") or op.settings[2]:
            return None
        if any(user in self._pinned for member in members for user in self._users[member]):
            return None
        columns = [*map(self._column, zip(*(self._calls[m][1] for m in members), strict=True))]
        cone = _Cone({*targets, *self._downstream(targets)})
        try:
            ends = [cone.place_of(column, is_end=True) for column in columns[: len(outputs)]]
        except Unproved:
            return None
        if not cone.cuts or cone.weight > self._shared_weight(cone, set(targets)):
            return None
        own = columns[len(outputs) :]
        laned = [type(column) is _Made for column in own]
        pulled = GradientLanes(op, len(members), laned, cone.structure(), ends, cone.cuts)
        family = _Made(pulled, [*own, *cone.inputs], cone.numbers, members)
        picks: dict[Any, dict[int, int]] = defaultdict(dict)
        for lane, member in enumerate(members):
            self._homes[member] = family, lane
            for user in self._users[member]:
                picks[self._calls[user][0]][lane] = user
        for pick, found in picks.items():
            # A lane whose result nothing reads has the call itself as its member.
            made = _Made(pick, [family], (), [found.get(*each) for each in enumerate(members)])
            self._homes.update((user, (made, lane)) for lane, user in found.items())
        for column in columns:
            self._settle(column)
        return family

    def _shared_weight(self, cone: "_Cone", targets: set[int]) -> int:
        """How many operators lie between the targets and the cuts, and so serve all lanes."""
        sources = [cone.inputs[cut.place] for cut in cone.cuts]
        pending = [s if isinstance(s, int) else self._a_member(s) for s in sources]
        seen: set[int] = set()
        while pending:
            if (position := pending.pop()) in cone.moving and position not in seen | targets:
                seen.add(position)
                pending += self._calls[position][1]
        return sum(self._calls[position][0].weight for position in seen)

    def _a_member(self, made: Any) -> int:
        return made.members[0] if made.members else self._a_member(made.args[0])

    def _settle(self, column: _Made | int) -> None:
        """From here on, the members of `column` and of its arguments are taken from their lanes."""
        if isinstance(column, _Made) and not self._homes.keys() >= {*column.members}:
            for lane, member in enumerate(column.members):
                self._homes.setdefault(member, (column, lane))
            for arg in column.args:
                self._settle(arg)

    def _follow_results(self, families: Sequence[_Made]) -> None:
        """Give lanes to what each turn goes on to do with its gradient."""
        seen: set[_Made] = set(families)
        while new := [
            m for m in dict.fromkeys(m for m, _ in self._homes.values()) if m not in seen
        ]:
            seen.update(new)
            for made in new:
                alike: dict[Any, list[int]] = defaultdict(list)
                for member in made.members:
                    turns: Counter[Any] = Counter()
                    for user in self._users[member]:
                        kind = "entry" if user in self._entries else self._calls[user][0]
                        alike[kind, turns[kind]].append(user)
                        turns[kind] += 1
                for users in alike.values():
                    if len({*users}) >= FEWEST_LANES and self._homes.keys().isdisjoint(users):
                        self._settle(self._column(tuple(users)))

    def _gathered(self, members: Sequence[int]) -> _Made | None:
        """`members` as lanes, if one rolled call has them all."""
        homes = [self._homes[member] for member in members if member in self._homes]
        if len(homes) < max(len(members), 2) or len({made for made, _ in homes}) > 1:
            return None
        return self._lanes_of(homes[0][0], [lane for _, lane in homes])

    def _combine(self, position: int) -> None:
        """Replace a call that joins lanes, or the last of a chain that adds or assigns them."""
        op, args = self._calls[position]
        if position in self._homes or position in self._replaced:
            return
        plain = op.plain_call() if type(op) is Write else op
        if type(plain) is not Function or not plain.settings[0] or plain.settings[2]:
            return
        if plain.func in _JOINS and type(op) is Function and self._is_fixed(position):
            _, *rest, options = filled(plain.template, args, self._values[position])
            if options.keys() <= {"dim"} and (lanes := self._gathered(args)):
                joined = Joined(
                    next(iter((*rest, *options.values())), 0), stacks=_JOINS[plain.func]
                )
                self._replaced[position] = _Made(joined, [lanes])
        elif len(args) == 2 and args[1] in self._homes:
            adds = plain.func in _ADDITIONS and not op.scalars
            if adds or (plain.func is Tensor.__setitem__ and type(op) is Write):
                self._combine_chain(position, plain, adds)

    def _combine_chain(self, last: int, plain: Function, adds: bool) -> None:
        op, links = self._calls[last][0], [last]
        home = self._homes[self._calls[last][1][1]][0]
        while (link := self._earlier_link(links[-1])) is not None:
            other, (_, term) = self._calls[link]
            is_same = other.plain_call().func is plain.func if type(other) is Write else other is op  # type: ignore[union-attr]
            if not is_same or self._homes.get(term, [None])[0] is not home:
                break
            links.append(link)
        links.reverse()
        base, lanes = (
            self._calls[links[0]][1][0],
            self._gathered([self._calls[p][1][1] for p in links]),
        )
        if lanes is None:
            return
        if adds:
            made = _Made(op, [base, _Made(Summed(), [lanes])])
        else:
            indices = [self._assigned_index(link) for link in links]
            if None in indices or not Entries.fits(indices):  # type: ignore[arg-type]
                return
            made = _Made(Assigned(indices), [base, lanes])  # type: ignore[arg-type]
        # The earlier links have no other reader. Marking them spares each a search of its own.
        self._replaced.update(dict.fromkeys(links, made))

    def _assigned_index(self, position: int) -> tuple[Any, ...] | None:
        op, args = self._calls[position]
        template = op.plain_call().template  # type: ignore[attr-defined]
        index = filled(template, args, self._values[position])[1]
        return basic_index(index) if self._is_fixed(position) else None

    def _earlier_link(self, link: int) -> int | None:
        """The call of two tensors whose result only `link` reads, as its first argument."""
        op, (earlier, _) = self._calls[link]
        for _ in range(2 if type(op) is Write else 1):  # A write's new contents are a pick of it.
            is_private = len(self._users[earlier]) == 1 and earlier not in self._outputs
            if earlier < 0 or not is_private or earlier in self._homes:
                return None
            position, (other, args) = earlier, self._calls[earlier]
            earlier = args[0] if args else -1
        is_alike = type(other) is type(op) and len(args) == 2 and other.scalars == op.scalars
        return position if is_alike and (type(op) is not Write or other.plain_call()) else None  # type: ignore[attr-defined]

    def _written(self) -> tuple[Structure, list[int], list[int]]:
        """The rolled structure, less what the outputs do not need; its numbers; its outputs."""
        key: list[Any] = []
        numbers = [*range(self._structure.sizes)]
        places: dict[Any, int] = {}
        unstacked: dict[_Made, _Made] = {}

        def made_for(position: int) -> _Made:
            if position in self._homes:
                home, lane = self._homes[position]
                parts = unstacked.setdefault(home, _Made(Unstacked(), [home]))
                return _Made(ops.pick(lane, True), [parts])
            op, args = self._calls[position]
            return self._replaced.get(position) or _Made(op, args, self._places[position])

        made: dict[Any, _Made] = {}
        # A test of the data counts though nothing reads it, and so does a write to a saved tensor.
        effects = [p for p, (op, _) in enumerate(self._calls) if op.checks or op.overwritten]
        effects = [p for p in effects if p not in self._replaced and p not in self._homes]
        pending: list[Any] = [*reversed(effects), *reversed(self._outputs)]
        while pending:
            if (item := pending[-1]) in places or (isinstance(item, int) and item < 0):
                pending.pop()
                continue
            if item not in made:
                made[item] = item if isinstance(item, _Made) else made_for(item)
                pending += reversed(made[item].args)
                continue
            call = made[pending.pop()]
            if not all(arg in places or (isinstance(arg, int) and arg < 0) for arg in call.args):
                raise Unproved
            key += [call.op, *(places.get(arg, arg) for arg in call.args)]
            numbers += call.numbers
            places[item] = len(places)
        outputs = [places[position] for position in self._outputs]
        return Structure(tuple(key), self._structure.forms), numbers, outputs


class _Reordered(Entries):
    """Some lanes of a rolled call, in any order."""


def _is_gradients(made: _Made) -> bool:
    """Whether `made` is one result of rolled gradient calls."""
    source = made.args[0]
    return type(made.op) is Pick and isinstance(source, _Made) and type(source.op) is GradientLanes


class _Cone:
    """The calls with lanes between some outputs and the values where the lanes begin.

    `moving` has the original's calls that may depend on the targets.
    """

    def __init__(self, moving: set[int]) -> None:
        self.moving = moving
        self.inputs: list[_Made | int] = []
        self.cuts: list[Cut] = []
        self.numbers: list[int] = []
        self.weight = 0
        self._key: list[Any] = []
        self._count = 0
        self._places: dict[Any, int] = {}

    def structure(self) -> Structure:
        return Structure(tuple(self._key), ())

    def place_of(self, column: _Made | int, *, is_end: bool = False) -> int:
        """The position of `column` in the cone. It gets lanes if it moves with the targets."""
        if column not in self._places:
            self._places[column] = self._added(column, is_end)
        return self._places[column]

    def _moves(self, column: _Made | int) -> bool:
        if isinstance(column, int):
            return column in self.moving
        return any(map(self._moves, column.members or column.args))

    def _input(self, column: _Made | int, *cut: Any) -> int:
        if cut:
            self.cuts.append(Cut(len(self.inputs), *cut))
        self.inputs.append(column)
        return -len(self.inputs)

    def _added(self, column: _Made | int, is_end: bool) -> int:
        if not self._moves(column):
            if is_end:
                raise Unproved
            return self._input(column)
        if isinstance(column, int):
            return self._input(column, None)
        op = column.op
        if type(op) is Stacked:
            raise Unproved
        if type(op) is _Reordered or _is_gradients(column):
            return self._input(column, None, True)
        if type(op) is Entries and not op.laned:
            return self._input(column.args[0], op)
        args = [*map(self.place_of, column.args)]
        if type(op) is OverLanes:
            op = op.on([isinstance(arg, _Made) or self._moves(arg) for arg in column.args])
        self._key += [op, *args]
        self.numbers += column.numbers
        self.weight += op.weight
        self._count += 1
        return self._count - 1
