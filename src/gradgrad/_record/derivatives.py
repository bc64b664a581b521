"""`autograd.grad` as a noted call, and the start of a backward pass."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradgrad._effects.walk import nodes_below
from gradgrad._record import ops
from gradgrad._record.inputs import source_of
from gradgrad._record.outcomes import outcome_of_last
from gradgrad._record.placeholders import HANDLES, make_real, value_of
from gradgrad._record.recording import Slot, by_serial, is_spent, never, reach
from gradgrad._record.session import CannotWait, Session
from gradgrad._record.templates import Parts
from gradgrad._record.variants import Outcome
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import map_tensors
from gradgrad._torch.tracing import has_hooks, version
from gradgrad._trace.refusal import Untraceable

HISTORY = "differentiates through tensors that were computed outside the recording"


def grad(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    outputs, inputs = args
    # A recording may run twice, and another derivative may follow.
    parts = Parts((outputs, inputs, {**kwargs, "retain_graph": True}))
    if parts.foreign or isinstance(inputs, dict):
        raise CannotWait(Untraceable("differentiates by a gradient edge", "Pass the tensor."))
    return note_derivative(session, func, parts, inputs)


def note_derivative(
    session: Session,
    func: Any,
    parts: Parts,
    targets: Sequence[Tensor],
    scalars: tuple[Any, ...] | None = None,
) -> Any:
    """Note a call that follows the history of its arguments back to `targets`."""
    slots = session.slots(parts.tensors)
    inside = _between(session.slots(targets), slots)
    forms = tuple([slot.layout.form for slot in slots])
    op = ops.function(func, ops.settings(), tuple(parts.template), forms, scalars)
    call = Slot(op, slots, parts.numbers, None)
    call.inside = inside
    outcome = outcome_of_last([*reach([call], lambda slot: slot is not call, set())])
    if not isinstance(outcome, Outcome):
        raise CannotWait(outcome)
    if outcome.written:
        raise CannotWait(Untraceable("writes to a tensor while it takes a derivative"))
    return session.results(op, parts.tensors, slots, parts.numbers, outcome, inside=inside)


def _between(targets: Sequence[Slot], ends: Sequence[Slot]) -> list[Slot]:
    """The calls that lead from `targets` to `ends`, along values that require grad."""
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
    _check_real(targets, real)
    reached, inside = set(targets), []
    for slot in sorted(found, key=by_serial):
        if not reached.isdisjoint(slot.args):
            reached.add(slot)
            inside.append(slot)
    if any(map(is_spent, inside)):
        raise CannotWait(Untraceable("differentiates a graph that a backward pass has freed"))
    return inside


def _check_real(targets: Sequence[Slot], real: Sequence[Slot]) -> None:
    """A trace takes each real tensor for a leaf, with no hooks, that is what it was."""
    with without_function_modes():
        if any(version(slot.tensor) != slot.version for slot in real):
            raise CannotWait(Untraceable("differentiates after a tensor has changed in place"))
        tensors = [slot.tensor for slot in targets if slot.op is None]
        if any(has_hooks(x) or x.retains_grad for x in tensors):
            raise CannotWait(Untraceable("differentiates by a tensor that has hooks"))
        ids = set(map(id, tensors))
        if any(id(slot.tensor) in ids and slot not in targets for slot in real):
            raise CannotWait(Untraceable("differentiates by a tensor that has changed in place"))
        roots = [node for slot in real if (node := source_of(slot).grad_fn) is not None]
        if not roots or not tensors:
            return
        nodes = {x.grad_fn for x in tensors}
        for node in nodes_below(parent for root in roots for parent, _ in root.next_functions):
            if node in nodes or id(getattr(node, "variable", None)) in ids:
                cure = "Compute all that depends on that tensor inside the block or function."
                raise CannotWait(Untraceable(HISTORY, cure))


def backward(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    roots = Parts(args[:1]).tensors
    inputs = Parts([kwargs.get("inputs")]).tensors
    if kwargs.get("create_graph") or any(id(x) in HANDLES for x in inputs):
        make_real(Parts((args, kwargs)).tensors)
    seeds = map_tensors(
        lambda seed: value_of(seed).clone() if id(seed) in HANDLES else seed, kwargs
    )

    def run(tensors: Sequence[Tensor]) -> None:
        rest = iter(tensors)
        func(map_tensors(lambda root: next(rest), args[0]), *args[1:], **seeds)

    keep = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
    session.backward(roots, run, keep, None if kwargs.get("inputs") is None else inputs)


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
        ends = {arg for call in calls for arg in call.args if not arg.op and id(arg.tensor) in ids}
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
