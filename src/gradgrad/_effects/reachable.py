"""The objects that a function can reach, each with a name as the user would spell it.

This search takes what it finds and passes over the rest. The one in `state.py` is a proof, and so
gives up at anything that it does not understand.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradgrad._ir.location import is_own_file, is_user_file

Named = tuple[str, Any]

SCALARS = (type(None), int, float, complex, str)
# The search goes to any depth, but must not wander through a data set.
MOST_ITEMS, _MOST_OBJECTS = 100, 5_000
_ENDS = (*SCALARS, Tensor, ModuleType)


def reachable(
    roots: Iterable[Named], enters: Callable[[Any], bool] = lambda thing: True
) -> Iterator[tuple[Any, str, Any]]:
    """`(holder, name, thing)` for each root and each reference from there on, nearest first.

    Each thing for which `enters` holds is looked into once, however many hold it.
    """
    seen: set[int] = set()
    waiting: list[tuple[Any, Iterable[Named]]] = [(None, roots)]
    for holder, held in islice(waiting, _MOST_OBJECTS):
        for name, thing in held:
            yield holder, name, thing
            if not isinstance(thing, _ENDS) and id(thing) not in seen and enters(thing):
                seen.add(id(thing))
                waiting.append((thing, _held_by(name, thing)))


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


def _held_by(name: str, thing: Any) -> Iterator[Named]:
    if isinstance(thing, FunctionType):
        code, names = thing.__code__, thing.__globals__
        for variable, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not bound yet.
                yield variable, cell.cell_contents
        if is_user_file(code.co_filename):
            yield from ((used, names[used]) for used in _names_in(code) if used in names)
            parameters = code.co_varnames[: code.co_argcount]
            yield from zip(reversed(parameters), reversed(thing.__defaults__ or ()), strict=False)
            yield from (thing.__kwdefaults__ or {}).items()
    elif isinstance(thing, MethodType):
        yield from (("self", thing.__self__), (name, thing.__func__))
    elif isinstance(thing, partial):
        yield from ((name, thing.func), *named_arguments(thing.func, thing.args))
        yield from thing.keywords.items()
    elif isinstance(thing, list | tuple | dict):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        for place, (key, item) in enumerate([*islice(items, MOST_ITEMS)]):
            yield f"{name}[{repr(key) if isinstance(key, SCALARS) else place}]", item
    elif isinstance(thing, type):
        for base in filter(is_own_class, thing.__mro__):
            for key, item in [*vars(base).items()]:
                if key == "__call__" or not key.startswith("__"):
                    is_wrapped = isinstance(item, staticmethod | classmethod)
                    yield f"{base.__name__}.{key}", item.__func__ if is_wrapped else item
    else:
        attributes = [*getattr(thing, "__dict__", {}).items()]
        if isinstance(thing, nn.Module):
            attributes = [pair for pair in attributes if not pair[0].startswith("_")]
            attributes += nn.Module.named_children(thing)
        yield from ((f"{name}.{key}", item) for key, item in attributes)
        if is_own_class(type(thing)):
            yield type(thing).__name__, type(thing)


@lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return sum(inner, code.co_names)
