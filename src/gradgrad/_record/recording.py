"""The graph of noted calls, and the recordings that are cut from it.

Each value points to the values that it is computed from, and a placeholder points to its value. So
work that the user's code has dropped is freed, and never becomes a part of any recording.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgrad._ir.dump import DUMPED
from gradgrad._ir.location import Location, at_line
from gradgrad._record.layouts import Form
from gradgrad._record.ops import NotedOp
from gradgrad._record.scalars import Scalar
from gradgrad._record.snapshots import Snapshot
from gradgrad._record.templates import Parts
from gradgrad._record.work import NO_WORK, Work
from gradgrad._torch.tracing import version

next_serial = itertools.count(1).__next__
by_serial, is_spent = attrgetter("serial"), attrgetter("spent")
_shape, _numbers = attrgetter("layout.shape"), attrgetter("numbers")
_KEPT_STRUCTURES = 512


class Slot:
    """One value: the result of `op`, or, with no `op`, a real tensor as it was when it was read.

    A call that gives several tensors has a slot with no layout, which others pick from.
    """

    data: Tensor | None = None  # Its contents, once known. No user's code ever holds this tensor.
    history: Any = None  # Of a computed result that requires grad: where its history is kept.
    inside: Sequence["Slot"] = ()  # Of a derivative: the values that it passes back through.
    is_suspect = False  # Whether its program has met a bad index on a GPU.
    spent = False  # Whether a backward pass has freed a part of its history.
    where: Location | None = None  # Kept only where an error or a dump may need it.
    place = -1  # On the cursor's trail.
    # The structure of the last recording that computed it, and its position there.
    structure: "Structure | None" = None
    position = -1
    snapshot: Snapshot = None  # type: ignore[assignment]  # Of a real tensor, or a lent result.
    extent: tuple[int, int] | None = None  # Of real indices: the least and the greatest.

    def __init__(
        self,
        op: NotedOp | None,
        args: Sequence["Slot"],
        numbers: Sequence[Any],
        layout: Any,
        work: Work = NO_WORK,
    ) -> None:
        self.op, self.args, self.numbers, self.layout, self.work = op, args, numbers, layout, work
        self.serial = next_serial()


def reach(roots: Iterable[Slot], is_given: Callable[[Slot], bool], found: set[Slot]) -> set[Slot]:
    """Add to `found` the calls that compute `roots` from real tensors and given values."""
    pending = [root for root in roots if root.op is not None and not is_given(root)]
    while pending:
        slot = pending.pop()
        if slot not in found:
            found.add(slot)
            # A derivative needs the autograd graph of these, and not only their values.
            pending += slot.inside
            for arg in slot.args:
                if arg.op is not None and arg not in found and not is_given(arg):
                    pending.append(arg)
    return found


def never(slot: Slot) -> bool:
    return False


class Structure:
    """A recording without its tensors and numbers. Equal structures are one object.

    `key` has each op, followed by the positions of its arguments. Inputs count from -1 down.
    """

    def __init__(self, key: tuple[Any, ...], forms: tuple[Form, ...]) -> None:
        self.forms = forms
        self.calls: list[tuple[NotedOp, list[int]]] = []
        for token in key:
            if type(token) is int:
                self.calls[-1][1].append(token)
            else:
                self.calls.append((token, []))
        # The numbers are the shapes of the inputs, and then those of each call.
        self.sizes = sum(len(form.axes) for form in forms)
        self.scalars: list[Scalar] = [None] * self.sizes
        self.scalars += [scalar for op, _ in self.calls for scalar in op.scalars]
        self.weight = sum(op.weight for op, _ in self.calls)
        self.probes: Any = None
        self.last_outcome: Any = None  # Of its last call, with the numbers that it was for.
        self.usage: Any = None
        self.lines: list[Location | None] = []  # Of each call, for a dump.

    def replay(
        self,
        inputs: Sequence[Tensor],
        numbers: Sequence[Any],
        outputs: Sequence[int],
        after: Callable[[int, Any], Any] | None = None,
        lines: Sequence[Location | None] = (),
    ) -> list[Tensor]:
        """Make the calls, and give the values at `outputs`. `after` may replace each result."""
        values: list[Any] = [*[None] * len(self.calls), *reversed(inputs)]
        last_use = {arg: index for index, (_, args) in enumerate(self.calls) for arg in args}
        last_use.update(dict.fromkeys(outputs, -1))
        start, lines = self.sizes, lines or self.lines
        for index, (op, args) in enumerate(self.calls):
            end = start + len(op.scalars)
            run = at_line(lines[index])(op.run) if lines and lines[index] else op.run
            result = run([values[arg] for arg in args], numbers[start:end])
            result = result if isinstance(result, Tensor) else Parts([result]).tensors
            for arg, contents in (
                zip(op.overwritten, result, strict=False) if op.overwritten else ()
            ):
                # Autograd has to refuse a saved tensor that the user's code went on to change.
                if args[arg] >= 0 and values[args[arg]].requires_grad and version(contents):
                    torch.autograd.graph.increment_version(values[args[arg]])
            values[index], start = result if after is None else after(index, result), end
            for arg in args:
                if last_use[arg] == index:
                    values[arg] = None
        return [values[position] for position in outputs]


structure = lru_cache(_KEPT_STRUCTURES)(Structure)


class Recording:
    """`calls`, in their order, as a pure function of `inputs` and `numbers`."""

    def __init__(self, calls: Sequence[Slot], inputs: Sequence[Slot], structure: Structure) -> None:
        self.calls, self.inputs, self.structure = calls, inputs, structure
        self.numbers = tuple(itertools.chain(*map(_shape, inputs), *map(_numbers, calls)))
        if DUMPED:
            structure.lines = [slot.where for slot in calls]

    @cached_property
    def positions(self) -> dict[Slot, int]:
        positions = dict(zip(self.calls, itertools.count(), strict=False))
        positions.update(zip(self.inputs, itertools.count(-1, -1), strict=False))
        return positions

    def work(self) -> Work:
        return Work(*map(sum, zip(NO_WORK, *(slot.work for slot in self.calls), strict=True)))


def cut(calls: Iterable[Slot], given: Iterable[Slot] = ()) -> Recording:
    """The recording of `calls`. Its first inputs are those of `given` that are not among them."""
    calls = sorted(calls, key=by_serial)
    positions = dict(zip(calls, itertools.count(), strict=False))
    inputs = [slot for slot in dict.fromkeys(given) if slot not in positions]
    positions.update(zip(inputs, itertools.count(-1, -1), strict=False))
    key: list[Any] = []
    for slot in calls:
        key.append(slot.op)
        for arg in slot.args:
            if arg not in positions:
                inputs.append(arg)
                positions[arg] = -len(inputs)
            key.append(positions[arg])
    forms = tuple([slot.layout.form for slot in inputs])
    recording = Recording(calls, inputs, structure(tuple(key), forms))
    recording.positions = positions
    return recording
