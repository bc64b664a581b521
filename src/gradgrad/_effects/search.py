"""The search for the Python objects that a function can reach.

This file knows where Python keeps references. A subclass says which of them to take: `state.py`
takes all that could matter, for a proof, and `reachable.py` what it can put a name to.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

# How the user would write a reference, given the name of its holder and its key.
VARIABLE, ATTRIBUTE, ITEM, WRAPPED = "{1}", "{0}.{1}", "{0}[{1}]", "{0}"
UNBOUND = object()

# The attributes of objects that cannot change.
_PARTS: dict[type, dict[str, str]] = {
    MethodType: {"__self__": "self", "__func__": WRAPPED},
    partial: {"func": WRAPPED, "args": ATTRIBUTE, "keywords": ATTRIBUTE},
    staticmethod: {"__func__": WRAPPED},
    classmethod: {"__func__": WRAPPED},
    property: {"fget": WRAPPED, "fset": WRAPPED},
    slice: dict.fromkeys(("start", "stop", "step"), ATTRIBUTE),
}


class Reference(NamedTuple):
    holder: Any
    spelling: str
    key: Any
    thing: Any
    place: Any = None  # The cell, list or dict in which another thing can take its place.


class Search:
    """Breadth first. Each object is looked into once, however many hold it."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._pending = deque(roots)
        self._seen: dict[int, Any] = {}

    def _search(self) -> None:
        while self._pending:
            thing = self._pending.popleft()
            if id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(thing)

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if isinstance(thing, list | tuple | dict):
            self._container(thing)
        elif kind is FunctionType:
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
                self._follow(Reference(thing, VARIABLE, name, _contents(cell), cell))
            self._function(thing)
        elif kind in _PARTS:
            for name, spelling in _PARTS[kind].items():
                self._follow(Reference(thing, spelling, name, getattr(thing, name)))
        elif isinstance(thing, type):
            self._class(thing)
        else:
            self._instance(thing)

    def _items(self, container: Any, items: Iterable[tuple[Any, Any]]) -> None:
        place = None if isinstance(container, tuple) else container
        for key, item in items:
            self._follow(Reference(container, ITEM, key, item, place))

    def _defaults(self, function: FunctionType) -> None:
        code, by_keyword = function.__code__, function.__kwdefaults__ or {}
        parameters = reversed(code.co_varnames[: code.co_argcount])
        for name, value in zip(parameters, reversed(function.__defaults__ or ()), strict=False):
            self._follow(Reference(function, VARIABLE, name, value))
        for name, value in by_keyword.items():
            self._follow(Reference(function, VARIABLE, name, value, by_keyword))

    def _follow(self, reference: Reference) -> None:
        """Take note of `reference`, and perhaps add its thing to those that are pending."""
        raise NotImplementedError

    def _container(self, container: Any) -> None:
        raise NotImplementedError

    def _function(self, function: FunctionType) -> None:
        """All but its closure, which is always followed."""
        raise NotImplementedError

    def _class(self, kind: type) -> None:
        raise NotImplementedError

    def _instance(self, thing: Any) -> None:
        raise NotImplementedError


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
