"""The function mode that decides, for each torch call, whether it waits or runs at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.composites import opened
from gradgrad._autodiff.mode import TwinMode, expand
from gradgrad._autodiff.registry import TWINS, registry_version
from gradgrad._autodiff.roots import SQUARES, may_meet_a_root
from gradgrad._autodiff.roots import thread as following
from gradgrad._autodiff.scope import scope
from gradgrad._effects.calls import (
    BACKWARD,
    DESCRIBES,
    DIFFERENTIATES,
    READS,
    SAMPLERS,
    is_users_call,
    name_of,
    spellings,
    values_among,
)
from gradgrad._effects.writes import may_write
from gradgrad._record.bystanders import bystanders
from gradgrad._record.derivatives import HISTORY
from gradgrad._record.nesting import Abandoned
from gradgrad._record.outcomes import CannotWait, NeedsValues
from gradgrad._record.placeholders import (
    HANDLES,
    Placeholder,
    make_real,
    note_gradient,
    placeholder_class,
    read,
    real_class,
)
from gradgrad._record.recorder import Recorder
from gradgrad._record.repeats import PATTERNS, learn, note_again
from gradgrad._record.rerooting import sources
from gradgrad._record.rules import BY_SIGNATURE, RULES, Rule
from gradgrad._record.snapshots import may_change
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch import kernels, placeholders
from gradgrad._torch.dispatch import operands
from gradgrad._torch.functions import base_of
from gradgrad._torch.interception import (
    ATEN_TYPES,
    aten_name,
    in_forward_mode,
    innermost_function_mode,
    without_function_modes,
    without_innermost_mode,
)
from gradgrad._torch.placeholders import (
    DEFAULT_HANDLER,
    NO_HANDLER,
    has_own_dispatch,
    without_subclasses,
)
from gradgrad._torch.pytree import map_tensors
from gradgrad._torch.tracing import set_grad_enabled
from gradgrad._trace.refusal import Untraceable

_PLAIN = frozenset({Tensor, nn.Parameter, Placeholder})
_FACTORIES = frozenset(spellings("zeros ones full eye arange linspace tensor scalar_tensor"))
_DRAWS = frozenset(spellings("rand randn randint randperm"))
_DRAWS_BY_TENSORS = SAMPLERS.union(spellings("rand_like randn_like randint_like"))
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_MAKES_A_LEAF = Tensor.requires_grad_
_SETS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SETS_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
# On a real tensor, these change none of its contents.
_OWN_STATE = frozenset(
    {getattr(Tensor, name).__get__ for name in ("grad", "grad_fn", "is_leaf")}
    | {_SETS_GRAD, _MAKES_A_LEAF}
)
_ASKS_FOR_HISTORY = frozenset({_REQUIRES_GRAD, Tensor.grad_fn.__get__})  # type: ignore[union-attr]
_NEEDS_NO_DATA = DESCRIBES | {set_grad_enabled}
# After one of these, a rest may end: what follows is often other work than what came before.
_TURNING_POINTS = BACKWARD | {set_grad_enabled}
_MATTERS_AT_REST = _TURNING_POINTS | {_SETS_GRAD}
_OPAQUE = ATEN_TYPES | {FunctionType}  # Only the twins' own mode knows what these hide.
# Their twins read the lengths, and then make calls whose shapes are known.
_PACKING = (kernels.pack_padded, kernels.pad_packed)
# These take their sizes as numbers, for which PyTorch also accepts tensors.
_TAKE_SIZES = frozenset(
    spellings("reshape view expand repeat tile unflatten narrow split chunk new_zeros new_ones")
)
_PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data")

_is_watched = placeholders.watcher()
_twin_handler = TwinMode.__torch_function__


class RecordingMode(TwinMode):
    """What runs at once meets the twins, as it would under `higher_order()`."""

    def __init__(self, recorder: Recorder, on_new_class: Callable[[], None]) -> None:
        super().__init__()
        self.recorder, self._on_new_class = recorder, on_new_class
        self._classes: set[type] = set(_PLAIN)  # Of the tensors that it has met.
        self._real: set[type] = {Tensor, nn.Parameter}  # Those that are no placeholder's.

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        recorder = self.recorder
        if recorder.resting:
            recorder.resting -= 1
            if func in _MATTERS_AT_REST or not recorder.resting:
                if func == _SETS_GRAD:
                    note_gradient(*args)
                if func in _TURNING_POINTS or not recorder.resting:
                    recorder.host.end_rest(func in BACKWARD)
            elif not (
                func in TWINS
                or func in SQUARES
                or type(func) in _OPAQUE
                or (following.roots and may_meet_a_root(func, args, kwargs))
            ):
                return func(*args, **kwargs) if kwargs else func(*args)
            return _twin_handler(self, func, types, args, kwargs)
        if func in PATTERNS and (result := note_again(recorder, func, args, kwargs)) is not None:
            return result
        if func in _ASKS_FOR_HISTORY and in_forward_mode():  # Its twin looks out for hooks.
            recorder.let_through()
            return _twin_handler(self, func, types, args, kwargs)
        if func in _NEEDS_NO_DATA:
            if not args or id(args[0]) not in HANDLES:
                return func(*args, **kwargs) if kwargs else func(*args)
            if recorder.nestings and func == _REQUIRES_GRAD and is_users_call(["gradgrad._record"]):
                recorder.note_history_asked()
            with without_subclasses():
                return func(*args, **kwargs) if kwargs else func(*args)
        is_selective = not (recorder.notes_all or recorder.nestings)
        if func in _OWN_STATE:
            if id(args[0]) not in HANDLES and (is_selective or func is not _MAKES_A_LEAF):
                if func == _SETS_GRAD:
                    note_gradient(*args)
                recorder.escapes += 1
                return func(*args, **kwargs) if kwargs else func(*args)
        elif is_selective and (tensors := bystanders(func, args, kwargs, self._real)) is not None:
            writes, has_twin = _habits(func, registry_version())
            writes = writes or bool(kwargs and ("out" in kwargs or "inplace" in kwargs))
            if not (writes and (recorder.savers or recorder.detaches)):
                recorder.escapes += 1
                if writes:
                    may_change(tensors)
                if has_twin or (following.roots and may_meet_a_root(func, args, kwargs)):
                    return self._eagerly(func, types, args, kwargs)
                return func(*args, **kwargs) if kwargs else func(*args)
        if scope.eager or _is_watched():
            recorder.let_through()
            return _twin_handler(self, func, types, args, kwargs)
        # Whatever way the call takes, it is an escape until it is seen to have been noted.
        recorder.escapes += 1
        return self._decide(func, types, args, kwargs or {})

    def _decide(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, parts = self.recorder, Parts((*args, kwargs))
        if parts.foreign and (wrapper := _wrapper_in_charge(parts, types)) is not None:
            with self:
                result = wrapper.__torch_function__(
                    func, tuple(map(real_class, types)), args, kwargs
                )
            if result is not NotImplemented:
                return result
        if not self._classes.issuperset(map(type, parts.tensors)):
            self._classes.update(map(type, parts.tensors))
            self._real = {kind for kind in self._classes if not issubclass(kind, Placeholder)}
            self._on_new_class()
        if func not in DIFFERENTIATES and not self._waits(func, parts.tensors):
            return self._at_once(func, types, args, kwargs, parts)
        try:
            return self._noted(func, types, args, kwargs, parts)
        except NeedsValues:
            reason = None
        except CannotWait as stop:
            reason = stop.reason
        name, origins = name_of(func), sources(parts.tensors) if recorder.nestings else []
        if reason is None:
            if _may_write(func) or "out" in kwargs:
                recorder.before_write(parts.tensors)
            result = read(lambda *a, **k: self._eagerly(func, (), a, k), args, kwargs)
        else:
            uncompiled = (_may_wait(func) and func not in RULES) or reason.what == HISTORY
            with interrupted(recorder, parts.tensors, reason, uncompiled) as watch:
                result = watch(self._at_once(func, types, args, kwargs, parts))
        for nesting in recorder.nestings:
            made = operands([args[0] if name == "__setitem__" else result])
            nesting.leaves.derive(made, values_among(name, origins))
        return result

    def _waits(self, func: Any, tensors: Sequence[Tensor]) -> bool:
        recorder = self.recorder
        handles = [HANDLES[key] for key in map(id, tensors) if key in HANDLES]
        if func in READS:
            return bool(handles)
        # Noting `total += loss` after the backward pass would keep the inputs of that step alive.
        if done := [h() for h in handles if h.slot.spent and h.slot.data is not None]:
            make_real(done)
        if len(done) < len(handles):
            return recorder.may_note() and any(id(x) in HANDLES for x in tensors)
        return bool(tensors) and recorder.starts(func, tensors) and recorder.may_note()

    def _noted(self, func: Any, types: Any, args: Any, kwargs: Any, parts: Parts) -> Any:
        recorder, kind = self.recorder, Tensor
        if not _PLAIN.issuperset(map(type, parts.tensors)):
            handler, kind = _subclass_in_charge(parts.tensors, types)
            if handler is not None:
                with self:
                    return handler(func, tuple(map(real_class, types)), args, kwargs)
        rule, body, may_wait = _route(func, registry_version())
        result, before = NotImplemented, recorder.escapes
        recorder.last = None
        if body is not None:
            with self:
                result = expand(body, args, kwargs)
        if result is NotImplemented and rule is not None:
            result = _as(rule(recorder, func, args, kwargs), kind, parts.tensors)
        if result is NotImplemented:
            if parts.foreign or not may_wait:
                name = name_of(func).rstrip("=")
                raise CannotWait(Untraceable(f"calls {name}, which has to run at once"))
            if func in _TAKE_SIZES and len(parts.tensors) > 1:
                parts = _with_sizes_read(recorder, args, kwargs)
            result = recorder.note(func, parts, kind)
        is_repeatable = body is None and (rule is None or rule in BY_SIGNATURE)
        if is_repeatable and recorder.last and before == recorder.escapes:
            learn(recorder, func, args, kwargs, rule is not None)
        recorder.escapes -= 1
        return result

    def waits_for(self, func: Any, tensors: Sequence[Tensor]) -> bool:
        """For a call that no mode sees: whether it is worth noting."""
        with without_innermost_mode():
            return self._waits(func, tensors)

    def note(self, func: Any, parts: Parts) -> Any:
        """Note such a call. Its results are plain tensors."""
        _subclass_in_charge(parts.tensors, ())
        try:
            return self.recorder.note(func, parts)
        except NeedsValues:
            raise CannotWait(Untraceable("writes to a tensor from outside")) from None

    def _at_once(self, func: Any, types: Any, args: Any, kwargs: Any, parts: Parts) -> Any:
        recorder = self.recorder
        noises = recorder.noises() if recorder.nestings else ()
        is_draw = func in _DRAWS and not parts.tensors
        if is_draw or (noises and func in _DRAWS_BY_TENSORS and "out" not in kwargs):
            return recorder.draw_for_user(lambda: func(*args, **kwargs))
        for noise in noises:
            noise.is_complete &= kwargs.get("generator") is None
        writes = parts.tensors and (_may_write(func) or "out" in kwargs or kwargs.get("inplace"))
        if writes:
            recorder.before_write(parts.tensors)
        if func == _SETS_DATA:
            recorder.inputs.forget(args[0])
        if writes and recorder.detaches and _updates_weights(func, parts.tensors):
            with torch.no_grad():
                result = self._eagerly(func, types, args, kwargs)
        else:
            result = self._eagerly(func, types, args, kwargs)
        if recorder.notes_all and func in _FACTORIES and not (parts.tensors or parts.foreign):
            recorder.constants.append(result)
            recorder.escapes -= 1
        return result

    def _eagerly(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        try:
            scope.eager += 1
            return _twin_handler(self, func, types, args, kwargs)
        finally:
            scope.eager -= 1


def recording_mode(*, even_resting: bool = False) -> RecordingMode | None:
    """The mode that would be the first to see a call made here, if it would note the call."""
    mode = innermost_function_mode()
    if not isinstance(mode, RecordingMode) or scope.eager or _is_watched():
        return None
    return mode if even_resting or not mode.recorder.resting else None


def realise_all() -> None:
    """Turn real all that waits in this thread's block, for code that may meet any of it unseen."""
    if (mode := recording_mode(even_resting=True)) is not None:
        mode.recorder.realise(mode.recorder.placeholders.live())


