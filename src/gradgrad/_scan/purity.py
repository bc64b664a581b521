"""Refusing a step that changes anything outside itself.

A traced step runs once in Python however long the loop is, so its effects would be lost.
"""

import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NoReturn

from torch import Tensor

from gradgrad._effects.reachable import MOST_ITEMS, SCALARS, reachable
from gradgrad._effects.variables import is_users_own
from gradgrad._effects.writes import outer_writes
from gradgrad._ir.location import user_location
from gradgrad.errors import DerivativeError

_CURE = "Put what changes in the carry, and return what you want to keep as y."
_AUTOGRADS_REFUSAL = re.compile("leaf Variable that requires grad is being used in an in-place")


@contextmanager
def refusing_effects(step: Callable[..., Any]) -> Iterator[None]:
    try:
        with (
            refusing_python_effects(step),
            outer_writes(lambda name: _refuse_write(f"{name} at {user_location()}")),
        ):
            yield
    except RuntimeError as error:
        # Autograd objects to some of these writes before we see them.
        if not isinstance(error, DerivativeError) and _AUTOGRADS_REFUSAL.search(str(error)):
            _refuse_write(f"the one at {user_location()}")
        raise


@contextmanager
def refusing_python_effects(step: Callable[..., Any]) -> Iterator[None]:
    """An effect that this does not judge is no error: it makes the scan a Python loop."""
    before = _state(step)
    yield
    after = _state(step)
    for (holder, name), (summary, _) in before.items():
        if after.get((holder, name), (summary,))[0] != summary:
            raise DerivativeError(
                f"scan at {user_location()} needs a pure step, but this one changes {name}. "
                + (_CURE if holder else "Draw with torch, or pass the draws as xs.")
            )


def _refuse_write(writer: str) -> NoReturn:
    raise DerivativeError(
        f"scan needs a pure step, but {writer} writes in place to a tensor "
        f"that the step did not create. Write `a = a + b` for `a += b`, and keep batch norm in "
        f"eval mode or without running statistics. {_CURE}"
    )


def _state(step: Callable[..., Any]) -> dict[tuple[int, str], tuple[object, Any]]:
    """For each variable that `step` can reach, a summary that changes when the variable does.

    Beside it is what holds the variable, so that the `id` in the key stays that holder's.
    """
    state: dict[tuple[int, str], tuple[object, Any]] = {
        (0, name): (summary, None) for name, summary in _generators()
    }
    for holder, name, thing in reachable([("step", step)], is_users_own):
        if "._" in name:
            continue  # A private attribute is as likely to be a cache.
        if isinstance(thing, SCALARS):
            summary: object = repr(thing)
        elif isinstance(thing, list | set):
            summary = len(thing), [*map(id, islice(thing, MOST_ITEMS))]
        # Modules set derived weights as attributes on every call, and that is harmless.
        elif isinstance(thing, Tensor) and "." not in name:
            summary = id(thing)
        else:
            continue
        state[id(holder), f"`{name}`"] = summary, holder
    return state


def _generators() -> Iterator[tuple[str, object]]:
    yield "the state of Python's random", random.getstate()
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        yield "the state of numpy.random", pickle.dumps(numpy_random.get_state(legacy=False))
