"""Turning placeholders real, with the aliasing and the history that eager mode would give them.

While the user's code is still running, a tensor that needs a history gets eager mode's own, from a
replay. So hooks, nodes and all else that watches a graph need no imitation. Only the results that
outlive a block or a compiled function get their history from a program.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._compile.budget import replay_cost
from gradgrad._compile.evaluation import Computation, Evaluator
from gradgrad._compile.freed import freed
from gradgrad._compile.programs import usage_of
from gradgrad._compile.relatives import Family, Relatives, family_of
from gradgrad._compile.replays import is_replayed_as_it_is, replayed, replaying
from gradgrad._record.derivatives import spent_by
from gradgrad._record.layouts import Axis, layout_of
from gradgrad._record.ops import shown
from gradgrad._record.placeholders import Handle, Memory, expose
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Recording, Slot, by_serial, cut, never, reach
from gradgrad._record.snapshots import Snapshot
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import clean_slate, watcher

# Each pair of results may be related, so a great many of them are left to eager mode.
_MOST_RELATIVES = 64

_is_watched = watcher()

Plan = dict[Handle, Slot | None]


class Handover(NamedTuple):
    """Placeholders that turned real as the `outputs` of one program, each by way of a slot."""

    recording: Recording
    computation: Computation
    outputs: list[Slot]
    plan: Plan
    family: Family | None


def realise_leaves(recorder: Recorder) -> None:
    """A new leaf that the user's code still holds has to be real, to take its gradient."""
    if recorder.leaves:
        recorder.placeholders.collect()
    leaves, recorder.leaves = recorder.leaves, []
    for handle, memory in leaves:
        if handle.memory is not memory or (tensor := handle()) is None:
            continue
        source, path, before, slot = memory.source, memory.origin, memory.real, memory.root
        assert source is not None and path is not None and before is not None
        with replaying():
            then = shown(before.snapshot.contents(), path)
            expose(handle, shown(source, path).detach().requires_grad_())
            recorder.inputs.bind(slot, tensor)
            if not torch.equal(then, tensor):
                slot.snapshot.rewind(then.clone())
        memory.source, memory.origin, memory.real = tensor, None, slot
        recorder.restart()


def realise(evaluator: Evaluator, handles: Sequence[Handle], whole: bool = False) -> None:
    """With `whole`, all that shares a call with `handles` is replayed, whatever its history."""
    recorder = evaluator.recorder
    recorder.placeholders.collect()
    realise_leaves(recorder)
    asked = [handle for handle in handles if handle.owner is recorder]
    if not (whole or recorder.nestings or any(map(_needs_history, asked))):
        for memory in dict.fromkeys(handle.memory for handle in asked):
            if memory is not None and _may_lend(memory):
                _lend(evaluator, memory)
    group = _with_their_views(handle for handle in asked if handle.owner is recorder)
    if not group:
        return
    needs_history = any(map(_needs_history, group))
    if whole or needs_history or any(map(_is_entangled, group)):
        group = _with_their_relatives(group, recorder.placeholders.live())
        recorder.before_realising(group, any(map(_needs_history, group)))
        _realise_by_replay(evaluator, group, True)
    else:
        recorder.before_realising(group, False)
        _realise_values(evaluator, group)


def realise_results(evaluator: Evaluator, compiles: bool) -> Handover | None:
    """Turn real all that is left as a block or a compiled function ends."""
    recorder = evaluator.recorder
    realise_leaves(recorder)
    group, attach = recorder.placeholders.live(), not recorder.detaches
    _held = [handle() for handle in group]  # The garbage collector must not take one half way.
    if group and compiles and not any(map(_is_entangled, group)):
        is_done, handover = _realise_by_program(evaluator, group, attach)
        if is_done:
            return handover
    if group:
        _realise_by_replay(evaluator, group, attach)
    return None


def _needs_history(handle: Handle) -> bool:
    return handle.slot.layout.requires_grad and not _root(handle).spent


def _is_entangled(handle: Handle) -> bool:
    """Whether it shares memory with a result in a way that only a replay can reproduce."""
    return (memory := handle.memory) is not None and (memory.is_aliased() or _is_lent(memory))


def _root(handle: Handle) -> Slot:
    return handle.slot if handle.memory is None else handle.memory.root


def _source(handle: Handle) -> Tensor | None:
    """The real tensor that it is a view of."""
    memory = handle.memory
    return None if memory is None or memory.origin is not None else memory.source


def _with_their_views(handles: Iterable[Handle]) -> list[Handle]:
    found: dict[Handle, None] = {}
    for handle in handles:
        found.update(dict.fromkeys(handle.memory.handles.values() if handle.memory else [handle]))
    return list(found)


def _with_their_relatives(group: list[Handle], live: list[Handle]) -> list[Handle]:
    """`group`, and all of `live` that share a call with it, directly or through others."""
    leaders: dict[Slot, Slot] = {}

    def leader(slot: Slot) -> Slot:
        while (above := leaders.get(slot, slot)) is not slot:
            leaders[slot], slot = leaders.get(above, above), above
        return slot

    for slot in reach([handle.slot for handle in live], never, set()):
        for arg in slot.args:
            if arg.op is not None:
                leaders[leader(slot)] = leader(arg)
    wanted = {leader(handle.slot) for handle in group}
    return _with_their_views(handle for handle in live if leader(handle.slot) in wanted)


