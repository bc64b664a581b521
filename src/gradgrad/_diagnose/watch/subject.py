"""The loss under examination, and the objects with state that it can reach."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from gradgrad._diagnose.watch.places import definition
from gradgrad._diagnose.watch.record import Call
from gradgrad._ir.location import is_user_file, user_location

# The search is for a model or two, and must not wander through a data set.
_MOST_OBJECTS, _MOST_ITEMS = 5_000, 100


class Subject:
    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.compute = partial(fn, *args, **kwargs)
        # If set, the loss is that of the function's backward pass of this number, where it stops.
        self.ends_at: int | None = None
        self.location = definition(fn) or user_location()
        reached = list(_reach([(type(fn).__name__, fn), *_arguments(fn, args), *kwargs.items()]))
        self.modules = [(name, value) for name, value in reached if isinstance(value, nn.Module)]
        self.generators = [value for _, value in reached if _is_generator(value)]

    def path(self, call: Call) -> str:
        """The innermost module that was running, as the user would spell it."""
        if not call.modules:
            return ""
        module, outermost = call.modules[-1], call.modules[0]
        for prefix, root in (*self.modules, (type(outermost).__name__, outermost)):
            for path, candidate in root.named_modules(prefix=prefix):
                if candidate is module:
                    return f"{path} ({type(module).__name__})"
        return type(module).__name__


def _arguments(fn: Any, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters)
    return [(names[i] if i < len(names) else f"args[{i}]", arg) for i, arg in enumerate(args)]


def _reach(found: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each object that these lead to, nearest first, with a name for it."""
    seen = set()
    for name, value in islice(found, _MOST_OBJECTS):
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            found += _held_by(name, value)


def _held_by(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        code = value.__code__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not bound yet
                yield variable, cell.cell_contents
        if is_user_file(code.co_filename):
            yield from ((n, value.__globals__[n]) for n in _names(code) if n in value.__globals__)
            yield from (("model", default) for default in value.__defaults__ or ())
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, partial):
        yield from ((name, value.func), *_arguments(value.func, value.args))
        yield from value.keywords.items()
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in islice(items, _MOST_ITEMS))
    elif not isinstance(value, Tensor | ModuleType | type):
        attributes = getattr(value, "__dict__", {}).items()
        if isinstance(value, nn.Module):
            attributes = [(key, item) for key, item in attributes if not key.startswith("_")]
        yield from ((f"{name}.{key}", item) for key, item in attributes)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_generator(value: Any) -> bool:
    """Whether it is one of Python's or NumPy's. PyTorch's are seen when they are used."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
