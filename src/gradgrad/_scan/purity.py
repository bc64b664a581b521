"""Refusing a step that changes anything outside itself.

A traced step runs once in Python however long the loop is, so its effects would be lost.
"""

import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import Tensor

from gradgrad._effects.writes import OuterWrites
from gradgrad._ir.location import is_user_file, user_location
from gradgrad.errors import DerivativeError

_CURE = "Put what changes in the carry, and return what you want to keep as y."
# How far the check looks, since every eager call pays for it.
_DEPTH, _WIDTH = 3, 64
_AUTOGRADS_REFUSAL = re.compile("leaf Variable that requires grad is being used in an in-place")


@contextmanager
def refusing_effects(step: Callable[..., Any]) -> Iterator[None]:
    try:
        with (
            refusing_python_effects(step),
            OuterWrites(lambda name: _refuse_write(f"{name} at {user_location()}")),
        ):
            yield
    except RuntimeError as error:
        # Autograd objects to some of these writes before we see them.
        if not isinstance(error, DerivativeError) and _AUTOGRADS_REFUSAL.search(str(error)):
            _refuse_write(f"the one at {user_location()}")
        raise


@contextmanager
def refusing_python_effects(step: Callable[..., Any]) -> Iterator[None]:
    """Effects that lie deeper than this looks are no error: they make the scan a Python loop."""
    before = _state(step)
    yield
    after = _state(step)
    for name in before.keys() & after.keys():
        if before[name] != after[name]:
            raise DerivativeError(
                f"scan at {user_location()} needs a pure step, but this one changes {name}. "
                + (_CURE if "random" not in name else "Draw with torch, or pass the draws as xs.")
            )


def _refuse_write(writer: str) -> NoReturn:
    raise DerivativeError(
        f"scan needs a pure step, but {writer} writes in place to a tensor "
        f"that the step did not create. Write `a = a + b` for `a += b`, and keep batch norm in "
        f"eval mode or without running statistics. {_CURE}"
    )


def _state(step: Callable[..., Any]) -> dict[str, object]:
    """A summary of each variable that `step` can reach, which changes when the variable does."""
    state: dict[str, object] = dict(_generators())
    seen: set[int] = set()

    def visit(name: str, thing: Any, depth: int) -> None:
        if thing is None or isinstance(thing, int | float | complex | str):
            state[f"`{name}`"] = repr(thing)
        elif isinstance(thing, list | set):
            state[f"`{name}`"] = len(thing), [*map(id, islice(thing, _WIDTH))]
        elif isinstance(thing, Tensor):
            # Modules set derived weights as attributes on every call, and that is harmless.
            if "." not in name:
                state[f"`{name}`"] = id(thing)
        elif depth and id(thing) not in seen:
            seen.add(id(thing))
            for part_name, part in _parts(name, thing):
                visit(part_name, part, depth - 1)

    visit("step", step, _DEPTH)
    return state


def _generators() -> Iterator[tuple[str, object]]:
    yield "the state of Python's random", random.getstate()
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        yield "the state of numpy.random", pickle.dumps(numpy_random.get_state(legacy=False))


def _parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, partial):
        yield from _parts(name, thing.func)
        yield from ((f"{name}.args[{index}]", item) for index, item in enumerate(thing.args))
        yield from thing.keywords.items()
    elif isinstance(thing, MethodType):
        yield "self", thing.__self__
        yield from _parts(name, thing.__func__)
    elif isinstance(thing, FunctionType):
        code, names = thing.__code__, thing.__globals__
        if is_user_file(code.co_filename):
            for variable, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
                with suppress(ValueError):  # not assigned yet
                    yield variable, cell.cell_contents
            yield from ((used, names[used]) for used in code.co_names if used in names)
    elif isinstance(thing, dict):
        yield from (
            (f"{name}[{key!r}]", item)
            for key, item in islice(thing.items(), _WIDTH)
            if type(key) is str
        )
    elif not isinstance(thing, ModuleType | type):
        attributes = getattr(thing, "__dict__", {}).items()
        yield from ((f"{name}.{key}", item) for key, item in attributes if key[:1] != "_")
