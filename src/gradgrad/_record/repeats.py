"""The short way to note a call whose like has been noted before, as most of a step's are.

It decides nothing itself. It watches the full way note a call, and if that did no more than add the
call, it does the same for later calls that agree with it in all that the full way looks at:

- their *pattern*: the function, the containers, the literals, and the class of each tensor. A
  generated guard tests this, and the cursor says which pattern to try first;
- the settings, the twins, the layouts of the tensors, and the numbers.
"""

from collections.abc import Callable
from functools import lru_cache
from numbers import Integral, Real
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from gradgrad._autodiff.registry import ON_CHANGE
from gradgrad._autodiff.scope import scope
from gradgrad._effects.signals import BRIEF_SECTIONS, PUT_OFF, deliver
from gradgrad._ir.dump import DUMPED
from gradgrad._record.cursor import forget_trails
from gradgrad._record.layouts import Layout
from gradgrad._record.ops import NotedOp, ViewCall, is_one_tensor, settings
from gradgrad._record.outcomes import CannotWait, outcome_or_stop
from gradgrad._record.placeholders import HANDLES, Placeholder, real_class
from gradgrad._record.recorder import Noted, Recorder
from gradgrad._record.recording import Slot
from gradgrad._record.templates import LITERALS, SEQUENCES
from gradgrad._record.variants import Outcome
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import PLAIN, subclasses_are_on, watcher

_KEPT_CALLS, _KEPT_PATTERNS = 2048, 64

_is_watched = watcher()
_layout = attrgetter("layout")


class _KnownCall(NamedTuple):
    op: NotedOp
    outcome: Outcome
    kind: type[Tensor]
    numbers: tuple[Any, ...] | None  # Only if a rule has changed those of the call.
    layout: Layout | None  # If it gives one new tensor, and needs nothing else done.
    view: ViewCall | None


class _Pattern:
    def __init__(self, func: Any, guard: Callable[..., Any], real: list[int], count: int) -> None:
        self.func, self.guard = func, guard
        self.real, self.is_all_real = real, len(real) == count
        # Whether every number has been an operand that a program can take as an input.
        self.ignores_numbers = False
        self.calls: dict[tuple[Any, ...], _KnownCall] = {}
        # By forms in place of layouts, and by numbers only if a rule has looked at those.
        self.by_forms: dict[tuple[Any, ...], _KnownCall] = {}

    def add(self, key: tuple[Any, ...], known: _KnownCall) -> _KnownCall:
        if len(self.calls) >= _KEPT_CALLS:
            self.calls, self.by_forms = {}, {}
        self.calls[key] = known
        return known

    def for_other_sizes(self, key: tuple[Any, ...], numbers: tuple[Any, ...]) -> _KnownCall | None:
        """A neighbour list, say, gives most calls new sizes at each step."""
        like = self.by_forms.get(_by_forms(key, None)) or self.by_forms.get(_by_forms(key, numbers))
        if like is None:
            return None
        op, layouts, numbers = like.op, key[2:], numbers if like.numbers is None else like.numbers
        try:
            outcome = outcome_or_stop(op, layouts, numbers)
        except CannotWait:
            return None
        if outcome.written or outcome.draw is not None or op.raises:
            return None
        return self.add(key, _known_call(op, outcome, like.kind, layouts, numbers, like.numbers))


def _by_forms(key: tuple[Any, ...], numbers: tuple[Any, ...] | None) -> tuple[Any, ...]:
    return key[0], numbers, *[layout.form for layout in key[2:]]


def _known_call(
    op: NotedOp,
    outcome: Outcome,
    kind: type[Tensor],
    layouts: tuple[Layout, ...],
    numbers: tuple[Any, ...],
    fixed: tuple[Any, ...] | None,
) -> _KnownCall:
    needs_a_line = op.may_fail or DUMPED
    is_single = is_one_tensor(outcome.template) and not (needs_a_line or outcome.results[0].is_base)
    base = outcome.results[0].base if is_single else None
    view = None if base is None else ViewCall(op, numbers, base, layouts, None)
    layout = outcome.results[0].layout if is_single else None
    return _KnownCall(op, outcome, kind, fixed, layout, view)


# By function, and then by guard.
PATTERNS: dict[Any, dict[Callable[..., Any], _Pattern]] = {}
# A new twin may change what a call gives.
ON_CHANGE.extend([PATTERNS.clear, forget_trails])


