"""`autograd.grad` as a noted call, and the start of a backward pass."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from gradgrad._effects.signals import holding_signals
from gradgrad._effects.walk import nodes_below
from gradgrad._ir.location import user_location
from gradgrad._record import ops
from gradgrad._record.cursor import Answer
from gradgrad._record.outcomes import CannotWait, outcome_of_last
from gradgrad._record.placeholders import HANDLES, make_real, value_of
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Recording, Slot, by_serial, cut, is_spent, never, reach
from gradgrad._record.templates import Parts
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import map_tensors
from gradgrad._torch.tracing import has_hooks
from gradgrad._trace.refusal import Untraceable

HISTORY = "differentiates through tensors that were computed outside the recording"


def grad(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    outputs, inputs = args
    # A recording may run twice, and another derivative may follow.
    parts = Parts((outputs, inputs, {**kwargs, "retain_graph": True}))
    if parts.foreign or isinstance(inputs, dict):
        raise CannotWait(Untraceable("differentiates by a gradient edge", "Pass the tensor."))
    return note_derivative(recorder, func, parts, inputs)


@holding_signals
def note_derivative(
    recorder: Recorder,
    func: Any,
    parts: Parts,
    targets: Sequence[Tensor],
    scalars: tuple[Any, ...] | None = None,
) -> Any:
    """Note a call that follows the history of its arguments back to `targets`."""
    slots = recorder.slots(parts.tensors)
    places = {id(x): slot for x, slot in zip(parts.tensors, slots, strict=True)}
    ends = [places.get(id(x)) or recorder.slots([x])[0] for x in targets]
    forms = tuple([slot.layout.form for slot in slots])
    op = ops.function(func, ops.settings(), tuple(parts.template), forms, scalars)
    call = recorder.append(op, slots, parts.numbers, None)
    call.where = call.where or user_location()

    def work_out() -> Answer:
        call.inside, real = _between(ends, slots)
        if any(map(is_spent, call.inside)):
            raise CannotWait(Untraceable("differentiates a graph that a backward pass has freed"))
        recording = cut(reach([call], lambda slot: slot is not call, set()))
        return [call.inside, real, recording.calls, recording.inputs], recording.structure

    cursor = recorder.cursor
    is_on_the_trail = not any(slot.layout.requires_grad for slot in cursor.carried)
    found, whole = cursor.recall(None, ends, work_out) if is_on_the_trail else work_out()
    call.inside, real, calls, inputs = found
    _check_inputs(recorder, ends, real, inputs)
    outcome = outcome_of_last(whole, Recording(calls, inputs, whole).numbers)
    if outcome.written:
        raise CannotWait(Untraceable("writes to a tensor while it takes a derivative"))
    return recorder.results(op, parts.tensors, slots, parts.numbers, outcome, call=call)


def _between(targets: Sequence[Slot], ends: Sequence[Slot]) -> tuple[list[Slot], list[Slot]]:
    """The calls that lead from `targets` to `ends`, and the real tensors that `ends` lead back to.

    Only values that require grad are followed.
    """
    # A real target has a history from before its slot was made, and other slots may too.
    first = min([0 if target.op is None else target.serial for target in targets])
    found: set[Slot] = set()
    real: list[Slot] = []
    pending = list(ends)
    while pending:
        slot = pending.pop()
        if slot not in found and (slot.layout is None or slot.layout.requires_grad):
            found.add(slot)
            if slot.op is None:
                real.append(slot)
            elif slot.serial > first:
                pending += slot.args
    reached, inside = set(targets), []
    for slot in sorted(found, key=by_serial):
        if not reached.isdisjoint(slot.args):
            reached.add(slot)
            inside.append(slot)
    return inside, real


def _check_inputs(
    recorder: Recorder, targets: Sequence[Slot], real: Sequence[Slot], inputs: Sequence[Slot]
) -> None:
    """A trace takes each real tensor for a leaf with no hooks, which holds what was read."""
    with without_function_modes():
        changed = [s for s in inputs if s.op is None and not s.snapshot.holds()]
        if any(slot.snapshot.is_stale() for slot in (changed and real)):
            raise CannotWait(Untraceable("differentiates after a tensor has changed in place"))
        if any(slot.snapshot.is_overwritten() for slot in changed) or (
            recorder.lent and recorder.has_lent_out_a_write()
        ):
            raise CannotWait(hidden_write())
        tensors = [slot.snapshot.tensor for slot in targets if slot.op is None]
        if any(has_hooks(x) or x.retains_grad for x in tensors):
            raise CannotWait(Untraceable("differentiates by a tensor that has hooks"))
        ids, roots = set(map(id, tensors)), []
        for slot in real:
            if id(slot.snapshot.tensor) in ids and slot not in targets:
                cure = "Change it before the forward pass."
                raise CannotWait(Untraceable("differentiates by a tensor that has changed", cure))
            if slot.snapshot.node is not None:
                roots.append(slot.snapshot.node)
        if not roots or not tensors:
            return
        nodes = {x.grad_fn for x in tensors}
        for node in nodes_below(parent for root in roots for parent, _ in root.next_functions):
            if node in nodes or id(getattr(node, "variable", None)) in ids:
                cure = "Compute all that depends on that tensor inside the block or function."
                raise CannotWait(Untraceable(HISTORY, cure))


def hidden_write() -> Untraceable:
    what = "differentiates after a write through .data or NumPy to a tensor that it has read"
    return Untraceable(what, "Write after backward(), or to a copy.")


class BackwardPass(NamedTuple):
    """`run(tensors)` makes the user's pass, from real tensors in the places of its roots."""

    run: Callable[[Sequence[Tensor]], None]
    keeps: bool  # Whether it frees nothing.
    inputs: Sequence[Tensor] | None  # If it goes only toward these.
    is_plain: bool  # Whether it has no seed and no other option.


