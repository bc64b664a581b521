"""Turning placeholders real, with the aliasing and the history that eager mode would give them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._compile.evaluation import Evaluation, Exposure, freed
from gradgrad._compile.relatives import ancestors_among, related
from gradgrad._compile.replays import replayed, replaying
from gradgrad._record.derivatives import spent_by
from gradgrad._record.inputs import is_unchanged
from gradgrad._record.layouts import Axis
from gradgrad._record.ops import shown
from gradgrad._record.placeholders import Handle, expose
from gradgrad._record.recording import Recording, Slot, never, reach
from gradgrad._torch.interception import without_function_modes
from gradgrad._trace.refusal import Untraceable


def expose_leaves(session: Evaluation) -> None:
    """A new leaf that the user's code still holds has to be real, to take its gradient."""
    while session.leaves:
        handle = session.leaves.pop()
        memory, tensor = handle.memory, handle()
        if memory is None or memory.origin is None or tensor is None:
            continue
        (source, path, before), slot = memory.origin, memory.root
        with replaying():
            then = shown(before.data, path)  # type: ignore[arg-type]
            expose(handle, shown(source, path).detach().requires_grad_())
            session.inputs.bind(slot, tensor)
            if not torch.equal(then, tensor):
                slot.data, slot.version = then.clone(), -1
        memory.source, memory.origin = tensor, None


def settle(session: Evaluation, handles: Sequence[Handle], *, compiles: bool, last: bool) -> None:
    """With `last`, these are all that is left of the session."""
    expose_leaves(session)
    group = _with_their_views(handle for handle in handles if handle.owner is session)
    if not group:
        return
    attach = not (last and session.detaches)
    if attach and any(map(_needs_history, group)):
        group = group if last else _with_their_relatives(group, session.live())
    for nesting in session.nestings:
        inside = [handle for handle in group if nesting.holds(handle.slot)]
        if inside and (not nesting.exact or any(map(_needs_history, inside))):
            reason = Untraceable("needs a real tensor inside the function of an operator")
            nesting.broken = nesting.broken or reason
    session.exposures += 1
    needs = [handle for handle in group if attach and _needs_history(handle)]
    if any(handle.memory and handle.memory.is_aliased() for handle in group):
        _expose_replayed(session, _with_their_relatives(group, session.live()), attach)
    elif not needs and not last:
        _expose_values(session, group)
    elif not (compiles and _expose_compiled(session, group, attach)):
        _expose_replayed(session, group, attach)


def _needs_history(handle: Handle) -> bool:
    return handle.slot.layout.requires_grad and not _root(handle).spent


def _root(handle: Handle) -> Slot:
    return handle.slot if handle.memory is None else handle.memory.root


def _source(handle: Handle) -> Tensor | None:
    return None if handle.memory is None else handle.memory.source


def _with_their_views(handles: Iterable[Handle]) -> list[Handle]:
    found: dict[Handle, None] = {}
    for handle in handles:
        found.update(
            dict.fromkeys([*handle.memory.handles.values()] if handle.memory else [handle])
        )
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


def _computed_for(group: Sequence[Handle]) -> dict[Handle, Slot | None]:
    """What each handle's tensor is, or is a view of. `None` for a view of a real tensor."""

    def alone(handle: Handle) -> bool:
        if handle.memory is None:
            return True
        # A program's results are packed, which a write, or `reshape`, could tell from other views.
        axes = [axis for axis in handle.slot.layout.form.axes if axis is not Axis.SINGLE]
        packed = axes == [Axis.SPACED] or all(axis is Axis.PACKED for axis in axes)
        return packed and len(handle.memory.handles) == 1 and handle.memory.home is None

    return {
        handle: None
        if _source(handle) is not None
        else handle.slot
        if alone(handle)
        else _root(handle)
        for handle in group
    }


def _tensor_for(
    handle: Handle, slot: Slot | None, values: dict[Slot, Tensor], attach: bool
) -> Tensor:
    if slot is handle.slot:
        return values[slot]
    with replaying():
        view = shown(values[slot] if slot else _source(handle), handle.path)  # type: ignore[arg-type]
        return view if attach else view.detach()


def _moved_home(group: Sequence[Handle], values: dict[Slot, Tensor]) -> None:
    """A buffer that was written to keeps its own memory, and its version."""
    for memory in {handle.memory for handle in group}:
        if memory is None or memory.home is None or memory.root not in values:
            continue
        if not values[memory.root].requires_grad:
            memory.home.data.copy_(values[memory.root])
            values[memory.root] = memory.home


