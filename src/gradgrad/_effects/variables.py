"""Putting back the Python variables that a function changed, so that it can be called afresh."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from gradgrad._effects.bytecode import spelled_in
from gradgrad._effects.reachable import MOST_ITEMS, is_own_class, reachable
from gradgrad._effects.undo import saved
from gradgrad._ir.location import is_user_file

_HOLDERS = (
    *(nn.Module, list, tuple, dict, SimpleNamespace, type),
    *(MethodType, staticmethod, classmethod, partial),
)
_UNSET = object()


def is_users_own(thing: Any) -> bool:
    """Whether to look inside. A library's object may keep counts, or be changed by a thread."""
    if isinstance(thing, FunctionType):
        return is_user_file(thing.__code__.co_filename)
    return isinstance(thing, _HOLDERS) or is_own_class(type(thing))


class _Place(NamedTuple):
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]


class Variables:
    """Those that `function` can reach, as they are now, and the generators of Python and NumPy."""

    def __init__(self, function: Any) -> None:
        things = {id(thing): thing for *_, thing in reachable([("f", function)], is_users_own)}
        self._saved = [(place, place.read()) for x in things.values() for place in _places(x)]
        self._generators = [random, *filter(_is_a_generator, things.values())]
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            self._generators.append(numpy_random.mtrand._rand)
        self._rewinds, self._states = [*map(saved, self._generators)], self._generator_states()

    def have_changed(self) -> bool:
        return any(True for _ in self._changed()) or self._generator_states() != self._states

    def restore(self) -> None:
        for place, before in [*self._changed()]:
            place.write(before)
        for rewind in self._rewinds:
            rewind()

    def _changed(self) -> Iterator[tuple[_Place, list[Any]]]:
        for place, before in self._saved:
            if len(now := place.read()) != len(before) or not all(map(is_, now, before)):
                yield place, before

    def _generator_states(self) -> bytes:
        return pickle.dumps([saved(each).args[-1] for each in self._generators])  # type: ignore[attr-defined]


def _is_a_generator(thing: Any) -> bool:
    is_numpys = type(thing).__module__.startswith("numpy.random")
    return isinstance(thing, random.Random) or (is_numpys and hasattr(thing, "normal"))


def _places(thing: Any) -> Iterator[_Place]:
    if isinstance(thing, list) and len(thing) > MOST_ITEMS:
        # A long list is a log. Copying it at each call would take quadratic time.
        length = len(thing)
        yield _Place(lambda: thing[length:], lambda _: thing.__delitem__(slice(length, None)))
    elif isinstance(thing, list | set | deque) and len(thing) <= MOST_ITEMS:
        yield _Place(lambda: [*thing], partial(_refill, thing))
    elif isinstance(thing, dict) and len(thing) <= MOST_ITEMS:
        yield _table(thing)
    elif isinstance(thing, FunctionType):
        if is_users_own(thing):
            yield from map(_cell, thing.__closure__ or ())
            names = {chain[0] for chain in spelled_in(thing.__code__).globals}
            yield from (_entry(thing.__globals__, name) for name in names)
    elif isinstance(thing, type):
        if is_own_class(thing):
            yield from (_attribute(thing, name) for name in vars(thing) if name[:2] != "__")
    elif isinstance(thing, SimpleNamespace) or is_own_class(type(thing)):
        yield _table(getattr(thing, "__dict__", {}))


def _refill(items: Any, before: list[Any]) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(before)


def _table(table: dict[Any, Any]) -> _Place:
    def write(before: list[Any]) -> None:
        table.clear()
        for key, value in zip(before[::2], before[1::2], strict=True):
            table[key] = value

    return _Place(lambda: [part for item in table.items() for part in item], write)


def _entry(table: dict[str, Any], name: str) -> _Place:
    def write(before: list[Any]) -> None:
        table[name] = before[0]
        if before[0] is _UNSET:
            del table[name]

    return _Place(lambda: [table.get(name, _UNSET)], write)


def _attribute(kind: type, name: str) -> _Place:
    return _Place(lambda: [vars(kind).get(name)], lambda before: setattr(kind, name, before[0]))


def _cell(cell: CellType) -> _Place:
    def read() -> list[Any]:
        with suppress(ValueError):  # The variable is not set yet.
            return [cell.cell_contents]
        return []

    def write(before: list[Any]) -> None:
        if before:
            cell.cell_contents = before[0]

    return _Place(read, write)