# Lending: `energy.detach().numpy()` needs the memory of a result, but not its history.


def _is_lent(memory: Memory) -> bool:
    return memory.real is not None and memory.source is None


def _may_lend(memory: Memory) -> bool:
    root = memory.root
    is_plain = memory.source is None and memory.home is None and not memory.is_aliased()
    waits = root.layout.requires_grad and any(map(_needs_history, memory.handles.values()))
    return is_plain and waits and _is_packed(root)


def _lend(evaluator: Evaluator, memory: Memory) -> None:
    """The views with no history turn real. The others go on waiting, until those are written."""
    root = memory.root
    if memory.real is None:
        evaluator.compute([root] if root.data is None else [])
        with without_function_modes(), torch.inference_mode(False):
            root.snapshot = Snapshot(real := root.data.clone(), layout_of(real))  # type: ignore[union-attr]
        memory.real = root
        evaluator.recorder.note_lent(root)
    for handle in [h for h in memory.handles.values() if not h.slot.layout.requires_grad]:
        with without_function_modes(), torch.inference_mode(False):
            expose(handle, shown(root.snapshot.tensor, handle.path).detach())


def _take_back(memory: Memory, values: dict[Slot, Tensor]) -> None:
    """Move a result and its views, just replayed, to the memory that was lent out for them."""
    snapshot, whole = memory.root.snapshot, values[memory.root]
    if snapshot.is_stale():
        torch.autograd.graph.increment_version(whole)
    whole.data.copy_(snapshot.tensor)
    whole.data = snapshot.tensor
    # Each view keeps its own node, since the replayed calls that read it lead there.
    for handle in memory.handles.values():
        values[handle.slot].data = shown(snapshot.tensor, handle.path)


# The three ways to a real tensor: from a value, from a program, and from a replay.


def _is_packed(slot: Slot) -> bool:
    return all(axis in (Axis.PACKED, Axis.SINGLE) for axis in slot.layout.form.axes)


def _planned(group: Sequence[Handle]) -> Plan:
    """What each handle's tensor is, or is a view of. `None` for a view of a real tensor."""

    def slot_for(handle: Handle) -> Slot | None:
        if (memory := handle.memory) is None:
            return handle.slot
        if _source(handle) is not None:
            return None
        # A program's results are packed, which a write, or `reshape`, could tell from other views.
        axes = [axis for axis in handle.slot.layout.form.axes if axis is not Axis.SINGLE]
        is_alone = len(memory.handles) == 1 and memory.home is None
        is_packed = axes == [Axis.SPACED] or _is_packed(handle.slot)
        return handle.slot if is_alone and is_packed else memory.root

    return {handle: slot_for(handle) for handle in group}


def _tensor_for(
    handle: Handle, slot: Slot | None, values: dict[Slot, Tensor], attach: bool
) -> Tensor:
    """Gradients must be on."""
    if slot is handle.slot:
        return values[slot]
    with clean_slate() if _is_watched() else without_function_modes():
        view = shown(values[slot] if slot else _source(handle), handle.path)  # type: ignore[arg-type]
        return view if attach else view.detach()


def _moved_home(group: Sequence[Handle], values: dict[Slot, Tensor]) -> None:
    """A buffer that was written to keeps its own memory, and its version."""
    for memory in dict.fromkeys(handle.memory for handle in group):
        if memory is None or memory.home is None or memory.root not in values:
            continue
        if not values[memory.root].requires_grad:
            memory.home.data.copy_(values[memory.root])
            values[memory.root] = memory.home


def _realise_values(evaluator: Evaluator, group: Sequence[Handle]) -> None:
    """For tensors with no history, or a freed one. Other work may go on waiting."""
    plan = _planned(group)
    slots = [*dict.fromkeys(filter(None, plan.values()))]
    evaluator.compute([slot for slot in slots if slot.data is None])
    with without_function_modes(), torch.inference_mode(False):
        values = {s: freed(s.data) if s.layout.requires_grad else s.data.clone() for s in slots}  # type: ignore[arg-type, union-attr]
        _moved_home(group, values)
        tensors = {handle: _tensor_for(handle, slot, values, True) for handle, slot in plan.items()}
        for handle, tensor in tensors.items():
            expose(handle, tensor)


