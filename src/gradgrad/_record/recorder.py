"""Noting calls: a slot for each result, and a placeholder that stands for it.

The recorder computes nothing. It asks its *host* for a value or a real tensor, and the host also
decides when noting is not worth while. These hold between any two torch calls:

- A slot's arguments are older than it is, and its value never changes.
- A placeholder's slot has the value that eager mode's tensor would have now, unless the placeholder
  shows real memory that has changed since. `shows` tells, and is asked at each use.
- Inside a block, every real tensor has the history that eager mode would have given it.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradgrad._effects.calls import READS, SAMPLERS, spellings
from gradgrad._effects.signals import holding_signals
from gradgrad._ir.dump import DUMPED
from gradgrad._ir.location import user_location
from gradgrad._record import ops, writes
from gradgrad._record.callers import may_be_caught
from gradgrad._record.cursor import Cursor
from gradgrad._record.draws import drawn
from gradgrad._record.inputs import TABLE_BYTES, Inputs
from gradgrad._record.layouts import Layout, layout_if_dense
from gradgrad._record.nesting import Nesting, abandon
from gradgrad._record.noise import Draw, Noise
from gradgrad._record.ops import NotedOp, ViewCall, is_one_tensor
from gradgrad._record.outcomes import CannotWait, NeedsValues, known_call, outcome_or_stop
from gradgrad._record.placeholders import HANDLES, Handle, Memory, Placeholders, make_real
from gradgrad._record.recording import Slot
from gradgrad._record.snapshots import may_change
from gradgrad._record.templates import Parts, filled
from gradgrad._record.variants import Outcome
from gradgrad._record.work import NO_WORK, Work
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import has_own_dispatch, is_dense
from gradgrad._trace.refusal import Untraceable

# Work that nothing reads or differentiates is done after this many calls, so that it can be freed.
_CALLS_BETWEEN_SWEEPS = 4096
_BYTES_BETWEEN_SWEEPS = 64 << 20
# With gradients off, only these start a recording: the rest is mostly an update of the weights.
_LAYERS = frozenset(spellings("linear conv1d conv2d conv3d embedding matmul __matmul__ addmm"))
_LOOKUPS = frozenset(
    spellings("__getitem__ embedding embedding_bag index_select gather take narrow select")
)


def may_start(func: Any) -> bool:
    """Whether `func` can start a recording, given a real tensor that requires grad."""
    return torch.is_grad_enabled() or func in _LAYERS


class Host(Protocol):
    def compute(self, slot: Slot) -> None:
        """Give `slot` its `data`."""

    def realise(self, handles: Sequence[Handle], whole: bool = False) -> None:
        """Turn these real. With `whole`, so is all that shares a call with them, by a replay."""

    def backward(self, roots: Sequence[Tensor], request: Any) -> None:
        """Make the backward pass that `request`, a `BackwardPass`, describes."""

    def obstruct(self, reason: Untraceable, uncompiled: bool) -> None:
        """Something could not wait. With `uncompiled`, it ran tensor work as it is."""

    def step_aside(self) -> None:
        """Turn all that waits into what eager mode would have had."""

    def open_step(self) -> None:
        """This is the first call since a computation to read a real tensor. It may start a rest."""

    def end_rest(self, at_backward: bool) -> None:
        """The calls of a rest are used up, or one is a backward pass or sets the grad mode."""

    def sweep(self) -> None:
        """Compute what has waited for long, so that its inputs can be freed."""


class Noted(NamedTuple):
    """A call that neither writes nor draws, as the full way has noted it."""

    op: NotedOp
    tensors: list[int]  # Their `id`s, since it must not keep a placeholder alive.
    slots: Sequence[Slot]
    numbers: Sequence[Any]
    outcome: Outcome
    kind: type[Tensor]


class Recorder:
    """The calls noted on one thread.

    If they are those of one function, `caller` is the code that calls it. All of them are then
    noted, even those that no gradient depends on.
    """

    def __init__(self, host: Host, caller: CodeType | None) -> None:
        self.host, self.caller, self.notes_all = host, caller, caller is not None
        self.inputs, self.cursor, self.placeholders = Inputs(), Cursor(), Placeholders(self)
        self.thread = threading.get_ident()
        self.nestings: list[Nesting] = []
        # Views of real tensors on which the user's code has called `requires_grad_`.
        self.leaves: list[tuple[Handle, Memory]] = []
        self.lent: list[weakref.ref[Slot]] = []  # Results whose memory the user's code can write.
        # Each is given a real tensor before a write, and whether it holds running statistics.
        self.savers: list[Callable[[Tensor, bool], None]] = []
        self.constants: list[Tensor] = []  # Made at once, from nothing but numbers.
        self.risky: list[Slot] = []  # Calls that may raise, and so must run even if unused.
        self.resting = 0  # For this many calls nothing is noted.
        self.detaches = False  # Whether the caller has gradients off, and no write takes a history.
        self.last: Noted | None = None
        self.noted = self.noted_in_full = 0
        # How often something was read, drawn or run that no recording shows. The mode counts each
        # call here until it has seen that call noted, so what nobody foresaw counts too.
        self.escapes = 0
        self.is_between = True  # Whether no step has been opened since the last computation.
        self.sweep_at, self._most_bytes = _CALLS_BETWEEN_SWEEPS, _BYTES_BETWEEN_SWEEPS
        # The share of the way to the next sweep that is used, and the most that one stretch took.
        self._used = self._stride = 0.0

    # When to note.

    def starts(self, func: Any, tensors: Sequence[Tensor]) -> bool:
        """Whether a call on real tensors alone is worth noting."""
        if func in READS or func in SAMPLERS:
            return False
        if self.notes_all or self.nestings:
            return True
        if not may_start(func):
            return False
        with without_function_modes():
            return any(map(_may_be_trained, tensors))

    def may_note(self, opens: bool = True) -> bool:
        """Ask before noting a call. With `opens`, it may be the first call of a step."""
        if not self.nestings:
            if self.is_due() or (opens and self.is_between and self._is_due_soon()):
                self.put_off_sweep()
                self.host.sweep()
            if opens and self.is_between and not self.resting:
                self.is_between = False
                self.host.open_step()
        return not self.resting

    def is_due(self) -> bool:
        """Whether so much has been noted or copied that it is time for a sweep."""
        return self.noted > self.sweep_at or self.inputs.bytes > self._most_bytes

    def _is_due_soon(self) -> bool:
        """Asked after each computation: whether a sweep would fall before the next one.

        A simulation has no backward pass to put sweeps off. One that cut an evaluation in two would
        make new structures, and the loop would stall to compile them.
        """
        calls = 1 - (self.sweep_at - self.noted) / _CALLS_BETWEEN_SWEEPS
        used = max(calls, self.inputs.bytes / self._most_bytes)
        self._stride, self._used = max(self._stride, used - self._used), used
        return used + min(1.25 * self._stride, 0.5) > 1

    def put_off_sweep(self) -> None:
        """A sweep in mid-step would cut that step's recording where no other step's is cut."""
        self.sweep_at = self.noted + _CALLS_BETWEEN_SWEEPS
        self._used = self._stride = 0.0

    def hasten_sweep(self) -> None:
        self.sweep_at = -1

    def end_step(self) -> None:
        self._most_bytes = max(self._most_bytes, 4 * self.inputs.bytes)
        self.put_off_sweep()

    def restart(self) -> None:
        """Some slots have been computed, or have changed their nature."""
        # Another thread may come while this one is in the middle of a move of the cursor.
        if threading.get_ident() == self.thread:
            self.cursor.restart()
            self.is_between, self.last = True, None

    def close(self) -> None:
        """Let go of the user's tensors now, and not when the garbage collector next runs."""
        self.restart()
        self.risky = []
        # What depends on a failed call is still a placeholder, and needs the host for its error.
        if not self.placeholders.live():
            del self.host

    def let_through(self) -> None:
        """Code that the mode does not see has run, or is about to."""
        self.escapes += 1
        may_change()

    def obstruct(self, reason: Untraceable, uncompiled: bool = True) -> None:
        self.host.obstruct(reason, uncompiled)
        abandon(self.nestings, reason)

    # From tensors to slots.

    def slots(self, tensors: Sequence[Tensor]) -> list[Slot]:
        waiting = (HANDLES.get(id(tensor)) for tensor in tensors)
        if stale := [h() for h in waiting if h is not None and not self._is_current(h)]:
            make_real(stale)
        found = []
        with without_function_modes():
            for tensor in tensors:
                handle = HANDLES.get(id(tensor))
                if (slot := self.inputs.slot(tensor) if handle is None else handle.slot) is None:
                    cure = "Record the part that works on dense tensors."
                    raise CannotWait(Untraceable("uses a tensor that is not dense", cure))
                found.append(slot)
        return found

    def _is_current(self, handle: Handle) -> bool:
        return handle.owner is self and (handle.memory is None or self.shows(handle.memory))

    def shows(self, memory: Memory) -> bool:
        """Whether `memory` is up to date with the real tensor that it shares, if there is one."""
        if memory.real is None:
            return True
        with without_function_modes():
            return memory.real.snapshot.holds() and (
                memory.real.op is not None or self.inputs.held(memory.source) is memory.real  # type: ignore[arg-type]
            )

    def note_lent(self, slot: Slot) -> None:
        self.lent = [each for each in self.lent if (old := each()) and not old.spent]
        self.lent.append(weakref.ref(slot))

    def has_lent_out_a_write(self) -> bool:
        """Whether a result that backward passes may need has been written through a real alias."""
        with without_function_modes():
            return any(
                (s := r()) and not s.spent and s.snapshot.is_overwritten() for r in self.lent
            )

    def standing_for(self, slot: Slot) -> Tensor:
        """A placeholder through which a call can take `slot` as an argument."""
        return self.placeholders.make(slot)[0]

    # From placeholders to values.

    def value(self, handle: Handle) -> Tensor:
        """The contents of a placeholder, which stays one if it can."""
        self.escapes += 1
        if unfit := [each for each in self.nestings if not each.exact and each.holds(handle.slot)]:
            abandon(unfit, Untraceable("reads data inside the function of an operator"))
        if not self._is_current(handle):
            tensor: Any = handle()
            make_real([tensor])
            return tensor
        slot = handle.slot
        if slot.op is None:
            with without_function_modes():
                return slot.snapshot.contents()
        if slot.data is None:
            self.host.compute(slot)
        return slot.data  # type: ignore[return-value]

    def contents(self, tensor: Tensor) -> Tensor:
        """For a rule that has to read `tensor`, whether it is real or not."""
        self.escapes += 1
        handle = HANDLES.get(id(tensor))
        return tensor if handle is None else handle.owner.value(handle)

    def realise(self, handles: Sequence[Handle]) -> None:
        self.escapes += 1
        self.host.realise(handles)

    def before_realising(self, handles: Sequence[Handle], with_history: bool) -> None:
        holding = (each for each in self.nestings if any(each.holds(h.slot) for h in handles))
        if unfit := [each for each in holding if with_history or not each.exact]:
            abandon(unfit, Untraceable("needs a real tensor inside the function of an operator"))

    # Noting.

    @holding_signals
    def note(
        self,
        func: Callable[..., Any],
        parts: Parts,
        kind: type[Tensor] = Tensor,
        scalars: tuple[Any, ...] | None = None,
    ) -> Any:
        """The result of `func(*args, **kwargs)`, where `parts` has `(*args, kwargs)`."""
        tensors, numbers, self.last = parts.tensors, parts.numbers, None
        self.noted_in_full += 1
        if func in _LOOKUPS and not self.nestings and self._picks_from_a_table(func, parts):
            raise NeedsValues
        slots = self.slots(tensors)
        op, outcome = known_call(func, parts, [slot.layout for slot in slots], scalars)
        if outcome.bounds and not self.indices_fit(slots, outcome):
            raise CannotWait(Untraceable("uses an index that is out of range"))
        if outcome.written:
            writes.check(self, tensors, outcome)
        if outcome.draw is not None:
            draws = self.draw(outcome.draw)
            slots += self.slots(draws)
            op = drawn(op, tuple(slot.layout.form for slot in slots[-len(draws) :]))
            outcome = outcome_or_stop(op, [slot.layout for slot in slots], numbers)
            tensors = tensors + draws
        elif not outcome.written:
            self.last = Noted(op, [*map(id, tensors)], slots, numbers, outcome, kind)
        if outcome.written:
            result = writes.note(self, op, tensors, slots, numbers, outcome, kind)
        else:
            result = self.results(op, tensors, slots, numbers, outcome, kind)
        if op.raises:
            self._raise_in_time(Parts([result]).tensors)
        return result

    def _raise_in_time(self, results: Sequence[Tensor]) -> None:
        """Run a call such as a factorisation now, if the user's code may catch its error."""
        caller = self.nestings[-1].caller if self.nestings else self.caller
        for handle in [HANDLES[id(y)] for y in results if id(y) in HANDLES][:1]:
            if caller is None or may_be_caught(caller):
                self.value(handle)
            elif not self.nestings:
                self.risky.append(handle.slot)

    def _picks_from_a_table(self, func: Any, parts: Parts) -> bool:
        """Whether the call takes so little of a large real tensor that a copy would dwarf it."""
        with without_function_modes():
            handles = [HANDLES.get(id(x)) for x in parts.tensors]
            pairs = list(zip(parts.tensors, handles, strict=True))
            layouts: Any = [layout_if_dense(x) if h is None else h.slot.layout for x, h in pairs]
            if None in layouts or any(h and h.slot.layout.requires_grad for h in handles):
                return False
            place = max(range(len(layouts)), key=lambda index: layouts[index].bytes)
            table = layouts[place]
            if handles[place] or table.bytes < TABLE_BYTES or self.inputs.is_read(pairs[place][0]):
                return False
        result, base, _ = known_call(func, parts, layouts)[1].results[0]
        # A derivative by the table has to pass through the call. That is likely for a slice of
        # the points, and inside a compiled function it would be refused.
        if result.requires_grad and (base is not None or self.notes_all):
            return False
        return 8 * result.bytes <= table.bytes

    def indices_fit(self, slots: Sequence[Slot], outcome: Outcome) -> bool:
        """Eager mode raises for a bad index at the call, where the user's code may catch it.

        On a GPU it does not, and to look at the indices would make the host wait for it.
        """
        for index, low, high in outcome.bounds:
            slot = slots[index]
            if slot.op is None and slot.layout.numel and slot.layout.form.device.type != "cuda":
                if slot.extent is None:
                    with without_function_modes():
                        least, most = torch.aminmax(slot.snapshot.tensor)
                        slot.extent = int(least), int(most)
                if slot.extent[0] < low or slot.extent[1] >= high:
                    return False
        return True

    def append(
        self,
        op: NotedOp,
        slots: Sequence[Slot],
        numbers: Sequence[Any],
        layout: Layout | None,
        work: Work = NO_WORK,
    ) -> Slot:
        """The slot of a call. If the call gives more than one tensor, the slot has no layout."""
        self.noted += 1
        slot = Slot(op, slots, numbers, layout, work)
        if op.may_fail or DUMPED:
            slot.where = user_location()
        self.cursor.add(slot)
        return slot

    def outputs(self, call: Slot, outcome: Outcome) -> list[Slot]:
        """A slot for each tensor that `call`, which has just been appended, gives."""
        call.work = outcome.work
        if is_one_tensor(outcome.template):
            call.layout = outcome.results[0].layout
            return [call]
        return [
            self.append(ops.pick(index, result.base is not None), (call,), (), result.layout)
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
        call: Slot | None = None,
    ) -> Any:
        """What the user's code gets from a call. Pass `call` if it has been appended already."""
        one, made = is_one_tensor(outcome.template), []
        if one and outcome.results[0].is_base:
            return tensors[outcome.results[0].base]  # type: ignore[index]
        new = self.outputs(call or self.append(op, slots, numbers, None), outcome)
        for part, (slot, (_, base, is_base)) in enumerate(zip(new, outcome.results, strict=True)):
            if base is not None and is_base:
                made.append(tensors[base])
                continue
            tensor, handle = self.placeholders.make(slot, kind)
            if base is not None:
                layouts = tuple([each.layout for each in slots])
                view = ViewCall(op, tuple(numbers), base, layouts, None if one else part)
                handle.show(tensors[base], slots[base], view)
            made.append(tensor)
        return made[0] if one else filled(outcome.template, made, outcome.numbers)[0]

    # Effects that the functions of operators must not hide.

    def note_history_asked(self) -> None:
        for nesting in self.nestings:
            nesting.asks_history = True

    def noises(self) -> list[Noise]:
        return [nesting.noise for nesting in self.nestings if nesting.noise is not None]

    def draw(self, make: Draw) -> list[Tensor]:
        self.escapes += 1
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

    def before_write(self, tensors: Iterable[Tensor], statistics: bool = False) -> None:
        """Real `tensors` may be about to change."""
        with without_function_modes():
            dense = [
                x
                for x in tensors
                if id(x) not in HANDLES and is_dense(x) and not has_own_dispatch(type(x))
            ]
            may_change(dense)
            for nesting in self.nestings:
                nesting.writes = True
            for save in self.savers:
                for x in dense:
                    save(x, statistics or _is_count(x))


def _may_be_trained(x: Tensor) -> bool:
    """Do not note `total += loss`, or an accuracy: noting them would keep their inputs alive.

    Their terms have had their backward pass. A single number with a history is taken for one such.
    """
    if not x.requires_grad or (node := x.grad_fn) is None:
        return x.requires_grad
    return x.dim() > 0 and not hasattr(node, "is_freed")


def _is_count(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int64 and not tensor.dim()