def backward(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    roots = [args[0]] if func is Tensor.backward else Parts(args[:1]).tensors
    is_plain = len(args) == 1 and all(x is None or x is False for x in kwargs.values())
    inputs, options = None, kwargs
    if not is_plain:
        inputs = None if kwargs.get("inputs") is None else Parts([kwargs["inputs"]]).tensors
        if kwargs.get("create_graph") or any(id(x) in HANDLES for x in inputs or ()):
            make_real(Parts((args, kwargs)).tensors)
        options = map_tensors(lambda x: value_of(x).clone() if id(x) in HANDLES else x, kwargs)

    def run(tensors: Sequence[Tensor]) -> None:
        rest = iter(tensors)
        func(map_tensors(lambda root: next(rest), args[0]), *args[1:], **options)

    keeps = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
    recorder.escapes += 1
    recorder.host.backward(roots, BackwardPass(run, keeps, inputs, is_plain))


def spent_by(roots: Sequence[Slot], inputs: Sequence[Tensor] | None = None) -> set[Slot]:
    """The values whose history a backward pass from `roots`, to all leaves or `inputs`, frees."""
    found: set[Any] = set()
    pending = list(roots)
    for slot in pending:
        if slot.op is not None and slot not in found:
            found.add(slot)
            for index in slot.op.through:
                pending.append(slot.args[index])
    calls = sorted(found, key=by_serial)
    if inputs is not None:
        ids = set(map(id, inputs))
        real = {arg for call in calls for arg in call.args if arg.op is None}
        ends = {slot for slot in real if id(slot.snapshot.tensor) in ids}
        calls = sorted(_following(calls, ends, never) - ends, key=by_serial)
    return _following(calls, set(), _saves)


def _following(
    calls: Sequence[Any], starts: set[Slot], is_start: Callable[[Slot], bool]
) -> set[Slot]:
    """The starts, and those of `calls` from which a backward pass is sure to reach one."""
    found = set(starts)
    for call in calls:
        if is_start(call) or not found.isdisjoint(map(call.args.__getitem__, call.op.through)):
            found.add(call)
    return found


_saves = attrgetter("op.saves")
