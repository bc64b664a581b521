"""Custom Functions. One waits only if its methods are known to read nothing but their arguments."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gradgrad._autodiff.mode import is_expanding
from gradgrad._autodiff.registry import TWINS
from gradgrad._autodiff.scope import eagerly
from gradgrad._effects.state import Reach
from gradgrad._record.mode import RecordingMode, interrupted, realise_all, recording_mode
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.placeholders import HANDLES, make_real
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch.interception import without_innermost_mode
from gradgrad._trace.refusal import Untraceable

_METHODS = ("forward", "backward", "setup_context", "jvp", "vmap")
_reaches: WeakKeyDictionary[type, tuple[Any, ...]] = WeakKeyDictionary()


def _proof(function: type) -> Reach | None:
    """A backward pass may run late, so even a number that the Function reads rules it out."""
    methods = [getattr(function, name) for name in _METHODS]
    # The search takes these libraries' code on trust, but their Functions do have effects.
    if function in TWINS or methods[0].__module__.partition(".")[0] in ("torch", "gradgrad"):
        return None
    known = _reaches.get(function)
    if known is None or known[0] != methods or not known[1].holds():
        known = _reaches[function] = methods, Reach(methods)
    return known[1] if known[1].unknown is None and known[1].is_constant else None


def _apply(function: Any, proof: Reach, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def _noted(mode: RecordingMode, function: Any, args: Any, kwargs: Any) -> Any:
    proof = _proof(function)
    parts = Parts((Constant(function), Constant(proof), *args, kwargs))
    if proof is None or parts.foreign or any(isinstance(arg, list | dict) for arg in args):
        raise CannotWait(
            Untraceable(
                f"applies {function.__name__}, whose Python has to run on each step",
                "If it is pure, have it read only its arguments, or gg.register a twin for it.",
            )
        )
    with without_innermost_mode():
        return mode.note(_apply, parts)


def wrap_apply(original: Any) -> Any:
    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original.__get__(None, function), *args, **kwargs)
        mode = recording_mode()
        if mode is not None and function in TWINS and not is_expanding(TWINS[function]):
            return run()
        tensors = Parts((args, kwargs)).tensors if HANDLES or mode else []
        if mode is None:
            # Autograd reads the arguments in C++, where a placeholder looks like a leaf.
            make_real(tensors)
            return run()
        try:
            if mode.waits_for(function, tensors):
                return _noted(mode, function, args, kwargs)
            make_real(tensors)
            mode.recorder.let_through()
            with eagerly():
                return run()
        except CannotWait as stop:
            reason = stop.reason
        with interrupted(mode.recorder, tensors, reason, uncompiled=False) as watch, eagerly():
            return watch(run())

    return classmethod(apply)


def wrap_context_constructor(original: Any) -> Any:
    """Where `apply` is written in C, this is all that an alias of it lets us see in time."""

    def construct(ctx: Any) -> None:
        realise_all()
        original(ctx)

    return construct
