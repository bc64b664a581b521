"""A compiled function: finds the trace that serves a call, makes one, or runs eagerly."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from gradgrad._compile.eager import run_eagerly
from gradgrad._compile.exclusive import exclusively
from gradgrad._core.examined import is_examined
from gradgrad._core.location import user_location
from gradgrad._core.mode import is_twin_mode
from gradgrad._core.registry import registry_version
from gradgrad._torch.interception import function_mode_count, function_modes, without_function_modes
from gradgrad._torch.tracing import autocast_is_on, autocast_state, default_device, is_transformed
from gradgrad._trace.refusal import Untraceable
from gradgrad.errors import DerivativeError

if TYPE_CHECKING:
    from gradgrad._compile.attempts import Refusal
    from gradgrad._compile.variant import Variant

_CURES = {
    "number": "Keep a number that changes in a 0-d tensor, and update that in place.",
    "shape": "Pass a tensor whose size changes as an argument, and write x.shape[0] for len(x).",
}


class Options(NamedTuple):
    backend: str
    strict: bool
    max_traces: int
    cuda_graphs: bool


class CompiledFunction:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._name = getattr(fn, "__qualname__", None) or type(fn).__name__
        self._traces: dict[Any, list[Variant | Refusal]] = {}
        self._spent = 0
        self._shapes: dict[int, Sequence[int]] = {}
        self._warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_transformed() or is_examined() or self._options.backend == "eager":
            return run_eagerly(self._fn, args, kwargs)
        if not function_mode_count():
            return self._call(args, kwargs, None)
        # Another mode has to see each operator. These two only decide which operators run.
        devices = [default_device(mode) for mode in function_modes() if not is_twin_mode(mode)]
        if None in devices:
            return run_eagerly(self._fn, args, kwargs)
        return self._call(args, kwargs, tuple(devices))

    def _call(self, args: Any, kwargs: Any, devices: tuple[Any, ...] | None) -> Any:
        trace, found = self._find(args, kwargs, devices)
        if trace is None:
            return self._first_call(args, kwargs, devices)
        if not callable(trace):
            return run_eagerly(self._fn, args, kwargs, may_differentiate=trace.may_differentiate)
        if (objection := trace.objection(found[0])) is not None:
            self._give_up(objection)
            return run_eagerly(self._fn, args, kwargs)
        if devices is None:
            return trace(*found)
        with without_function_modes():
            return trace(*found)

    def _find(self, args: Any, kwargs: Any, devices: Any) -> tuple[Any, Any]:
        traces = self._traces.get(_settings(devices), ())
        for trace in traces:
            found = trace.check((args, kwargs))
            if type(found) is tuple:
                return trace, found
        return None, None

    def _first_call(self, args: Any, kwargs: Any, devices: Any) -> Any:
        outcome = self._trace(args, kwargs, devices)
        if outcome is None:
            return self._call(args, kwargs, devices)
        if isinstance(outcome, Untraceable):
            self._give_up(outcome)
            return run_eagerly(self._fn, args, kwargs)
        if not (outcome.may_be_a_mistake or outcome.may_be_set_up):
            self._give_up(outcome.reason)
        # The user's own mistake should be raised as eager mode raises it.
        result = run_eagerly(self._fn, args, kwargs, may_differentiate=outcome.may_differentiate)
        if outcome.may_be_a_mistake or outcome.may_be_set_up:
            outcome = self._trace(args, kwargs, devices)
            if outcome is None:
                return result
            if isinstance(outcome, Untraceable):
                self._give_up(outcome)
                return result
            self._give_up(outcome.reason)
        self._keep(outcome, args, devices)
        return result

    def _trace(self, args: Any, kwargs: Any, devices: Any) -> "Refusal | Untraceable | None":
        """Add a trace that serves this call, or say why there can be none."""
        with exclusively():
            if self._find(args, kwargs, devices)[0] is not None:
                return None
            if self._spent >= self._options.max_traces and not _has_few_rows(args, self._shapes):
                return self._too_many(args, kwargs, devices)
            from gradgrad._compile.attempts import Refusal, trace
            from gradgrad._compile.backends import build

            builder = partial(
                build, backend=self._options.backend, cuda_graphs=self._options.cuda_graphs
            )
            outcome = trace(self._fn, (args, kwargs), builder, self._shapes)
            if isinstance(outcome, Refusal):
                return outcome
            if type(line := outcome.check((args, kwargs))) is not tuple:
                cause = outcome.guard.causes[line]
                self._spent += 1
                return Untraceable(f"depends on `{cause.label}`, which is new each time it is read")
            self._keep(outcome, args, devices)
            return None

    def _keep(self, outcome: "Variant | Refusal", args: Any, devices: Any) -> None:
        with exclusively():
            settings = _settings(devices)
            self._spent += 1
            self._traces[settings] = [outcome, *self._traces.get(settings, ())]

    def _too_many(self, args: Any, kwargs: Any, devices: Any) -> Untraceable:
        limit = f"needs more than max_traces={self._options.max_traces} traces"
        for trace in self._traces.get(_settings(devices), ())[:1]:
            cause = trace.guard.causes[trace.check((args, kwargs))]
            part = {"shape": "the shape of ", "tensor": "the kind of tensor in "}.get(
                cause.kind, ""
            )
            return Untraceable(
                f"{limit}, because {part}`{cause.label}` keeps changing",
                _CURES.get(cause.kind, "Keep it the same between calls, or raise max_traces."),
                cause.where if cause.where.line else None,
            )
        return Untraceable(f"{limit}, for its grad modes, autocast modes and dtypes", "Raise it.")

    def _give_up(self, reason: Untraceable) -> None:
        if self._options.strict:
            message = f"gg.compile cannot compile {self._name}: {reason}"
            raise DerivativeError(message) from reason.__cause__
        if not self._warned:
            self._warned = True
            file, line = user_location()
            message = f"gg.compile runs {self._name} eagerly: {reason}"
            warnings.warn_explicit(message, UserWarning, file, line)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """An account of how a call with these arguments runs. It changes no tensor."""
        from gradgrad._compile.explanation import explanation

        if self._options.backend == "eager":
            return f'{self._name} runs eagerly, as backend="eager" asks.'
        problem = self._trace(args, kwargs, None)
        trace, found = self._find(args, kwargs, None)
        if callable(trace) and (problem := trace.objection(found[0])) is None:
            return explanation(self._name, trace, found[1])
        problem = problem or trace
        return f"{self._name} runs eagerly: {getattr(problem, 'reason', problem)}"


def _settings(devices: Any) -> Any:
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        registry_version(),
        autocast_is_on() and autocast_state(),
        devices or None,
    )


def _has_few_rows(args: Any, shapes: Any) -> bool:
    return False
