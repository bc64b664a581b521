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
from gradgrad._autodiff.scope import scope
from gradgrad._effects.calls import BACKWARD, DIFFERENTIATES, is_users_call, name_of, values_among
from gradgrad._record.derivatives import HISTORY
from gradgrad._record.placeholders import (
    DESCRIBES,
    HANDLES,
    READS,
    Placeholder,
    make_real,
    note_gradient,
    placeholder_class,
    read,
    real_class,
)
from gradgrad._record.recording import next_serial
from gradgrad._record.repeats import REPEATS, learn, note_again
from gradgrad._record.rerooting import sources
from gradgrad._record.rules import BY_SIGNATURE, RULES, Rule, spellings
from gradgrad._record.session import CannotWait, NeedsValues, Session
from gradgrad._record.templates import LITERALS, Constant, Parts
from gradgrad._torch import kernels, placeholders
from gradgrad._torch.dispatch import operands
from gradgrad._torch.functions import base_of
from gradgrad._torch.interception import (
    ATEN_TYPES,
    aten_name,
    innermost_function_mode,
    without_function_modes,
)
from gradgrad._torch.placeholders import (
    DEFAULT_HANDLER,
    NO_HANDLER,
    has_own_dispatch,
    without_subclasses,
)
from gradgrad._torch.tracing import set_grad_enabled
from gradgrad._trace.refusal import Untraceable

_PLAIN = frozenset({Tensor, nn.Parameter, Placeholder})
_SIMPLE = frozenset({int, float, slice, *LITERALS})
# With gradients off, only these start a recording: the rest is mostly an update of the weights.
_LAYERS = frozenset(spellings("linear conv1d conv2d conv3d embedding matmul __matmul__ addmm"))
_FACTORIES = frozenset(spellings("zeros ones full eye arange linspace tensor scalar_tensor"))
_DRAWS = frozenset(spellings("rand randn randint randperm"))
# No gradient passes through these, though a result may have a history.
_SAMPLERS = frozenset(spellings("normal bernoulli multinomial poisson"))
_DRAWS_BY_TENSORS = _SAMPLERS.union(spellings("rand_like randn_like randint_like"))
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_OWN_STATE = frozenset(
    {getattr(Tensor, name).__get__ for name in ("grad", "grad_fn", "is_leaf")}
    | {Tensor.grad.__set__}  # type: ignore[union-attr]
)
# Their twins read the lengths, and then make calls whose shapes are known.
_PACKING = (kernels.pack_padded, kernels.pad_packed)
_PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data")
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "embedding", "embedding_bag")

_is_watched = placeholders.watcher()
_twin_handler = TwinMode.__torch_function__


