"""The graph of noted calls, and the recordings that are cut from it.

Each value points to the values that it is computed from, and a placeholder points to its value. So
work that the user's code has dropped is freed, and never becomes a part of any recording.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgrad._ir.dump import DUMPED
from gradgrad._ir.location import Location, at_line
from gradgrad._record.layouts import Form
from gradgrad._record.ops import NotedOp
from gradgrad._record.scalars import Scalar
from gradgrad._record.templates import Parts
from gradgrad._torch.tracing import version

next_serial = itertools.count(1).__next__
by_serial, is_spent = attrgetter("serial"), attrgetter("spent")
_KEPT_STRUCTURES = 512


class Slot:
    """One value: the result of `op`, or, with no `op`, a real tensor as it was when it was read.

    A call that gives several tensors has a slot with no layout, which others pick from.
    """

    data: Tensor | None = None  # Its contents, once known. No user's code ever holds this tensor.
    tensor: Any = None  # The same with a history: the real tensor, or a result of a program.
    inside: Sequence["Slot"] = ()  # Of a derivative: the values that it passes back through.
    spent = False  # Whether a backward pass has freed a part of its history.
    where: Location | None = None  # Kept only if data can make the call fail, or for a dump.
    # Of a result: when `tensor` was made, and its place in the structure that computed it.
    era, position = -1, -1
    structure: "Structure | None" = None
    # Of a real tensor: how to tell that it has changed.
    version, checked, memory, lent = 0, 0, 0, False
    history: tuple[Any, Tensor] | None = None  # Its node, and a copy that leads to that node.

    def __init__(
        self, op: NotedOp | None, args: Sequence["Slot"], numbers: Sequence[Any], layout: Any
    ) -> None:
        self.op, self.args, self.numbers, self.layout = op, args, numbers, layout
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
        self.usage: Any = None
        self.lines: list[Location | None] = []  # Of each call, for a dump.

    def replay(
        self,
        inputs: Sequence[Tensor],
        numbers: Sequence[Any],
        outputs: Sequence[int],
        after: Callable[[int, Any], Any] | None = None,
    ) -> list[Tensor]:
        """Make the calls, and give the values at `outputs`. `after` may replace each result."""
        values: list[Any] = [*[None] * len(self.calls), *reversed(inputs)]
        last_use = {arg: index for index, (_, args) in enumerate(self.calls) for arg in args}
        last_use.update(dict.fromkeys(outputs, -1))
        start = self.sizes
        for index, (op, args) in enumerate(self.calls):
            end = start + len(op.scalars)
            run = at_line(self.lines[index])(op.run) if self.lines else op.run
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
    """`calls` as a pure function of `inputs` and `numbers`. The first inputs are `given`."""

    __slots__ = ("calls", "inputs", "numbers", "positions", "structure")

    def __init__(self, calls: Iterable[Slot], given: Iterable[Slot] = ()) -> None:
        self.calls = sorted(calls, key=by_serial)
        positions = self.positions = dict(zip(self.calls, itertools.count(), strict=False))
        inputs = self.inputs = [slot for slot in dict.fromkeys(given) if slot not in positions]
        positions.update(zip(inputs, itertools.count(-1, -1), strict=False))
        key: list[Any] = []
        numbers: list[Any] = []
        for slot in self.calls:
            key.append(slot.op)
            numbers += slot.numbers
            for arg in slot.args:
                if arg not in positions:
                    inputs.append(arg)
                    positions[arg] = -len(inputs)
                key.append(positions[arg])
        self.numbers = (*[n for slot in inputs for n in slot.layout.shape], *numbers)
        self.structure = structure(tuple(key), tuple([slot.layout.form for slot in inputs]))
        if DUMPED:
            self.structure.lines = [slot.where for slot in self.calls]