@contextmanager
def interrupted(
    recorder: Recorder, tensors: Sequence[Tensor], reason: Untraceable, uncompiled: bool
) -> Iterator[Callable[[Any], Any]]:
    """For a call that needs the real `tensors`. Pass its result through what this gives."""
    slots = [HANDLES[key].slot for key in map(id, tensors) if key in HANDLES]
    ends = any(slot.layout.requires_grad and not slot.spent for slot in slots)
    try:
        make_real(tensors)
    except Abandoned as stop:
        stop.reason = reason
        raise
    recorder.escapes += 1

    def watch(result: Any) -> Any:
        with without_function_modes():
            given = set(map(id, tensors))
            attaches = any(y.requires_grad and id(y) not in given for y in Parts([result]).tensors)
        if ends or attaches:
            recorder.obstruct(reason, uncompiled and attaches)
        return result

    yield watch


def _with_sizes_read(recorder: Recorder, args: Any, kwargs: Any) -> Parts:
    """The call, with a number for each size that is held in a tensor."""

    def number(x: Tensor) -> Any:
        return int(recorder.contents(x)) if x.dtype is torch.int64 and not x.dim() else x

    return Parts((args[0], *map_tensors(number, (*args[1:], kwargs)))) if args else Parts([kwargs])


def _wrapper_in_charge(parts: Parts, types: Any) -> Any:
    """The argument that is no tensor, but whose `__torch_function__` alone is owed this call."""
    kinds = [kind for kind in types if kind not in _PLAIN]
    if len(kinds) != 1 or not placeholders.subclasses_are_on():
        return None
    values = (token.value for token in parts.template if type(token) is Constant)
    return next((value for value in values if type(value) is kinds[0]), None)


