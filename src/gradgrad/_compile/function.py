"""A compiled function: a call is recorded, unless a shortcut serves or recording has not paid."""

import copy
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gradgrad._autodiff.examined import is_examined
from gradgrad._autodiff.scope import one_call
from gradgrad._compile.eager import detached, obstacle_to_recording, ordinary, run_eagerly
from gradgrad._compile.report import CompileReport
from gradgrad._effects.state import Reach
from gradgrad._record.mode import recording_mode
from gradgrad._record.nested import undoing
from gradgrad._record.templates import Parts
from gradgrad._torch.interception import (
    function_mode_count,
    without_function_modes,
    without_innermost_mode,
)
from gradgrad._torch.observers import observer
from gradgrad._torch.placeholders import watcher
from gradgrad._trace.refusal import Untraceable
from gradgrad.errors import DerivativeError

if TYPE_CHECKING:
    from gradgrad._compile.session import Session

# An axis of length 0 or 1, other strides or another dtype make a new structure of the same calls.
_STRUCTURES_FOR_A_TRACE = 8

_is_watched = watcher()


class Options(NamedTuple):
    backend: str
    strict: bool
    max_traces: int
    cuda_graphs: bool


class CompiledFunction:
    # Only what `update_wrapper` sets is in `__dict__`, where an enclosing proof looks for state.
    __slots__ = (
        *("__dict__", "__weakref__", "_fn", "_options", "_name", "_traces", "_shortcuts"),
        *("_calls", "_account", "_for_instances", "_reach"),
    )

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._name = getattr(fn, "__qualname__", None) or type(fn).__name__
        self._traces: dict[Any, set[Any]] = {}  # The structures that it built, by their calls.
        self._shortcuts: list[Any] = []
        self._reach: Reach | None = None
        self._calls = 0
        self._account: Any = None
        self._for_instances: dict[int, CompiledFunction] = {}

    @property
    def __signature__(self) -> inspect.Signature:
        """`inspect.getfullargspec` does not follow `__wrapped__`."""
        return inspect.signature(self._fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shortcuts and not (
            function_mode_count() or _is_watched() or is_examined() or torch.is_anomaly_enabled()
        ):
            parts = Parts((*args, kwargs))
            for shortcut in self._shortcuts:
                if (result := shortcut(parts)) is not NotImplemented:
                    return result
        if (mode := recording_mode()) is not None and self._options.backend != "eager":
            return self._call(mode.recorder.host, args, kwargs)
        if self._options.backend == "eager" or self._rests() or observer():
            return run_eagerly(self._fn, args, kwargs, self._needs_grad(args, kwargs))
        if (reason := obstacle_to_recording(in_inference=True)) is not None:
            if self._options.strict and reason.cure:
                raise DerivativeError(f"gg.compile cannot compile {self._name}: {reason}")
            return run_eagerly(self._fn, args, kwargs, self._needs_grad(args, kwargs))
        return self._recorded(args, kwargs)

    def _rests(self) -> bool:
        return self._account is not None and self._account.rests_for_a_step()

    def _recorded(self, args: Any, kwargs: Any) -> Any:
        from gradgrad._compile.shortcuts import Attempt

        session, attempt = self._session(), None
        self._calls += 1
        # The search takes a millisecond, so it is made ever more rarely while it comes to nothing.
        if self._calls & (self._calls - 1) == 0 and not torch.is_inference_mode_enabled():
            with without_function_modes():
                attempt = Attempt(self._fn, args, kwargs)
        result = self._call(session, args, kwargs, enters=True)
        if self._options.strict and (reason := session.report.refusal) is not None:
            raise DerivativeError(f"gg.compile cannot compile {self._name}: {reason}")
        with without_function_modes():
            if attempt is not None and (shortcut := attempt.shortcut(session, result)):
                self._shortcuts = [shortcut, *self._shortcuts[:3]]
        if not self._options.strict:
            self._account = session.pacer.close_call(self._account)
        return result

    def _needs_grad(self, args: Any, kwargs: Any) -> bool:
        """Whether to turn gradients on, since they are off and the function may differentiate."""
        if torch.is_grad_enabled():
            return False
        if self._reach is None or not (self._reach.unknown or self._reach.holds()):
            with without_function_modes():
                self._reach = Reach([self._fn])
        known = not (self._reach.unknown or Parts((args, kwargs)).foreign)
        return self._reach.may_differentiate or not known

    def _call(self, session: Any, args: Any, kwargs: Any, *, enters: bool = False) -> Any:
        block = session.entered() if enters else nullcontext()
        if torch.is_grad_enabled():
            with one_call(), block:
                return self._fn(*args, **kwargs)
        recorder = session.recorder
        before, needs_grad = recorder.detaches, self._needs_grad(args, kwargs)
        with one_call(), torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
            args, kwargs = ordinary((args, kwargs))
            try:
                recorder.detaches = True
                with block:
                    result = self._fn(*args, **kwargs)
            finally:
                recorder.detaches = before
        return detached(result)

    def _session(self) -> "Session":
        from gradgrad._compile.session import BackendChoice, Budget, Session

        built: list[Any] = []

        def may_build(recording: Any, usage: Any, trains: bool) -> bool | Untraceable:
            structure = recording.structure
            # However many programs one call needs, they count as one trace.
            calls = built[0] if built else tuple(op.name for op, _ in structure.calls)
            limit, known = self._options.max_traces, self._traces.get(calls)
            if built or (known is not None and structure in known):
                return True
            if known is None and len(self._traces) >= limit:
                cure = "Raise it, or have each call make the same torch calls."
                return Untraceable(f"needs more than max_traces={limit} traces", cure)
            if sum(map(len, self._traces.values())) >= limit * _STRUCTURES_FOR_A_TRACE:
                cure = "Raise it, or keep dtypes, devices and requires_grad the same."
                return Untraceable(f"needs more than max_traces={limit} traces", cure)
            self._traces.setdefault(calls, set()).add(structure)
            built.append(calls)
            return True

        target = BackendChoice(self._options.backend, self._options.cuda_graphs)
        return Session(target, CompileReport(), Budget(), self._call.__code__, may_build)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Make this call, without its backward passes and draws, and say how it ran."""
        from gradgrad._compile.explanation import explanation
        from gradgrad._compile.shortcuts import Attempt

        if self._options.backend == "eager":
            return f'{self._name} runs eagerly, as backend="eager" asks.'
        with nullcontext() if recording_mode() is None else without_innermost_mode():
            if (reason := obstacle_to_recording(in_inference=True)) is not None:
                return f"{self._name} runs eagerly: {reason}"
            session, attempt = self._session(), Attempt(self._fn, args, kwargs)
            session.rehearses = True
            with undoing(session.recorder) as undo:
                try:
                    result = self._call(session, args, kwargs, enters=True)
                    skips = attempt.shortcut(session, result) is not None
                finally:
                    undo(attempt.state.unknown is None and attempt.state.holds())
            return explanation(self._name, session, skips, attempt.state.unknown)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has traces for each instance, which go when the instance does."""
        if instance is None or not hasattr(self._fn, "__get__"):
            return self
        compiled = self._for_instances.get(id(instance))
        if compiled is None:
            try:
                weakref.finalize(instance, self._for_instances.pop, id(instance), None)
            except TypeError:
                return CompiledMethod(self, instance)
            fresh = CompiledFunction(self._fn, self._options)
            compiled = self._for_instances.setdefault(id(instance), fresh)
        return CompiledMethod(compiled, instance)

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, by which alone a pickle can find that.
        found: object = sys.modules.get(getattr(self, "__module__", ""))
        for name in self._name.split("."):
            found = getattr(found, name, None)
        if found is self:
            return self._name
        return CompiledFunction, (self._fn, self._options)

    def __prepare_scriptable__(self) -> Callable[..., Any]:
        return self._fn

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        fn = copy.deepcopy(self._fn, memo)
        return self if fn is self._fn else CompiledFunction(fn, self._options)

    def __repr__(self) -> str:
        return f"gg.compile({self._fn!r})"


class CompiledMethod(partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Make this call, without its backward passes and draws, and say how it ran."""
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def __reduce__(self) -> Any:
        return getattr, (self.args[0], self.__name__)
