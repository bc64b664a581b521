"""Noting calls: placeholders for their results, and new values for what they write to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradgrad._ir.dump import DUMPED
from gradgrad._ir.location import user_location
from gradgrad._record import ops
from gradgrad._record.draws import drawn
from gradgrad._record.inputs import Inputs
from gradgrad._record.noise import Draw, Noise
from gradgrad._record.ops import Function, NotedOp, ViewCall, is_one_tensor
from gradgrad._record.outcomes import outcome_of
from gradgrad._record.placeholders import (
    HANDLES,
    Handle,
    Memory,
    adopt,
    make_real,
    placeholder,
    repoint,
    value_of,
)
from gradgrad._record.recording import Slot, next_serial
from gradgrad._record.rerooting import NewLeaves
from gradgrad._record.templates import Parts, filled
from gradgrad._record.variants import Outcome
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import has_own_dispatch, is_dense, is_exclusive
from gradgrad._trace.refusal import Untraceable

# By a call's function, settings, template, layouts and numbers.
_known: dict[tuple[Any, ...], tuple[NotedOp, Outcome | Untraceable]] = {}
_KEPT_CALLS = 16384
# Work that nothing reads or differentiates is done after this many calls, so that it can be freed.
_CALLS_BETWEEN_SWEEPS = 4096
_COPIES_BETWEEN_SWEEPS = 64 << 20


class CannotWait(Exception):
    """This call has to run at once, for the reason given."""

    def __init__(self, reason: Untraceable) -> None:
        self.reason = reason


class NeedsValues(Exception):
    """This call writes to a real tensor, which takes no history from the other arguments."""


@dataclass(eq=False)
class Nesting:
    """The one call of a function that was given to an operator such as `vmap`.

    With `exact`, its arguments hold the very values that the operator would pass.
    """

    exact: bool
    arguments: Sequence[Slot]
    start: int = field(default_factory=next_serial)
    broken: Untraceable | None = None
    noise: Noise | None = None  # Only if the one call stands for many, as in `scan` and `vmap`.
    writes: bool = False
    asks_history: bool = False  # Whether what it does may depend on what requires grad.
    leaves: NewLeaves = field(default_factory=NewLeaves)

    def holds(self, slot: Slot) -> bool:
        """Whether `slot` stands for a value that the operator's own calls will have instead."""
        return slot.serial > self.start or slot in self.arguments