def _subclass_in_charge(tensors: Sequence[Tensor], types: Any) -> tuple[Any, type[Tensor]]:
    """The `__torch_function__` that is owed this call, or else the class of its results."""
    kinds = [real_class(type(tensor)) for tensor in tensors]
    if any(kind is not Tensor and has_own_dispatch(kind) for kind in kinds):
        cure = "Record the part that works on plain tensors."
        raise CannotWait(Untraceable("uses a tensor that has its own __torch_dispatch__", cure))
    if not placeholders.subclasses_are_on():  # A subclass's own handler is making the plain call.
        return None, Tensor
    kinds = [kind for kind in map(real_class, types) if kind is not Tensor]
    kinds = [kind for kind in kinds if kind.__torch_function__ is not NO_HANDLER]
    if not kinds:
        return None, Tensor
    if not all(issubclass(kinds[0], kind) for kind in kinds):
        raise CannotWait(Untraceable("mixes two subclasses of Tensor"))
    handler = kinds[0].__torch_function__
    return (
        (None, kinds[0])
        if getattr(handler, "__func__", None) is DEFAULT_HANDLER
        else (handler, Tensor)
    )


def _as(result: Any, kind: type[Tensor], given: Sequence[Tensor]) -> Any:
    """What a rule gave, in the class that PyTorch's own handler would give it."""
    if kind is not Tensor:
        for y in Parts([result]).tensors:
            if all(y is not x for x in given) and id(y) in HANDLES:
                y.__class__ = placeholder_class(kind)
    return result