def _realise_by_program(
    evaluator: Evaluator, group: Sequence[Handle], attach: bool
) -> tuple[bool, Handover | None]:
    """Tells whether it could, and if one program gave all of the results, how."""
    plan = _planned(group)
    slots = sorted({*filter(None, plan.values())}, key=by_serial)
    shown_slots = {*slots, *(handle.slot for handle, slot in plan.items() if slot)}
    members = [s for s in shown_slots if attach and s.op and s.layout.requires_grad and not s.spent]
    members.sort(key=by_serial)
    if len(members) > _MOST_RELATIVES:
        return False, None
    missing = [slot for slot in slots if slot.op is not None and not evaluator.is_given(slot)]
    recording, positions = evaluator.cut(missing, ())
    whole, family = recording, None
    if members:
        if members != [s for s in missing if s in members] or any(s.op for s in recording.inputs):
            whole = cut(reach(members, never, set()))
        places = positions if whole is recording else whole.positions
        try:
            family = family_of(whole, tuple([places[slot] for slot in members]))
        except Exception:  # The calls cannot be traced, so eager mode has to make them.
            return False, None
    values: dict[Slot, Tensor] = {}
    handover = None
    if missing:
        # One number that all the rest leads to is taken for a loss.
        ends = [*members]
        if len(members) > 1:
            needed = reach([arg for slot in members for arg in slot.args], never, set())
            ends = [slot for slot in members if slot not in needed]
        loss = positions.get(ends[0]) if len(ends) == 1 and ends[0].layout.numel == 1 else None
        order = tuple([positions[slot] for slot in missing])
        if (computation := evaluator.run(recording, order, loss, True, attach)) is None:
            return False, None
        values = dict(zip(missing, computation.outputs, strict=True))
        handover = Handover(recording, computation, missing, plan, family)
    with without_function_modes(), torch.inference_mode(False):
        if handover is not None:
            _attach(handover)
        for slot in slots:
            if slot not in values:
                keeps = attach and slot.layout.requires_grad
                values[slot] = (evaluator.history(slot) if keeps else slot.data).clone()  # type: ignore[union-attr]
        _moved_home(group, values)
        _expose_in_order(plan, values, members, family and _relatives(family, whole), attach)
    return True, handover


def _attach(handover: Handover) -> None:
    computation = handover.computation
    computation.attach(computation.outputs)
    if (run := computation.run) is not None and len(run.stage.attached) > 1:
        order = [handover.outputs[index] for index in run.stage.attached]
        spent = [spent_by([slot]) for slot in order]
        run.frees = {
            i: {j for j, s in enumerate(order) if s in each} for i, each in enumerate(spent)
        }


def _relatives(family: Family, whole: Recording) -> Relatives:
    return Relatives(family, [slot.snapshot for slot in whole.inputs], whole.numbers)


def _expose_in_order(
    plan: Plan,
    values: dict[Slot, Tensor],
    members: Sequence[Slot],
    relatives: Relatives | None,
    attach: bool,
) -> None:
    """A view is taken from what its base has turned into, and a result needs its ancestors."""
    handles: dict[Slot, list[Handle]] = {slot: [] for slot in values}
    for handle in plan:
        handles.setdefault(handle.slot, []).append(handle)
    places = {slot: member for member, slot in enumerate(members)} if relatives else {}
    real: dict[int, Tensor] = {}
    for slot in sorted(handles, key=by_serial):
        member = places.get(slot)
        if relatives is not None and member is not None and slot in values:
            real[member] = values[slot] = relatives.add_result(member, values[slot], real)
        for handle in handles[slot]:
            held: Any = handle()
            expose(handle, _tensor_for(handle, plan[handle], values, attach))
            if slot in values:
                values[slot] = held
            elif relatives is not None and member is not None:
                relatives.add_view(member, held)
            if member is not None:
                real[member] = held
        if relatives is not None and member is not None:
            relatives.follow(member, real[member])


def _realise_by_replay(evaluator: Evaluator, group: Sequence[Handle], attach: bool) -> None:
    computed = {h for h in group if _source(h) is None or _shows_its_source(h)}
    memories = [*dict.fromkeys(handle.memory for handle in group if handle.memory)]
    moved = [m for m in memories if m.home is not None or _is_lent(m)]
    slots = [*dict.fromkeys([*(h.slot for h in group if h in computed), *(m.root for m in moved)])]
    recording = cut(reach(slots, never, set()), slots)
    evaluator.recorder.restart()
    evaluator.step.gain -= replay_cost(recording)
    evaluator.step.has_computed = True
    if computed_before := {slot.structure for slot in recording.calls if slot.data is not None}:
        # That computation was in vain, and a program for it would be too.
        evaluator.step.gain -= recording.work().eager
        for structure in filter(None, computed_before):
            usage_of(structure).start_over()
    values = dict(zip(slots, replayed(recording, slots, evaluator.history), strict=True))
    with replaying():
        if not attach:
            values = {slot: value.detach() for slot, value in values.items()}
        _moved_home(group, values)
        for memory in filter(_is_lent, moved):
            _take_back(memory, values)
        moved = [m for m in moved if values[m.root] is m.home]
        tensors = {}
        for handle in group:
            if handle not in computed:
                tensors[handle] = _tensor_for(handle, None, values, attach)
            elif handle.path and handle.memory in moved:
                tensors[handle] = _tensor_for(handle, _root(handle), values, attach)
            else:
                tensors[handle] = values[handle.slot]
        for handle, tensor in tensors.items():
            expose(handle, tensor)


def _shows_its_source(handle: Handle) -> bool:
    """Whether a replay makes this view from the real tensor itself, and not from a copy."""
    with without_function_modes():
        root = _root(handle)
        return root.layout.requires_grad and is_replayed_as_it_is(root.snapshot)