def _expose_values(session: Evaluation, group: Sequence[Handle]) -> None:
    """For tensors with no history, or a freed one. Other work may go on waiting."""
    plan = _computed_for(group)
    slots = [*dict.fromkeys(slot for slot in plan.values() if slot is not None)]
    session.compute([slot for slot in slots if slot.data is None])
    with without_function_modes(), torch.inference_mode(False):
        values = {s: freed(s.data) if s.layout.requires_grad else s.data.clone() for s in slots}  # type: ignore[arg-type, union-attr]
        _moved_home(group, values)
        tensors = {handle: _tensor_for(handle, slot, values, True) for handle, slot in plan.items()}
        for handle, tensor in tensors.items():
            expose(handle, tensor)


def _expose_compiled(session: Evaluation, group: Sequence[Handle], attach: bool) -> bool:
    plan = _computed_for(group)
    slots = sorted({slot for slot in plan.values() if slot is not None}, key=lambda s: s.serial)
    attached = {h.slot: h for h in group if attach and _needs_history(h)}
    ancestors = ancestors_among([*attached]) if len(attached) > 1 else {}
    missing = [slot for slot in slots if slot.op is not None and not session.is_given(slot)]
    values: dict[Slot, Tensor] = {}
    if missing:
        recording = Recording(reach(missing, session.is_given, set()))
        # One number that the rest leads to is taken for a loss.
        ends = {*attached}.difference(*ancestors.values())
        loss = plan[attached[ends.pop()]] if len(ends) == 1 else None
        fuses = loss is not None and loss in missing and loss.layout.numel == 1
        position = recording.positions[loss] if loss is not None and fuses else None
        found = session.run(recording, missing, position, True, attach)
        if found is None:
            return False
        values = dict(zip(missing, found, strict=True))
        session.last_exposure = Exposure(recording, missing, plan, any(ancestors.values()))
        if (run := session.last_run) is not None and len(run.step.attached) > 1:
            order = [missing[index] for index in run.step.attached]
            for index, slot in enumerate(order):
                spent = set(spent_by([slot]))
                run.frees[index] = {i for i, other in enumerate(order) if other in spent}
    with without_function_modes(), torch.inference_mode(False):
        for slot in slots:
            if slot not in values:
                keeps = attach and slot.layout.requires_grad
                values[slot] = session.history(slot).clone() if keeps else slot.data.clone()  # type: ignore[union-attr]
        _moved_home(group, values)
        # A view has to be taken from what its base turns into, and ancestors come first.
        real: dict[Slot, Tensor] = {}
        for handle in sorted(group, key=lambda handle: handle.slot.serial):
            own, held = plan[handle], handle()
            if own is not None and own not in real:
                earlier = (s for s in ancestors.get(handle.slot, ()) if s.serial < own.serial)
                above = {s: real[s] for s in earlier if s in real}
                if above and values[own].requires_grad:
                    values[own] = related(values[own], own, above)
                real[own] = values[own]
            expose(handle, _tensor_for(handle, own, real, attach))
            if held is not None:
                real[handle.slot] = held
    return True


def _expose_replayed(session: Evaluation, group: Sequence[Handle], attach: bool) -> None:
    computed = [h for h in group if _source(h) is None or _shows_its_source(h)]
    homes = [h.memory.root for h in computed if h.memory and h.memory.home is not None]
    slots = [*dict.fromkeys([*(handle.slot for handle in computed), *homes])]
    recording = Recording(reach(slots, never, set()), slots)
    if not attach:
        session.eager_weight += recording.structure.weight
    values = dict(zip(slots, replayed(recording, slots, session.history), strict=True))
    with replaying():
        own: set[int] = {id(x) for slot in recording.inputs for x in (slot.tensor, slot.data)}
        for slot, value in values.items():
            # Each needs an object of its own, and memory that no recording reads.
            if id(value) in own:
                values[slot] = value.clone()
            elif not attach:
                values[slot] = value.detach()
            own.add(id(value))
        _moved_home(group, values)
        tensors: dict[Handle, Any] = {}
        for handle in group:
            moved = (
                handle.memory is not None and values.get(handle.memory.root) is handle.memory.home
            )
            if handle not in computed or (moved and handle.path and handle.memory.home is not None):  # type: ignore[union-attr]
                root = None if handle not in computed else _root(handle)
                tensors[handle] = _tensor_for(handle, root, values, attach)
            else:
                tensors[handle] = values[handle.slot]
        for handle, tensor in tensors.items():
            expose(handle, tensor)


def _shows_its_source(handle: Handle) -> bool:
    """Whether a replay makes this view from the real tensor itself, and not from its copy."""
    with without_function_modes():
        return _root(handle).layout.requires_grad and is_unchanged(_root(handle))
