"""Calls that take a function, such as `vmap` or `gg.grad`.

The user's function is called once, on placeholders. What it notes becomes a *body*: a pure function
that the operator can call as often as it likes, whenever the recording runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradgrad._autodiff.scope import eagerly, one_call
from gradgrad._effects.generators import default_generators
from gradgrad._effects.undo import Undo
from gradgrad._effects.variables import Variables
from gradgrad._record.derivatives import note_derivative
from gradgrad._record.mode import RecordingMode, interrupted
from gradgrad._record.nesting import Abandoned, Nesting
from gradgrad._record.noise import Noise
from gradgrad._record.ops import Pick
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.placeholders import HANDLES, make_real
from gradgrad._record.recorder import Recorder
from gradgrad._record.recording import Slot, Structure, cut, reach
from gradgrad._record.templates import Constant, Parts, filled
from gradgrad._torch.interception import without_function_modes, without_innermost_mode
from gradgrad._torch.placeholders import plain
from gradgrad._trace.refusal import Untraceable

# The functions that have once done what no body can. From then on their operators run at once.
_unfit: set[Any] = set()
# Those that have been recorded once, and changed no variable. Saving those takes a millisecond.
_pure: set[Any] = set()


class Body(NamedTuple):
    """The first inputs of `structure` are the function's arguments."""

    structure: Structure
    outputs: tuple[int, ...]
    template: tuple[Any, ...]
    numbers: tuple[Any, ...]

    def function(self, free: Sequence[Tensor], numbers: Sequence[Any]) -> Callable[..., Any]:
        def replayed(*args: Any, instead: dict[int, Tensor] | None = None) -> Any:
            inputs = [
                *Parts(args).tensors,
                *((instead or {}).get(i, x) for i, x in enumerate(free)),
            ]
            outputs = self.structure.replay(inputs, numbers, self.outputs)
            return filled(self.template, outputs, self.numbers)[0]

        return replayed


class Closure(NamedTuple):
    """A body, with the values that it closes over and the numbers of this call."""

    body: Body
    free: list[Slot]
    numbers: tuple[Any, ...]
    result: Any
    nesting: Nesting


def tracked_copy(x: Tensor) -> Tensor:
    """What a reverse-mode operator hands to its function."""
    differentiable = x.is_floating_point() or x.is_complex()
    return (x if x.requires_grad or not differentiable else x.detach().requires_grad_()).clone()


@contextmanager
def undoing(recorder: Recorder) -> Iterator[Callable[..., None]]:
    """Gives a function that takes back the draws made inside, and the running statistics.

    Other writes may go with a change in Python, as when a table is filled and marked as filled. So
    they are taken back only on request.
    """
    usual, whole, written = Undo(default_generators()), Undo(), []

    def save(tensor: Tensor, is_statistic: bool) -> None:
        written.append(tensor)
        for each in (usual, whole) if is_statistic else (whole,):
            each.values(tensor, lambda x: plain(x).detach())

    def undo(everything: bool = False) -> None:
        make_real(written)
        with without_function_modes():
            usual.run()
            if everything:
                whole.run()
        recorder.let_through()

    recorder.savers.append(save)
    try:
        yield undo
    finally:
        recorder.savers.remove(save)