def note_again(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """The result of the call, or `None` if it has to go the full way."""
    try:
        cursor = recorder.cursor
        pattern = cursor.at.expected
        if (
            pattern is None
            or pattern.func is not func
            or (found := pattern.guard(recorder, args, kwargs)) is None
        ):
            for pattern in [*PATTERNS.get(func, {}).values()]:
                if (found := pattern.guard(recorder, args, kwargs)) is not None:
                    cursor.at.expected = pattern
                    break
            else:
                return None
        if scope.eager or recorder.resting or recorder.noted > recorder.sweep_at or _is_watched():
            return None
        tensors, slots, numbers = found
        if pattern.real and not _read_inputs(recorder, pattern, tensors, slots):
            return None
        key = settings(), pattern.ignores_numbers or numbers, *map(_layout, slots)
        if (known := pattern.calls.get(key) or pattern.for_other_sizes(key, numbers)) is None:
            return None
        op, outcome, kind, fixed, layout, view = known
        if fixed is not None:
            numbers = fixed
        if layout is None:
            if outcome.bounds and not recorder.indices_fit(slots, outcome):
                return None
            return recorder.results(op, tensors, slots, numbers, outcome, kind)
        recorder.noted += 1
        cursor.add(slot := Slot(op, slots, numbers, layout, outcome.work))
        tensor, handle = recorder.placeholders.make(slot, kind)
        if view is not None:
            handle.show(tensors[view.base], slots[view.base], view)
        return tensor
    finally:
        if PUT_OFF:
            deliver()


BRIEF_SECTIONS.add(note_again.__code__)


def _read_inputs(recorder: Recorder, pattern: _Pattern, tensors: Any, slots: list[Any]) -> bool:
    """Fill in the slots of the real tensors, unless the call is not to be noted the short way."""
    if recorder.is_due() or (pattern.is_all_real and not recorder.starts(pattern.func, tensors)):
        return False
    if recorder.is_between and not recorder.may_note():
        return False
    with without_function_modes():
        for index in pattern.real:
            slot = slots[index] = recorder.inputs.slot(tensors[index], of_a_table=False)
            if slot is None:
                return False
    return True


def learn(recorder: Recorder, func: Any, args: Any, kwargs: Any, has_rule: bool) -> None:
    """The full way has just noted this call, as `recorder.last`, and has done nothing else."""
    noted: Noted = recorder.last  # type: ignore[assignment]
    writer = _GuardWriter()
    if noted.op.raises or not writer.add_call(args, kwargs):
        return
    guard = _guard(tuple(writer.lines), *writer.constants)
    if (found := guard(recorder, args, kwargs)) is None:
        return
    tensors, _, numbers = found
    if [*map(id, tensors)] != noted.tensors:
        return
    patterns = PATTERNS.setdefault(func, {})
    is_own = [*map(repr, numbers)] == [*map(repr, noted.numbers)]
    are_operands = is_own and not has_rule and all(noted.op.scalars)
    if (pattern := patterns.get(guard)) is None:
        if len(patterns) >= _KEPT_PATTERNS:
            del patterns[next(iter(patterns))]
        pattern = patterns[guard] = _Pattern(func, guard, writer.real, len(tensors))
        pattern.ignores_numbers = are_operands
    if pattern.ignores_numbers and not are_operands:
        pattern.calls, pattern.ignores_numbers = {}, False
    layouts, own = tuple(map(_layout, noted.slots)), tuple(noted.numbers)
    key = settings(), pattern.ignores_numbers or numbers, *layouts
    known = _known_call(noted.op, noted.outcome, noted.kind, layouts, own, None if is_own else own)
    pattern.add(key, known)
    if is_own or has_rule:
        pattern.by_forms[_by_forms(key, numbers if has_rule else None)] = known


class _GuardWriter:
    """Writes `guard(recorder, args, kwargs)`, which gives the tensors, their slots and the numbers.

    It gives `None` for a call of another pattern, and `None` for the slot of a real tensor.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.real: list[int] = []
        self._tensors: list[str] = []
        self._slots: list[str] = []
        self._numbers: list[str] = []
        self._names = 0

    def add_call(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """`False` if an argument is of no known kind."""
        self._refuse(f"[*(kwargs or ())] != {[*kwargs]!r}" if kwargs else "kwargs")
        if not (self._items("args", args) and self._items("kwargs.values()", kwargs.values())):
            return False
        lists = ("".join(f"{x}, " for x in each) for each in (self._tensors, self._slots))
        self.lines.append("return ({}), [{}], ".format(*lists) + f"({''.join(self._numbers)})")
        return True

    def _refuse(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def _items(self, source: str, items: Any) -> bool:
        names = [f"x{self._names + i}" for i in range(len(items))]
        self._names += len(items)
        if not source.startswith(("kwargs", "(")):
            self._refuse(f"len({source}) != {len(items)}")
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        return all(map(self._item, names, items))

    def _item(self, name: str, item: Any) -> bool:
        kind = type(item)
        self._refuse(f"type({name}) is not {self._constant(kind)}")
        if kind in LITERALS:
            self._refuse(f"{name} != {self._constant(item)}")
        elif kind is slice:
            parts = item.start, item.stop, item.step
            return self._items(f"({name}.start, {name}.stop, {name}.step)", parts)
        elif kind in SEQUENCES:
            return self._items(name, item)
        elif isinstance(item, Tensor):
            self._tensor(name, item)
        elif kind is int or kind is float:
            self._numbers.append(f"{name}, ")
        elif isinstance(item, Real) and kind.__module__ == "numpy":
            self._numbers.append(f"{'int' if isinstance(item, Integral) else 'float'}({name}), ")
        else:
            return False
        return True

    def _tensor(self, name: str, tensor: Tensor) -> None:
        if real_class(type(tensor)) not in PLAIN:
            # A subclass's own handler turns subclasses off to make the plain call.
            self._refuse(f"subclasses_are_on() is not {subclasses_are_on()}")
        if isinstance(tensor, Placeholder):
            self.lines.append(f"handle = handle_of(id({name}))")
            self._refuse("handle is None or handle.owner is not recorder or handle.slot.spent")
            self._refuse("handle.memory is not None and not recorder.shows(handle.memory)")
            self.lines.append(f"{name}_slot = handle.slot")
            self._slots.append(f"{name}_slot")
        else:
            self.real.append(len(self._tensors))
            self._slots.append("None")
        self._tensors.append(name)


@lru_cache(4096, typed=True)
def _guard(lines: tuple[str, ...], *constants: Any) -> Callable[..., Any]:
    names: dict[str, Any] = {f"c{index}": value for index, value in enumerate(constants)}
    names.update(handle_of=HANDLES.get, subclasses_are_on=subclasses_are_on)
    source = "\n    ".join(["def guard(recorder, args, kwargs):", *lines])
    exec(compile(source, "<frozen gradgrad>", "exec"), names)
    return names.pop("guard")
