"""A compiled module: an instance of a subclass, with the very `__dict__` of the original."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FunctionType
from typing import Any

from torch import nn

from gradgrad._autodiff.blocks import runs_later
from gradgrad._autodiff.mode import higher_order
from gradgrad._compile.function import CompiledFunction, Options

# Trainers call these to set up and to save. They hold no step of training.
_LEFT_ALONE = frozenset(vars(nn.Module)) - {"forward", "__call__"}


class CompiledModule(nn.Module):
    """The class that a module stored in format 1 names. Loading makes it one of today's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["__wrapped__"]
        self.__class__ = _compiled_class(module, state["_compiled"]._options)  # type: ignore[assignment]
        object.__setattr__(self, "__dict__", vars(module))
        # In that format the wrapper had hooks of its own.
        for name, hooks in state.items():
            if "_hooks" in name and isinstance(hooks, dict):
                vars(module)[name].update(hooks)


def covered(fn: Any) -> Any:
    """The body of a generator or a coroutine runs after the call, so it needs a block."""
    return higher_order()(fn) if runs_later(fn) else fn


def compiled_module(module: nn.Module, options: Options) -> nn.Module:
    compiled = object.__new__(_compiled_class(module, options))
    object.__setattr__(compiled, "__dict__", vars(module))
    return compiled


def _compiled_class(module: nn.Module, options: Options) -> type[nn.Module]:
    base = type(module)

    def is_original(self: nn.Module) -> bool:
        """Libraries for meta-learning make other instances of a module's class."""
        return vars(self) is vars(module)

    def compiled(name: str) -> tuple[Callable[..., Any], CompiledFunction]:
        plain = covered(getattr(base, name))
        of_any = CompiledFunction(plain, options)
        own = CompiledFunction(module if name == "__call__" else plain.__get__(module), options)

        def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_original(self):
                return of_any(self, *args, **kwargs)
            result = own(*args, **kwargs)
            return self if result is module else result

        return wraps(plain)(_seeing_names_of(plain, method)), own

    def reduce(self: nn.Module, protocol: int) -> Any:
        original = module
        if not is_original(self):
            vars(original := object.__new__(base)).update(vars(self))
        return compiled_module, (original, options)

    def missing(self: nn.Module, name: str) -> Any:
        # A lazy or parametrized module changes its own class.
        return getattr(module, name) if is_original(self) else base.__getattr__(self, name)

    names = {name for kind in base.__mro__ for name in vars(kind) if _is_a_step(base, name)}
    methods = {name: compiled(name) for name in (*names, "__call__")}
    namespace = {
        **{name: method for name, (method, _) in methods.items()},
        "explain": staticmethod(methods["__call__"][1].explain),
        "__wrapped__": module,
        "__reduce_ex__": reduce,
        "__deepcopy__": lambda self, memo: compiled_module(
            *copy.deepcopy(reduce(self, 0)[1], memo)
        ),
        "__getattr__": missing,
        "__module__": __name__,
        "__doc__": base.__doc__,
    }
    return type(base)(base.__name__, (base,), namespace)  # type: ignore[misc]


def _seeing_names_of(plain: Any, method: Any) -> Any:
    """TorchScript reads the source of `plain`, but looks its names up in the wrapper's globals."""
    names = dict(getattr(plain, "__globals__", ()))
    if cells := getattr(plain, "__closure__", None):
        for name, cell in zip(plain.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                names[name] = cell.cell_contents
    names |= {"__name__": __name__, "__package__": __package__}
    return FunctionType(method.__code__, names, closure=method.__closure__)


def _is_a_step(kind: type, name: str) -> bool:
    """Whether this is a public method that the user's own class, or a library's, has added."""
    if name.startswith("_") or name in _LEFT_ALONE:
        return False
    owner = next(base for base in kind.__mro__ if name in vars(base))
    ours = name == "forward" or not owner.__module__.startswith("torch.")
    return ours and type(vars(owner)[name]) is FunctionType