def bound(mode: RecordingMode, bind: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    """A placeholder for `bind(x, *options)`, to be an argument of the user's function."""
    with without_innermost_mode():
        return mode.recorder.note(bind, Parts((x, *map(Constant, options), {})))


def capture(
    mode: RecordingMode,
    call: Callable[[], Any],
    arguments: Sequence[Tensor],
    *,
    exact: bool,
    may_write: bool = False,
    noise: Noise | None = None,
) -> Closure:
    """Run `call`, whose `arguments` came from `bound`. Raises `CannotWait` if no body will do."""
    given = [HANDLES[id(x)].slot for x in arguments]
    recorder, nesting = mode.recorder, Nesting(exact, given, capture.__code__, noise=noise)
    try:
        recorder.nestings.append(nesting)
        result = call()
    except Abandoned as stop:
        if any(outer.broken for outer in recorder.nestings if outer is not nesting):
            raise
        raise CannotWait(stop.reason) from None
    finally:
        recorder.nestings.remove(nesting)
    if nesting.broken is not None:
        raise CannotWait(nesting.broken)
    if noise is not None:
        noise.look_for_others()
        if not noise.is_complete:
            raise CannotWait(Untraceable("draws in a way that cannot be repeated"))
    if nesting.writes and not (exact or may_write):
        raise CannotWait(Untraceable("writes to a tensor from outside the function that it passes"))
    parts = Parts([result])
    with without_innermost_mode():
        outputs = recorder.slots(parts.tensors)
    calls = reach(outputs, lambda slot: slot.serial < nesting.start, set())
    if not calls.isdisjoint(given):
        raise CannotWait(Untraceable("differentiates through the argument of an operator"))
    recording = cut(calls, [*given, *outputs])
    positions = tuple(recording.positions[slot] for slot in outputs)
    body = Body(recording.structure, positions, tuple(parts.template), tuple(parts.numbers))
    return Closure(body, [*recording.inputs[len(given) :]], recording.numbers, result, nesting)


def _with_body(
    apply: Callable[..., Any], body: Body, free: list[Tensor], numbers: list[Any], *operands: Any
) -> Any:
    return apply(body.function(free, numbers), *operands)


def note_with_body(
    mode: RecordingMode,
    apply: Callable[..., Any],
    captured: Closure,
    operands: Sequence[Any],
    targets: Sequence[Tensor] = (),
) -> Any:
    """Note `apply(function, *operands)`. It differentiates by `targets`, which the body reads."""
    recorder, structure = mode.recorder, captured.body.structure
    with without_innermost_mode():
        free = [recorder.standing_for(slot) for slot in captured.free]
        head = Constant(apply), Constant(captured.body), free, list(captured.numbers)
        parts = Parts((*head, *operands, {}))
        scalars = (*structure.scalars, *[None] * (len(parts.numbers) - len(structure.scalars)))
        if targets:
            return note_derivative(recorder, _with_body, parts, targets, scalars)
        result = recorder.note(_with_body, parts, scalars=scalars)
    # Batch norm, under an operator that wants rows apart. Only eager mode can name the layer.
    if captured.nesting.writes and any(map(_may_refuse, Parts([result]).tensors)):
        raise CannotWait(Untraceable("may mix the rows of a batch"))
    return result


def _may_refuse(result: Tensor) -> bool:
    slot: Any = HANDLES[id(result)].slot if id(result) in HANDLES else None
    return slot is not None and (slot.args[0] if isinstance(slot.op, Pick) else slot).op.checks


def is_fit(f: Any) -> bool:
    return _identity(f) not in _unfit


def _identity(f: Any) -> Any:
    """The same for each function that the same line makes, as a loop makes one at each step."""
    while isinstance(f, partial) or hasattr(type(f), "_operator"):
        f = f.func if isinstance(f, partial) else f._f
    return getattr(f, "__code__", None) or (type(f), id(f))


def record_or_run(
    mode: RecordingMode, f: Any, tensors: Sequence[Tensor], record: Callable[[], Any], run: Any
) -> Any:
    """`record()`, or else `run()`, the operator itself, which calls the user's `f` as it needs."""
    recorder = mode.recorder
    if not recorder.may_note():
        return run()
    reason = Untraceable("passes an operator a function that could not be recorded before")
    if is_fit(f):
        with without_function_modes():
            variables = None if _identity(f) in _pure else Variables(f)
        with undoing(recorder) as undo, one_call():
            try:
                result = record()
            except CannotWait as stop:
                reason = stop.reason
            else:
                if variables is not None and not variables.have_changed():
                    _pure.add(_identity(f))
                return result
            undo()
        if variables is not None:
            variables.restore()
    with interrupted(recorder, tensors, reason, uncompiled=False) as watch, eagerly():
        result = run()
        _unfit.add(_identity(f))
        return watch(result)