def _updates_weights(func: Any, tensors: Sequence[Tensor]) -> bool:
    """Whether a write is one that the caller's `no_grad` was meant for."""
    bases = [base_of(x) for x in tensors if x.requires_grad]
    sets_a_flag = func.__name__ in ("requires_grad_", "__set__")
    first = bool(bases) and bases[0] is base_of(tensors[0]) and bases[0].is_leaf
    return not sets_a_flag and (first or all(x.is_leaf for x in bases))


@lru_cache(4096)
def _habits(func: Any, _version: int) -> tuple[bool, bool]:
    """Whether `func` may write to its arguments, and whether it may need a twin."""
    return _may_write(func), func in TWINS or func in SQUARES or type(func) in _OPAQUE


@lru_cache(4096)
def _route(func: Any, _version: int) -> tuple[Rule | None, Callable[..., Any] | None, bool]:
    rule = RULES.get(func)
    return rule, None if rule else _python_body(func), _may_wait(func)


def _python_body(func: Any) -> Callable[..., Any] | None:
    """The user's own Python behind `func`, which has to run on each call."""
    if func in _PACKING or (func in TWINS and not is_built_in(TWINS[func])):
        return TWINS[func]
    if type(func) is FunctionType and not str(func.__module__).startswith("torch"):
        return opened(func)
    return None


def is_built_in(twin: Any) -> bool:
    return str(getattr(getattr(twin, "func", twin), "__module__", "")).startswith("gradgrad.")


def _may_wait(func: Any) -> bool:
    """Whether `func` is PyTorch's own, and does nothing that a probe would miss."""
    if func in TWINS and not is_built_in(TWINS[func]):
        return False
    if type(func) in ATEN_TYPES:
        return aten_name(func) is not None
    if type(func) is FunctionType:
        return func.__module__ in _PURE_MODULES
    if getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__"):
        return func.__name__ == "__get__" and name_of(func) in _VIEW_ATTRIBUTES
    home = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    return home.partition(".")[0] == "torch"


@lru_cache(4096)
def _may_write(func: Any) -> bool:
    is_unknown = type(func) in ATEN_TYPES or not _may_wait(func)
    name = getattr(func, "__name__", "")
    return may_write(name) or (is_unknown and not name.startswith("__"))
