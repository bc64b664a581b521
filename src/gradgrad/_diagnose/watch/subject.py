"""The loss under examination, and the objects with state that it can reach."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gradgrad._diagnose.watch.places import definition
from gradgrad._diagnose.watch.record import UserCall
from gradgrad._effects.reachable import named_arguments, reachable
from gradgrad._ir.location import user_location


class Subject:
    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.compute = partial(fn, *args, **kwargs)
        # If set, the loss is that of the function's backward pass of this number, where it stops.
        self.ends_at: int | None = None
        self.location = definition(fn) or user_location()
        roots = [(type(fn).__name__, fn), *named_arguments(fn, args), *kwargs.items()]
        nearest: dict[int, tuple[str, Any]] = {}
        for _, name, value in reachable(roots):
            nearest.setdefault(id(value), (name, value))
        reached = nearest.values()
        self.modules = [(name, value) for name, value in reached if isinstance(value, nn.Module)]
        self.generators = [value for _, value in reached if _is_generator(value)]

    def path(self, call: UserCall) -> str:
        """The innermost module that was running, as the user would spell it."""
        if not call.modules:
            return ""
        module, outermost = call.modules[-1], call.modules[0]
        for prefix, root in (*self.modules, (type(outermost).__name__, outermost)):
            for path, candidate in root.named_modules(prefix=prefix):
                if candidate is module:
                    return f"{path} ({type(module).__name__})"
        return type(module).__name__


def _is_generator(value: Any) -> bool:
    """Whether it is one of Python's or NumPy's. PyTorch's are seen when they are used."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