class Session:
    """The calls noted on one thread. A subclass decides how they are computed."""

    def __init__(self, *, notes_all: bool) -> None:
        self.notes_all = notes_all  # Even calls that have nothing to do with gradients.
        self.inputs = Inputs()
        self.nestings: list[Nesting] = []
        self.leaves: list[Handle] = []  # On which the user's code has called `requires_grad_`.
        # Each is given a real tensor before a write, and whether it holds running statistics.
        self.savers: list[Callable[[Tensor, bool], None]] = []
        self.resting = 0  # For this many calls nothing is noted, since noting has not paid.
        self.detaches = False  # Whether the caller has gradients off, and no write takes a history.
        self.constants: list[Tensor] = []  # Made at once, from nothing but numbers.
        self.real_calls = self.exposures = self.noted = 0
        self._sweep_at, self.copy_limit = _CALLS_BETWEEN_SWEEPS, _COPIES_BETWEEN_SWEEPS

    def value(self, handle: Handle) -> Tensor:
        """The contents of a placeholder, which stays one."""
        raise NotImplementedError

    def settle(self, handles: Sequence[Handle]) -> None:
        """Turn these placeholders real, and all others that share memory or history with them."""
        raise NotImplementedError

    def backward(
        self,
        roots: Sequence[Tensor],
        run: Callable[..., None],
        keep: bool,
        inputs: Sequence[Tensor] | None,
    ) -> None:
        """`run(tensors)` makes a backward pass from real tensors in the places of `roots`.

        With `keep` it frees nothing. With `inputs` it goes only toward those.
        """
        raise NotImplementedError

    def obstruct(self, reason: Untraceable, *, uncompiled: bool = True, cuts: bool = True) -> None:
        """Something could not wait.

        With `uncompiled`, it ran tensor work as it is. With `cuts`, it ended a recording early.
        """
        raise NotImplementedError

    def sweep(self) -> None:
        """Compute what has waited for long, so that its inputs can be freed."""
        raise NotImplementedError

    def put_off_sweep(self) -> None:
        """A sweep in mid-step would cut that step's recording where no other step's is cut."""
        self._sweep_at = self.noted + _CALLS_BETWEEN_SWEEPS

    def is_due(self) -> bool:
        """Whether so much has been noted or copied that it is time for a sweep."""
        return self.noted > self._sweep_at or self.inputs.bytes > self.copy_limit

    def rest(self, ends_step: bool) -> None:
        """Count a call that was not looked at."""
        raise NotImplementedError

    def live(self) -> list[Handle]:
        return [handle for handle in [*HANDLES.values()] if handle.owner is self]

    def slots(self, tensors: Sequence[Tensor]) -> list[Slot]:
        exposures, found = self.exposures, []
        for tensor in tensors:
            handle = HANDLES.get(id(tensor))
            if handle is None:
                if (slot := self.inputs.slot_if_dense(tensor)) is None:
                    cure = "Record the part that works on dense tensors."
                    raise CannotWait(Untraceable("uses a tensor that is not dense", cure))
                found.append(slot)
            elif handle.owner is self and (handle.memory is None or self.shows(handle.memory)):
                found.append(handle.slot)
            else:
                make_real([tensor])
                found.append(self.inputs.slot(tensor))
        return found if exposures == self.exposures else self.slots(tensors)

    def shows(self, memory: Memory) -> bool:
        """Whether `memory` is up to date: a view of a real tensor has to show each change to it."""
        if memory.origin is not None:
            return self.inputs.slot(memory.origin[0]) is memory.origin[2]
        return memory.source is None or self.inputs.slot(memory.source) is memory.root

    def note(
        self,
        func: Callable[..., Any],
        parts: Parts,
        kind: type[Tensor] = Tensor,
        scalars: tuple[Any, ...] | None = None,
    ) -> Any:
        """The result of `func(*args, **kwargs)`, where `parts` has `(*args, kwargs)`."""
        if self.is_due() and not self.nestings:
            self.put_off_sweep()
            self.sweep()
        tensors, numbers, settings = parts.tensors, parts.numbers, ops.settings()
        slots = self.slots(tensors)
        layouts = [slot.layout for slot in slots]
        key = func, settings, *parts.template, *layouts, *numbers
        if (known := _known.get(key)) is None:
            forms = tuple([layout.form for layout in layouts])
            op: NotedOp = ops.function(func, settings, tuple(parts.template), forms, scalars)
            if len(_known) > _KEPT_CALLS:
                _known.clear()
            known = _known[key] = op, outcome_of(op, layouts, numbers)
        op, outcome = known
        if not isinstance(outcome, Outcome):
            raise CannotWait(outcome)
        if outcome.written:
            self._check_writes(tensors, outcome)
        if outcome.draw is not None:
            draws = self.draw(outcome.draw)
            slots += self.slots(draws)
            op = drawn(op, tuple(slot.layout.form for slot in slots[-len(draws) :]))
            outcome, tensors = self._outcome(op, slots, numbers), tensors + draws
        if outcome.written:
            return self._write(op, tensors, slots, numbers, outcome, kind)
        return self.results(op, tensors, slots, numbers, outcome, kind)

    def standing_for(self, slot: Slot) -> Tensor:
        """A placeholder through which a call can take `slot` as an argument."""
        return placeholder(slot, self)[0]

    def note_history_asked(self) -> None:
        for nesting in self.nestings:
            nesting.asks_history = True

    def noises(self) -> list[Noise]:
        return [nesting.noise for nesting in self.nestings if nesting.noise is not None]

    def draw(self, make: Draw) -> list[Tensor]:
        self.real_calls += 1
        for noise in (noises := self.noises()):
            noise.look_for_others()
        made = make()
        for noise in noises:
            noise.add(make, made)
        return made

    def draw_for_user(self, make: Callable[[], Tensor]) -> Tensor:
        """Where the draw stands for many it is a placeholder, so that a read of it is noticed."""
        (made,) = self.draw(lambda: [make()])
        if not self.noises():
            return made
        with torch.enable_grad():
            return self.note(Tensor.clone, Parts((made, {})))

    def _outcome(self, op: NotedOp, slots: Sequence[Slot], numbers: Sequence[Any]) -> Outcome:
        outcome = outcome_of(op, [slot.layout for slot in slots], numbers)
        if not isinstance(outcome, Outcome):
            raise CannotWait(outcome)
        return outcome

    def _append(
        self, op: NotedOp, slots: Sequence[Slot], numbers: Sequence[Any], outcome: Outcome
    ) -> list[Slot]:
        """A slot for each result."""
        self.noted += 1
        one = is_one_tensor(outcome.template)
        call = Slot(op, slots, numbers, outcome.results[0].layout if one else None)
        if op.may_fail or DUMPED:
            call.where = user_location()
        if one:
            return [call]
        return [
            Slot(ops.pick(index, result.base is not None), (call,), (), result.layout)
            for index, result in enumerate(outcome.results)
        ]

    def results(
        self,
        op: NotedOp,
        tensors: Sequence[Tensor],
        slots: Sequence[Slot],
        numbers: Sequence[Any],
        outcome: Outcome,
        kind: type[Tensor] = Tensor,
        inside: Sequence[Slot] = (),
    ) -> Any:
        made, one = [], is_one_tensor(outcome.template)
        new = self._append(op, slots, numbers, outcome)
        if inside and new:
            (new[0] if one else new[0].args[0]).inside = inside
        for part, (slot, (_, base, is_base)) in enumerate(zip(new, outcome.results, strict=True)):
            if base is not None and is_base:
                made.append(tensors[base])
                continue
            tensor, handle = placeholder(slot, self, kind)
            if base is not None:
                layouts = tuple([each.layout for each in slots])
                view = ViewCall(op, tuple(numbers), base, layouts, None if one else part)
                handle.show(tensors[base], slots[base], view)
            made.append(tensor)
        return made[0] if one else filled(outcome.template, made, outcome.numbers)[0]

    def _check_writes(self, tensors: Sequence[Tensor], outcome: Outcome) -> None:
        targets = [tensors[index] for index in outcome.written]
        handles = [HANDLES.get(id(tensor)) for tensor in targets]
        memories = [handle.memory for handle in handles if handle and handle.memory]
        shown = any(
            memory.source is not None or memory.origin or memory.is_aliased() for memory in memories
        )
        paths = [view for handle in handles if handle for view in handle.path]
        tangled = len({*map(id, targets)}) < len(targets) or len({*memories}) < len(memories)
        if shown or tangled or any(len(view.layouts) > 1 for view in paths):
            raise CannotWait(_shared_write())
        if any(r.base is not None and r.base not in outcome.written for r in outcome.results):
            raise CannotWait(_shared_write())
        real = [x for x, handle in zip(targets, handles, strict=True) if handle is None]
        if not real:
            return
        with without_function_modes():
            attaches = any(result.layout.requires_grad for result in outcome.results) or (
                torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
            )
            if not attaches and len(real) == len(targets) and not _gives_more(outcome):
                raise NeedsValues
            for x in real:
                if type(x) is not Tensor or x.requires_grad:
                    raise CannotWait(_shared_write())
                if not (_gives_more(outcome) or self._may_adopt(x)):
                    raise CannotWait(_shared_write())

    def _may_adopt(self, tensor: Tensor) -> bool:
        """Whether a real tensor can be a placeholder for a while, with nobody the wiser."""
        memories = [handle.memory for handle in [*HANDLES.values()] if handle.memory is not None]
        viewed = (memory.origin[0] if memory.origin else memory.source for memory in memories)
        return is_exclusive(tensor) and all(each is not tensor for each in viewed)

    def _write(
        self,
        op: NotedOp,
        tensors: Sequence[Tensor],
        slots: list[Slot],
        numbers: Sequence[Any],
        outcome: Outcome,
        kind: type[Tensor],
    ) -> Any:
        """Give each written memory a new root, and take its views from that."""
        paths, steps = [], []
        for index in outcome.written:
            handle = HANDLES.get(id(tensors[index]))
            path = handle.path if handle else ()
            paths.append((index, tuple((view.op, view.part) for view in path)))
            steps += [n for view in path for n in view.numbers]
            slots[index] = handle.memory.root if handle and handle.memory else slots[index]
        pure = ops.write(op, tuple(paths), tuple([slot.layout.form for slot in slots]))
        numbers = [*steps, *numbers]
        new = iter(self._append(pure, slots, numbers, self._outcome(pure, slots, numbers)))
        roots = {index: next(new) for index in outcome.written}
        at_once = []
        for index, root in roots.items():
            if (handle := HANDLES.get(id(target := tensors[index]))) is None:
                self.before_write([target], statistics=_gives_more(outcome))
                if not self._may_adopt(target):
                    at_once.append((target, self.standing_for(root)))
                    continue
                handle = adopt(target, slots[index], self)
            self._reroot(handle, root)
        made = []
        for _, base, is_base in outcome.results:
            if base is not None and is_base and base in outcome.written:
                made.append(tensors[base])
                continue
            tensor, handle = placeholder(next(new), self, kind)
            made.append(tensor)
            if base is not None:
                first, second = HANDLES[id(tensors[base])].shared(), handle.shared()
                first.aliases, second.aliases = [second], [first]
        # These are running statistics that something else can see, such as a kept `state_dict`.
        for target, contents in at_once:
            target.data.copy_(value_of(contents))
        return filled(outcome.template, made, outcome.numbers)[0]

    def _reroot(self, handle: Handle, root: Slot) -> None:
        if handle.memory is None:
            return repoint(handle, root)
        handle.memory.root = root
        for each in [*handle.memory.handles.values()]:
            slot = root
            for op, numbers, base, layouts, part in each.path:
                assert isinstance(op, Function)
                slots = [
                    slot if i == base else self.inputs.slot(other.blank())
                    for i, other in enumerate(layouts)
                ]
                op = op.on(tuple([given.layout.form for given in slots]))
                slot = self._append(op, slots, numbers, self._outcome(op, slots, numbers))[
                    part or 0
                ]
            repoint(each, slot)
        return None

    def before_write(self, tensors: Iterable[Tensor], statistics: bool = False) -> None:
        """Real `tensors` may be about to change."""
        with without_function_modes():
            dense = [
                x
                for x in tensors
                if id(x) not in HANDLES and is_dense(x) and not has_own_dispatch(type(x))
            ]
            self.inputs.may_change(dense)
            for nesting in self.nestings:
                nesting.writes = True
            for save in self.savers:
                for x in dense:
                    save(x, statistics or _is_count(x))


def _is_count(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and not tensor.dim()


def _gives_more(outcome: Outcome) -> bool:
    return bool(outcome.results) and all(result.base is None for result in outcome.results)


def _shared_write() -> Untraceable:
    return Untraceable(
        "writes to a tensor whose memory or history began outside the recording",
        "Use the form of the operator that is not in place.",
    )
