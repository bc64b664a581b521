"""The objects that a function can reach, each with a name as the user would spell it.

This takes what it finds and passes over the rest, so it serves for errors and never as a proof.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradgrad._effects.bytecode import spelled_in
from gradgrad._effects.search import ATTRIBUTE, UNBOUND, VARIABLE, Reference, Search
from gradgrad._ir.location import is_own_file, is_user_file

Named = tuple[str, Any]

SCALARS = (type(None), int, float, complex, str)
# The search goes to any depth, but must not wander through a data set.
MOST_ITEMS, _MOST_OBJECTS = 100, 5_000
_ENDS = (*SCALARS, Tensor, ModuleType)


def reachable(
    roots: Iterable[Named], enters: Callable[[Any], bool] = lambda thing: True
) -> list[tuple[Any, str, Any]]:
    """`(holder, name, thing)` for each root and each reference from there on, nearest first.

    Only things for which `enters` holds are looked into.
    """
    return _Naming(roots, enters).found


class _Naming(Search):
    def __init__(self, roots: Iterable[Named], enters: Callable[[Any], bool]) -> None:
        super().__init__(())
        self.found: list[tuple[Any, str, Any]] = []
        self._enters = enters
        self._names: dict[int, str] = {}
        for name, thing in roots:
            self._follow(Reference(None, VARIABLE, name, thing))
        self._search()

    def _follow(self, reference: Reference) -> None:
        holder, spelling, key, thing, _ = reference
        if thing is UNBOUND:
            return
        name = spelling.format(self._names.get(id(holder)), key)
        self.found.append((holder, name, thing))
        is_new = not isinstance(thing, _ENDS) and id(thing) not in self._names
        if is_new and len(self._names) < _MOST_OBJECTS and self._enters(thing):
            self._names[id(thing)] = name
            self._pending.append(thing)

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, partial):
            # These come first, so that each argument is known by the name of its parameter.
            self._variables(
                thing, [*named_arguments(thing.func, thing.args), *thing.keywords.items()]
            )
        super()._visit(thing)

    def _variables(self, holder: Any, held: Iterable[Named], spelling: str = VARIABLE) -> None:
        for name, thing in held:
            self._follow(Reference(holder, spelling, name, thing))

    def _container(self, container: Any) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        first = enumerate(islice(items, MOST_ITEMS))
        self._items(
            container, [(repr(k) if isinstance(k, SCALARS) else i, x) for i, (k, x) in first]
        )

    def _function(self, function: FunctionType) -> None:
        if is_user_file(function.__code__.co_filename):
            table = function.__globals__
            names = sorted({chain[0] for chain in spelled_in(function.__code__).globals})
            self._variables(function, [(name, table[name]) for name in names if name in table])
            self._defaults(function)

    def _class(self, kind: type) -> None:
        for base in filter(is_own_class, kind.__mro__):
            held = [
                (key, item)
                for key, item in vars(base).items()
                if key == "__call__" or not key.startswith("__")
            ]
            self._variables(kind, held, f"{base.__name__}.{VARIABLE}")

    def _instance(self, thing: Any) -> None:
        attributes = [*getattr(thing, "__dict__", {}).items()]
        if isinstance(thing, nn.Module):
            attributes = [pair for pair in attributes if not pair[0].startswith("_")]
            attributes += nn.Module.named_children(thing)
        self._variables(thing, attributes, ATTRIBUTE)
        if is_own_class(type(thing)):
            self._variables(thing, [(type(thing).__name__, type(thing))])


def named_arguments(fn: Any, args: tuple[Any, ...]) -> list[Named]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        called = fn.forward if isinstance(fn, nn.Module) else fn
        names = list(inspect.signature(called).parameters) if args else []
    return [(names[i] if i < len(names) else f"args[{i}]", arg) for i, arg in enumerate(args)]


def is_own_class(kind: type) -> bool:
    """Whether the user wrote `kind`, rather than installed it."""
    return _is_own_module(kind.__module__)


@cache
def _is_own_module(name: str) -> bool:
    if (file := getattr(sys.modules.get(name), "__file__", None)) is not None:
        return is_own_file(file)
    # A notebook has no file, and neither has a module that is written in C.
    return name == "__main__" or name not in sys.modules