class RecordingMode(TwinMode):
    """What runs at once meets the twins, as it would under `higher_order()`."""

    def __init__(self, session: Session, on_new_class: Callable[[], None]) -> None:
        super().__init__()
        self.session, self._on_new_class = session, on_new_class
        self._classes: set[type] = set(_PLAIN)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        session = self.session
        if func in DESCRIBES or func is set_grad_enabled:
            if not args or id(args[0]) not in HANDLES:
                return func(*args, **kwargs) if kwargs else func(*args)
            if session.nestings and func == _REQUIRES_GRAD and is_users_call(["gradgrad._record"]):
                session.note_history_asked()
            with without_subclasses():
                return func(*args, **kwargs) if kwargs else func(*args)
        if func in _OWN_STATE and id(args[0]) not in HANDLES:
            session.real_calls += 1
            if args[1:]:
                note_gradient(*args)
            return func(*args)
        on_data = args and type(args[0]) is Tensor and not (session.notes_all or session.nestings)
        if on_data and not kwargs and _only_reads(func) and func not in TWINS and _are_data(args):
            session.real_calls += 1
            return func(*args)
        if session.resting:
            session.rest(func in BACKWARD)
            return _twin_handler(self, func, types, args, kwargs)
        if scope.eager or _is_watched():
            session.inputs.may_change()
            return _twin_handler(self, func, types, args, kwargs)
        repeats = REPEATS.get(func)
        if repeats and (result := note_again(session, repeats, args, kwargs)) is not None:
            return result
        return self._decide(func, types, args, kwargs or {})

    def _decide(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, parts, kind = self.session, Parts((*args, kwargs)), Tensor
        if parts.foreign and (wrapper := _wrapper_in_charge(parts, types)) is not None:
            with self:
                result = wrapper.__torch_function__(
                    func, tuple(map(real_class, types)), args, kwargs
                )
            if result is not NotImplemented:
                return result
        waits, plain = func in DIFFERENTIATES, True
        for tensor in parts.tensors:
            plain = plain and type(tensor) in _PLAIN
            waits = waits or id(tensor) in HANDLES
        if not plain and not self._classes.issuperset(map(type, parts.tensors)):
            self._classes.update(map(type, parts.tensors))
            self._on_new_class()
        if not (waits or (parts.tensors and self._starts(func, parts.tensors))):
            return self._at_once(func, types, args, kwargs, parts)
        try:
            if not plain:
                handler, kind = _subclass_in_charge(parts.tensors, types)
                if handler is not None:
                    with self:
                        return handler(func, tuple(map(real_class, types)), args, kwargs)
            rule, body, may_wait = _route(func, registry_version())
            if body is not None:
                with self:
                    if (result := expand(body, args, kwargs)) is not NotImplemented:
                        return result
            start, counts = (
                next_serial(),
                (session.noted + 1, session.real_calls, session.exposures),
            )
            if (
                rule is not None
                and (result := rule(session, func, args, kwargs)) is not NotImplemented
            ):
                result = _as(result, kind, parts.tensors)
            elif parts.foreign or not may_wait:
                raise CannotWait(
                    Untraceable(f"calls {name_of(func).rstrip('=')}, which has to run at once")
                )
            else:
                result = session.note(func, parts, kind)
            simple = body is None and (rule is None or rule in BY_SIGNATURE)
            if simple and counts == (session.noted, session.real_calls, session.exposures):
                learn(session, func, args, kwargs, result, start)
            return result
        except NeedsValues:
            reason = None
        except CannotWait as stop:
            reason = stop.reason
        name, origins = name_of(func), sources(parts.tensors) if session.nestings else []
        if reason is None:
            session.real_calls += 1
            session.before_write(parts.tensors)
            result = read(lambda *a, **k: self._eagerly(func, (), a, k), args, kwargs)
        else:
            uncompiled = _may_wait(func) and func not in RULES
            uncompiled |= reason.what == HISTORY and not session.exposures
            with interrupted(session, parts.tensors, reason, uncompiled) as watch:
                result = watch(self._at_once(func, types, args, kwargs, parts))
        for nesting in session.nestings:
            made = operands([args[0] if name == "__setitem__" else result])
            nesting.leaves.derive(made, values_among(name, origins))
        return result

    def waits_for(self, func: Any, tensors: Sequence[Tensor]) -> bool:
        """For a call that no mode sees: whether it is worth noting."""
        with without_function_modes():
            return any(id(x) in HANDLES for x in tensors) or self._starts(func, tensors)

    def note(self, func: Any, parts: Parts) -> Any:
        """Note such a call. Its results are plain tensors."""
        _subclass_in_charge(parts.tensors, ())
        try:
            return self.session.note(func, parts)
        except NeedsValues:
            raise CannotWait(Untraceable("writes to a tensor from outside")) from None

    def _starts(self, func: Any, tensors: Sequence[Tensor]) -> bool:
        """Whether a call on real tensors is worth noting."""
        if func in READS or func in _SAMPLERS:
            return False
        if self.session.notes_all or self.session.nestings:
            return True
        if not torch.is_grad_enabled() and func not in _LAYERS:
            return False
        with without_subclasses():
            # A running total of losses that have had their backward pass is not.
            return any(x.requires_grad and (x.dim() or x.grad_fn is None) for x in tensors)

    def _at_once(self, func: Any, types: Any, args: Any, kwargs: Any, parts: Parts) -> Any:
        session = self.session
        noises = session.noises() if session.nestings else ()
        is_draw = func in _DRAWS and not parts.tensors
        if is_draw or (noises and func in _DRAWS_BY_TENSORS and "out" not in kwargs):
            return session.draw_for_user(lambda: func(*args, **kwargs))
        for noise in noises:
            noise.is_complete &= kwargs.get("generator") is None
        writes = parts.tensors and (_may_write(func) or "out" in kwargs or kwargs.get("inplace"))
        if writes:
            session.before_write(parts.tensors)
        if writes and session.detaches and _updates_weights(func, parts.tensors):
            with torch.no_grad():
                result = self._eagerly(func, types, args, kwargs)
        else:
            result = self._eagerly(func, types, args, kwargs)
        if session.notes_all and func in _FACTORIES and not (parts.tensors or parts.foreign):
            session.constants.append(result)
        else:
            session.real_calls += 1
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
    return mode if even_resting or not mode.session.resting else None


def settle_all() -> None:
    """Turn real all that waits in this thread's block, for code that may meet any of it unseen."""
    if (mode := recording_mode()) is not None:
        mode.session.settle(mode.session.live())


@contextmanager
def interrupted(
    session: Session, tensors: Sequence[Tensor], reason: Untraceable, uncompiled: bool
) -> Iterator[Callable[[Any], Any]]:
    """For a call that needs the real `tensors`. Pass its result through what this gives."""
    handles = [HANDLES[key] for key in map(id, tensors) if key in HANDLES]
    ends = any(handle.slot.layout.requires_grad and not handle.slot.spent for handle in handles)
    make_real(tensors)
    session.real_calls += 1

    def watch(result: Any) -> Any:
        with without_function_modes():
            given = set(map(id, tensors))
            attaches = any(y.requires_grad and id(y) not in given for y in Parts([result]).tensors)
        if ends or attaches:
            session.obstruct(reason, uncompiled=uncompiled and attaches, cuts=ends)
        return result

    yield watch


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


def _are_data(items: Sequence[Any]) -> bool:
    """Whether nothing in `items` waits or has a history, as in the calls that load a batch."""
    for item in items:
        kind = type(item)
        if kind is Tensor:
            if item.requires_grad:
                return False
        elif kind not in _SIMPLE and not (kind is tuple and _are_data(item)):
            return False
    return True


@lru_cache(4096)
def _only_reads(func: Any) -> bool:
    return type(func) is not FunctionType and not _may_write(func)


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
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name.startswith(("__i", "__set", "__array", "__dlpack")) and name != "__iter__"
    if name.endswith(("_", *_HIDDEN_WRITES)) or name in ("numpy", "data_ptr", "untyped_storage"):
        return True
    return type(func) in ATEN_TYPES or not _may_wait(func)
