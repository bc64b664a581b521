"""A short way to note a call whose like has been noted before, as most of a training step's are.

It decides nothing itself. It watches the full way note a call, and if that only added one slot for
the call's own tensors, it does the same for later calls with the same signature.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from gradgrad._autodiff.registry import registry_version
from gradgrad._ir.dump import DUMPED
from gradgrad._ir.location import user_location
from gradgrad._record.layouts import Layout
from gradgrad._record.ops import NotedOp, ViewCall, settings
from gradgrad._record.placeholders import HANDLES, Placeholder, placeholder, real_class
from gradgrad._record.recording import Slot
from gradgrad._record.session import Session
from gradgrad._record.templates import LITERALS, SEQUENCES
from gradgrad._torch.placeholders import subclasses_are_on

_KEPT_SIGNATURES = 1024


class _KnownCall(NamedTuple):
    op: NotedOp
    numbers: Any
    layout: Layout
    kind: type[Tensor]
    view: ViewCall | None


# Such as `contiguous` or `to`, where there is nothing to do.
_ITSELF: Any = object()
# By function, and then by signature.
Repeats = dict[tuple[Any, ...], _KnownCall]
REPEATS: dict[Any, Repeats] = {}


def _add(items: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> bool:
    """Add `items` to `key`, but for their tensors' layouts. `False` if one is of no known kind."""
    for item in items:
        kind = type(item)
        key.append(kind)
        if kind is Placeholder:
            tensors.append(item)
        elif kind is int or kind in LITERALS:
            key.append(item)
        elif kind is float:
            key.append(item or str(item))  # Zero has a sign.
        elif kind is slice:
            if not _add((item.start, item.stop, item.step), key, tensors):
                return False
        elif kind in SEQUENCES:
            key.append(len(item))
            if not _add(item, key, tensors):
                return False
        elif isinstance(item, Tensor):
            tensors.append(item)
            key.append(subclasses_are_on())
        else:
            return False
    return True


def _signature(
    session: Session, args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], list[Tensor], list[Slot]] | None:
    """Only a call that takes a placeholder has one."""
    key: list[Any] = [settings(), registry_version()]
    tensors: list[Tensor] = []
    if not _add(args, key, tensors):
        return None
    if kwargs:
        key += kwargs
        if not _add(kwargs.values(), key, tensors):
            return None
    if HANDLES.keys().isdisjoint(map(id, tensors)):
        return None
    slots = []
    for tensor in tensors:
        if (handle := HANDLES.get(id(tensor))) is None:
            if (slot := session.inputs.slot_if_dense(tensor)) is None:
                return None
        elif handle.owner is session and (handle.memory is None or session.shows(handle.memory)):
            slot = handle.slot
        else:
            return None
        slots.append(slot)
        key.append(slot.layout)
    return tuple(key), tensors, slots


def note_again(session: Session, repeats: Repeats, args: Any, kwargs: Any) -> Tensor | None:
    """The result of the call, or `None` if it has to go the full way."""
    if session.is_due() or (signature := _signature(session, args, kwargs)) is None:
        return None
    key, tensors, slots = signature
    if (repeat := repeats.get(key)) is None:
        return None
    if repeat is _ITSELF:
        return tensors[0]
    op, numbers, layout, kind, view = repeat
    session.noted += 1
    slot = Slot(op, slots, numbers, layout)
    if op.may_fail or DUMPED:
        slot.where = user_location()
    tensor, handle = placeholder(slot, session, kind)
    if view is not None:
        handle.show(tensors[view.base], slots[view.base], view)
    return tensor


def learn(session: Session, func: Any, args: Any, kwargs: Any, result: Any, start: int) -> None:
    """The full way has just given `result`, and added one slot since the serial `start`."""
    handle = HANDLES.get(id(result))
    if handle is None or (signature := _signature(session, args, kwargs)) is None:
        return
    slot, (key, tensors, slots) = handle.slot, signature
    is_itself = len(tensors) == 1 and result is tensors[0] and slot.serial < start
    if not is_itself and (
        slot.op is None or slot.args != slots or any(result is tensor for tensor in tensors)
    ):
        return
    if len(repeats := REPEATS.setdefault(func, {})) >= _KEPT_SIGNATURES:
        repeats.clear()
    view = handle.path[-1] if handle.path else None
    made = slot.op, slot.numbers, slot.layout, real_class(type(result)), view
    repeats[key] = _ITSELF if is_itself else _KnownCall(*made)  # type: ignore[arg-type]
