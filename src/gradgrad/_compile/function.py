"""A compiled function: finds the trace that serves a call, makes one, or runs eagerly."""

import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gradgrad._autodiff.examined import is_examined
from gradgrad._autodiff.mode import is_twin_mode
from gradgrad._autodiff.registry import registry_version
from gradgrad._compile.eager import run_eagerly
from gradgrad._compile.exclusive import exclusively
from gradgrad._ir.location import user_location
from gradgrad._torch.interception import function_mode_count, function_modes, without_function_modes
from gradgrad._torch.tracing import autocast_is_on, autocast_state, default_device, is_transformed
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.support import unsupported
from gradgrad.errors import DerivativeError

if TYPE_CHECKING:
    from gradgrad._compile.attempts import Refusal
    from gradgrad._compile.variant import Variant

# An axis of length 0 or 1 broadcasts, so it gets a trace of its own. This many come free.
_TRACES_FOR_FEW_ROWS = 4


class Options(NamedTuple):
    backend: str
    strict: bool
    max_traces: int
    cuda_graphs: bool


class CompiledFunction:
    # Only what `update_wrapper` sets is in `__dict__`, where an enclosing trace looks for state.
    __slots__ = (
        *("__dict__", "__weakref__", "_fn", "_options", "_name", "_traces", "_shapes"),
        *("_spent", "_free", "_warned", "_for_instances"),
    )

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._name = getattr(fn, "__qualname__", None) or type(fn).__name__
        self._traces: dict[Any, list[Variant | Refusal]] = {}
        self._shapes: dict[int, Sequence[int]] = {}
        self._spent, self._free = 0, _TRACES_FOR_FEW_ROWS
        self._warned = False
        self._for_instances: dict[int, CompiledFunction] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_transformed() or is_examined() or self._options.backend == "eager":
            return run_eagerly(self._fn, args, kwargs)
        arguments = args, kwargs
        if not function_mode_count():
            settings = _settings()
            trace, found = self._find(arguments, settings)
            if found and not (trace.has_objections and trace.objection(found[0])):
                return trace(*found)
            return self._call(arguments, settings)
        # Another mode has to see each operator. These two only decide which operators run.
        devices = [default_device(mode) for mode in function_modes() if not is_twin_mode(mode)]
        if None in devices:
            return run_eagerly(self._fn, args, kwargs)
        return self._call(arguments, (*_settings(), *devices))

    def _find(self, arguments: Any, settings: Any) -> tuple[Any, Any]:
        """The trace or refusal whose guard holds. A trace comes with its inputs and sizes."""
        for trace in self._traces.get(settings, ()):
            found = trace.check(arguments)
            if type(found) is tuple:
                return trace, callable(trace) and found
        return None, None

    def _call(self, arguments: Any, settings: Any) -> Any:
        with without_function_modes():
            trace, found = self._find(arguments, settings)
            objection = found and trace.objection(found[0])
            if found and not objection:
                return trace(*found)
        if trace is None:
            return self._first_call(arguments, settings)
        self._give_up(objection or trace.reason)
        needs_grad = bool(objection) or trace.may_differentiate
        return run_eagerly(self._fn, *arguments, may_differentiate=needs_grad)

    def _first_call(self, arguments: Any, settings: Any) -> Any:
        outcome = self._trace(arguments, settings)
        if outcome is None:
            return self._call(arguments, settings)
        if isinstance(outcome, Untraceable):
            self._give_up(outcome)
            return run_eagerly(self._fn, *arguments)
        doubtful = outcome.may_be_a_mistake or outcome.may_be_set_up
        if not doubtful:
            self._give_up(outcome.reason)
            self._keep(outcome, arguments, settings)
        # The user's own mistake is raised as eager mode raises it, and set-up really happens.
        result = run_eagerly(self._fn, *arguments, may_differentiate=outcome.may_differentiate)
        if doubtful and (outcome := self._trace(arguments, settings)) is not None:
            self._give_up(outcome if isinstance(outcome, Untraceable) else outcome.reason)
            if not isinstance(outcome, Untraceable):
                self._keep(outcome, arguments, settings)
        return result

    def _trace(self, arguments: Any, settings: Any) -> "Refusal | Untraceable | None":
        """Add a trace that serves this call, or say why there can be none."""
        with exclusively():
            if problem := unsupported():
                return problem
            if self._find(arguments, settings)[0] is not None:
                return None
            cause = self._cause(arguments, settings)
            if self._spent >= self._options.max_traces and not self._is_free(cause):
                from gradgrad._compile.explanation import too_many

                return too_many(self._options.max_traces, cause)
            from gradgrad._compile.attempts import Refusal, trace

            outcome = trace(self._fn, arguments, self._options, self._shapes)
            if isinstance(outcome, Refusal):
                return outcome
            self._keep(outcome, arguments, settings)
            if (cause := self._cause(arguments, settings)) is not None:
                return Untraceable(f"depends on `{cause.label}`, which is new each time it is read")
            return None

    def _cause(self, arguments: Any, settings: Any) -> Any:
        """What the newest trace assumed that does not hold for this call."""
        for trace in self._traces.get(settings, ())[:1]:
            if type(line := trace.check(arguments)) is int:
                return trace.guard.causes[line]
        return None

    def _is_free(self, cause: Any) -> bool:
        return bool(self._free) and cause is not None and cause.kind == "few rows"

    def _keep(self, outcome: "Variant | Refusal", arguments: Any, settings: Any) -> None:
        with exclusively():
            if self._is_free(self._cause(arguments, settings)):
                self._free -= 1
            else:
                self._spent += 1
            self._traces[settings] = [outcome, *self._traces.get(settings, ())]

    def _give_up(self, reason: Untraceable) -> None:
        if self._options.strict:
            message = f"gg.compile cannot compile {self._name}: {reason}"
            raise DerivativeError(message) from reason.__cause__
        if not self._warned:
            self._warned = True
            message = f"gg.compile runs {self._name} eagerly: {reason}"
            warnings.warn_explicit(message, UserWarning, *user_location())

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """An account of how a call with these arguments runs. It changes no tensor."""
        from gradgrad._compile.explanation import explanation

        if self._options.backend == "eager":
            return f'{self._name} runs eagerly, as backend="eager" asks.'
        problem = self._trace((args, kwargs), _settings())
        trace, found = self._find((args, kwargs), _settings())
        if found and (problem := trace.objection(found[0])) is None:
            return explanation(self._name, trace, found[1])
        problem = problem or trace
        return f"{self._name} runs eagerly: {getattr(problem, 'reason', problem)}"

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

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        fn = copy.deepcopy(self._fn, memo)
        return self if fn is self._fn else CompiledFunction(fn, self._options)

    def __repr__(self) -> str:
        return f"gg.compile({self._fn!r})"


class CompiledMethod(partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """An account of how a call with these arguments runs. It changes no tensor."""
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def __reduce__(self) -> Any:
        return getattr, (self.args[0], self.__name__)


def _settings() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        registry_version(),
        autocast_is_on() and autocast_state(),
    )
