"""Noting a call that writes: its target gets a new slot, and so does each view of that target.

A real target, such as a running mean, is *adopted*: its Python object is a placeholder until the
new contents are known, and they are then copied into its own memory, its *home*.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgrad._record import ops
from gradgrad._record.ops import Function, NotedOp, Pick, Write
from gradgrad._record.outcomes import CannotWait, NeedsValues, outcome_or_stop
from gradgrad._record.placeholders import HANDLES, Handle, adopt, repoint
from gradgrad._record.recording import Slot
from gradgrad._record.templates import filled
from gradgrad._record.variants import Outcome
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.memory import is_exclusive
from gradgrad._trace.refusal import Untraceable

if TYPE_CHECKING:
    from gradgrad._record.recorder import Recorder


def check(recorder: "Recorder", tensors: Sequence[Tensor], outcome: Outcome) -> None:
    """Raise unless the write can wait."""
    recorder.placeholders.collect()  # Views that have been dropped do not count.
    targets = [tensors[index] for index in outcome.written]
    handles = [h for tensor in targets if (h := HANDLES.get(id(tensor))) is not None]
    memories = [handle.memory for handle in handles if handle.memory]
    paths = [view for handle in handles for view in handle.path]
    if any(memory.real is not None or memory.is_aliased() for memory in memories):
        raise _shared_write()
    if any(view.op.name == "data" for view in paths):
        # Autograd hears nothing of this write, so earlier calls use the new contents on their way
        # back. Only real tensors behave so.
        recorder.host.realise(handles, whole=True)
        raise CannotWait(Untraceable("writes to a result through .data", "Write a new tensor."))
    tangled = len({*map(id, targets)}) < len(targets) or len({*memories}) < len(memories)
    if tangled or any(len(view.layouts) > 1 for view in paths):
        raise _shared_write()
    if any(r.base is not None and r.base not in outcome.written for r in outcome.results):
        raise _shared_write()
    real = [x for x in targets if id(x) not in HANDLES]
    with without_function_modes():
        attaches = any(result.layout.requires_grad for result in outcome.results) or (
            torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        )
        if len(real) == len(targets) and not (attaches or _updates_statistics(outcome)):
            raise NeedsValues
        for x in real:
            if type(x) is not Tensor or x.requires_grad:
                raise _shared_write()
            if not (_updates_statistics(outcome) or _may_adopt(x)):
                raise _shared_write()


def note(
    recorder: "Recorder",
    op: NotedOp,
    tensors: Sequence[Tensor],
    slots: list[Slot],
    numbers: Sequence[Any],
    outcome: Outcome,
    kind: type[Tensor],
) -> Any:
    """Give each written memory a new root, and take its views from that."""
    paths, view_numbers = [], []
    for index in outcome.written:
        handle = HANDLES.get(id(tensors[index]))
        path = handle.path if handle else ()
        paths.append((index, tuple((view.op, view.part) for view in path)))
        view_numbers += [n for view in path for n in view.numbers]
        slots[index] = handle.memory.root if handle and handle.memory else slots[index]
        # The pure form of the call copies all of the memory, however little it writes.
        recorder.inputs.bytes += slots[index].layout.bytes if path or op.name[0] == "_" else 0
    pure = ops.write(op, tuple(paths), tuple([slot.layout.form for slot in slots]))
    new = iter(_noted(recorder, pure, slots, [*view_numbers, *numbers]))
    roots = {index: next(new) for index in outcome.written}
    at_once = []
    for index, root in roots.items():
        if (handle := HANDLES.get(id(target := tensors[index]))) is None:
            recorder.before_write([target], statistics=_updates_statistics(outcome))
            slots[index].snapshot.release()
            if not _may_adopt(target):
                at_once.append((target, recorder.standing_for(root)))
                continue
            recorder.escapes += 1
            handle = adopt(target, slots[index], recorder)
        _reroot(recorder, handle, root)
    made = []
    for _, base, is_base in outcome.results:
        if base is not None and is_base and base in outcome.written:
            made.append(tensors[base])
            continue
        tensor, handle = recorder.placeholders.make(next(new), kind)
        made.append(tensor)
        if base is not None:
            first, second = HANDLES[id(tensors[base])].shared(), handle.shared()
            first.aliases, second.aliases = [second], [first]
    # These are running statistics that something else can see, such as a kept `state_dict`.
    for target, waiting in at_once:
        target.data.copy_(recorder.contents(waiting))
    return filled(outcome.template, made, outcome.numbers)[0]


def before_last_write(root: Slot) -> Slot | None:
    """What a memory held before the write that gave it `root`."""
    call, place = (root.args[0], root.op.index) if isinstance(root.op, Pick) else (root, 0)
    return call.args[call.op.overwritten[place]] if isinstance(call.op, Write) else None


def _noted(
    recorder: "Recorder", op: NotedOp, slots: Sequence[Slot], numbers: Sequence[Any]
) -> list[Slot]:
    outcome = outcome_or_stop(op, [slot.layout for slot in slots], numbers)
    return recorder.outputs(recorder.append(op, slots, numbers, None), outcome)


def _reroot(recorder: "Recorder", handle: Handle, root: Slot) -> None:
    if handle.memory is not None:
        handle.memory.root = root
    for each in [*handle.memory.handles.values()] if handle.memory else [handle]:
        slot = root
        for op, numbers, base, layouts, part in each.path:
            assert isinstance(op, Function)
            blanks = recorder.slots([other.blank() for i, other in enumerate(layouts) if i != base])
            slots = [*blanks[:base], slot, *blanks[base:]]
            view = op.on(tuple([given.layout.form for given in slots]))
            slot = _noted(recorder, view, slots, numbers)[part or 0]
        repoint(each, slot)


def _may_adopt(tensor: Tensor) -> bool:
    """Whether a real tensor can be a placeholder for a while, with nobody the wiser."""
    memories = [handle.memory for handle in [*HANDLES.values()] if handle.memory is not None]
    with without_function_modes():
        return is_exclusive(tensor) and all(memory.source is not tensor for memory in memories)


def _updates_statistics(outcome: Outcome) -> bool:
    """Whether the call gives new tensors, and writes only on the side, as batch norm does."""
    return bool(outcome.results) and all(result.base is None for result in outcome.results)


def _shared_write() -> CannotWait:
    what = "writes to a tensor whose memory or history began outside the recording"
    return CannotWait(Untraceable(what, "Use the form of the operator that is not in place."))
