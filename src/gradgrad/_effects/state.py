"""The Python state that a function can reach, and whether it is all of kinds that are understood.

This is a short list of what is safe. The search starts from the function and its arguments, and
follows cells, containers, and every global or attribute whose name any code that it finds spells.
Whatever else it meets, such as an iterator, a NumPy array or `getattr`, ends the proof.
"""

import builtins
import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._effects.bytecode import spelled_in
from gradgrad._effects.search import UNBOUND, Reference, Search
from gradgrad._torch import internals

_VALUES = (
    *(bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_CONTAINERS = (tuple, list, dict, OrderedDict)
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float int isinstance len list
map max min pow range reversed round slice sorted str sum super tuple zip object"""
_PURE = {getattr(builtins, name) for name in _BUILTINS.split()}
_PURE_MODULES = ("math", "cmath", "_operator", "itertools", "_functools")
_UNSAFE_IN_THOSE = ("attrgetter", "methodcaller", "call", "_lru_cache_wrapper")
# Python calls these on an object only to make, copy or show it.
_NOT_CALLED = {"__init__", "__new__", "__getstate__", "__setstate__", "__init_subclass__"}
_MISSING = object()
_compiled = lru_cache(64)(compile)


class _Unknown(Exception):
    """The search has met something that it does not understand."""


class Reach(Search):
    """If `unknown` is `None`, then while `holds()`, code run from `roots` reads the same state.

    `tensors` has the tensors that it found. Their layouts and contents are not its concern.
    """

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = ()) -> None:
        super().__init__(roots)
        self.tensors: list[Tensor] = []
        self.unknown: str | None = None
        self.is_constant = True  # It reaches only code, and stores nothing outside itself.
        self.may_mutate = self.may_differentiate = False
        self._names = {"__call__", *names}
        self._tests: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        self._tables: dict[int, tuple[Any, Callable[[str], bool]]] = {}
        try:
            self._search()
        except _Unknown as error:
            self.unknown = str(error)

    def _search(self) -> None:
        while self._pending:
            super()._search()
            # Code that was found later may name more of an object that was found earlier.
            for table, always in [*self._tables.values()]:
                for name in [*table]:
                    if name in self._names or always(name):
                        self._entry(table, name)
        for table, _ in self._tables.values():
            if absent := self._names.difference(table):
                self._test(
                    "{}.isdisjoint({})",
                    *sorted((frozenset(absent), table.keys()), key=len, reverse=True),
                )

    def _test(self, template: str, *things: Any) -> None:
        self._tests[template, *map(id, things)] = template, things

    def _follow(self, reference: Reference) -> None:
        _, _, key, thing, place = reference
        if thing is UNBOUND:
            raise _Unknown("a variable that is not set yet")
        if place is None:
            self._pending.append(thing)
        elif type(place) is CellType:
            self._guard("{}.cell_contents is {}", place, thing)
        else:
            self._entry(place, key)

    def _entry(self, table: Any, name: Any) -> None:
        constant = self.is_constant
        self._guard("{}[{}] is {}", table, name, table[name])
        if table is vars(math) or table is vars(torch):
            self.is_constant = constant

    def _guard(self, template: str, *things: Any) -> None:
        """Test that a variable keeps its value, the last of `things`, and search on from there."""
        if (template, *map(id, things)) not in self._tests:
            self._test(template, *things)
            self._pending.append(value := things[-1])
            self.is_constant &= callable(value) or type(value) in (ModuleType, staticmethod)

    def _table(self, table: Any, always: Callable[[str], bool] = lambda name: False) -> None:
        self._tables.setdefault(id(table), (table, always))

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if thing is Tensor or thing is nn.Parameter or thing is torch.dtype:
            return
        if kind in _VALUES or internals.is_flag(thing):
            return
        if isinstance(thing, enum.Enum):
            self._member(thing)
        elif isinstance(thing, Tensor) and kind.__module__.startswith("gradgrad."):
            self.tensors.append(thing)
        elif kind in (Tensor, nn.Parameter):
            self.tensors.append(thing)
            self._test("not {}.__dict__", thing)
            if vars(thing):
                raise _Unknown("a tensor that has attributes")
        elif kind is ModuleType:
            if "__getattr__" in vars(thing):
                raise _Unknown(f"the module {thing.__name__}")
            self._table(vars(thing))
        elif kind is BuiltinFunctionType or (isinstance(thing, type) and _is_native(thing)):
            if not _is_pure(thing):
                raise _Unknown(f"`{thing.__name__}`")
        elif kind.__name__ != "_tuplegetter":
            super()._visit(thing)

    def _member(self, member: enum.Enum) -> None:
        """A member of an Enum has a value and attributes, and may have the user's methods."""
        self._table(vars(member), lambda name: name == "_value_")
        for base in type(member).__mro__:
            if base.__module__ not in ("enum", "builtins"):
                if "__getattr__" in vars(base):
                    raise _Unknown(f"the class {base.__name__}")
                self._table(vars(base), partial(_is_special_method, base))
            elif base not in (object, *_VALUES) and base.__module__ != "enum":
                raise _Unknown(f"a {type(member).__name__}")

    def _container(self, container: Any) -> None:
        kind = type(container)
        if kind not in _CONTAINERS:
            if not (isinstance(container, tuple) and hasattr(kind, "_make")):
                return self._instance(container)
            self._class(kind, made=False)
        keys = list(container) if isinstance(container, dict) else range(len(container))
        if not isinstance(container, tuple):
            self._test("len({}) == {}" if keys else "not {}", container, *[len(keys)] * bool(keys))
        if isinstance(container, dict):
            self._pending += keys
            if len(keys) > 1:
                self._test("[*{}] == {}", container, keys)
        return self._items(container, [(key, container[key]) for key in keys])

    def _function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        if internals.is_stateless(module):
            self.may_differentiate |= internals.differentiates(module)
            return
        code, names = spelled_in(function.__code__), function.__globals__
        self._test("{}.__code__ is {}", function, function.__code__)
        if internals.is_layer(module):
            # PyTorch's layers read only their own attributes, but what they call may be patched.
            for chain in code.globals:
                self._global(names, chain, follows=False)
            return
        if code.unsafe:
            raise _Unknown(f"`{code.unsafe}` in {function.__name__}")
        self.is_constant &= not code.stores
        self.may_mutate |= code.mutates
        self.may_differentiate |= "backward" in code.attributes
        self._names |= code.attributes
        self._table(vars(function))
        for name in ("__defaults__", "__kwdefaults__"):
            self._test(f"{{}}.{name} is {{}}", function, getattr(function, name))
        self._defaults(function)
        self.is_constant &= all(type(x) in _VALUES for x in function.__defaults__ or ())
        for chain in code.globals:
            if chain[0] not in names:
                self._test("{} not in {}", chain[0], names)
            self._global(names if chain[0] in names else vars(builtins), chain, follows=True)

    def _global(self, table: dict[str, Any], chain: tuple[str, ...], *, follows: bool) -> None:
        """Of a module that the code only reads a name from, no other name matters."""
        name, *rest = chain
        if name not in table:
            if follows and "__getattr__" in table:
                raise _Unknown(f"`{name}`, which a module makes on demand")
            self._test("{} not in {}", name, table)
        elif rest and type(table[name]) is ModuleType:
            self._test("{}[{}] is {}", table, name, table[name])
            self._global(vars(table[name]), tuple(rest), follows=follows)
        elif follows:
            self._entry(table, name)
        else:
            self._test("{}[{}] is {}", table, name, table[name])

    def _class(self, kind: type, *, made: bool = True) -> None:
        """With `made`, the code holds the class itself, and so may make instances."""
        if type(kind).__call__ is not type.__call__:
            raise _Unknown(f"the class {kind.__name__}")
        inherited = {name for base in kind.__mro__[:-1] if _is_library(base) for name in vars(base)}

        def is_called(name: str) -> bool:
            value = vars(base_of[name]).get(name) if name in base_of else None
            special = name.startswith("__") and (made or name not in _NOT_CALLED)
            is_code = type(value) in (FunctionType, staticmethod, classmethod, property)
            # A named tuple's own methods read only its items, and those are all followed.
            generated = hasattr(kind, "_make") and name in (
                "__repr__",
                "__getnewargs__",
                "__new__",
                "__replace__",
            )
            return is_code and not generated and (special or name in inherited)

        users = [base for base in kind.__mro__ if not (_is_library(base) or _is_native(base))]
        base_of = {name: base for base in reversed(users) for name in vars(base)}
        for base in kind.__mro__:
            if base in users:
                if "__getattr__" in vars(base) or any(map(_is_slot, vars(base).values())):
                    raise _Unknown(f"the class {base.__name__}")
                self._tables.setdefault((id(base), made), (vars(base), is_called))  # type: ignore[arg-type]
            elif _is_native(base) and base not in (object, tuple) and not _is_library(base):
                raise _Unknown(f"a {kind.__name__}")
            elif internals.is_layer(base.__module__) and "forward" in vars(base):
                if made:
                    raise _Unknown(f"the class {base.__name__}")
                self._entry(vars(base), "forward")

    def _instance(self, thing: Any) -> None:
        kind = type(thing)
        own = getattr(thing, "__dict__", None) if not isinstance(thing, Tensor) else None
        if type(own) is not dict or kind is cached_property:
            raise _Unknown(f"a {kind.__name__}")
        self.is_constant = False
        self._test("type({}) is {}", thing, kind)
        self._test("{}.__dict__ is {}", thing, own)
        if kind.__name__ != "SimpleNamespace":
            self._class(kind, made=False)
        if not any(map(_is_library, kind.__mro__[:-1])):
            return self._table(own)
        # A library's code is not read, so it may name any attribute that the library set.
        everything = _is_library(kind) or any(
            internals.is_layer(base.__module__) and base is not nn.Module for base in kind.__mro__
        )
        if isinstance(thing, nn.Module):
            self._pending += internals.GLOBAL_HOOKS
            self._names.add("forward")
        return self._table(
            own,
            lambda name: (
                name in internals.MODULE_STATE
                or (everything and not internals.is_bookkeeping(name))
            ),
        )

    @cached_property
    def holds(self) -> Callable[[], bool]:
        """Whether all that was found is still the same."""
        things = {id(thing): thing for _, each in self._tests.values() for thing in each}
        # Numbered in order, so that the same state gives the same source, which is compiled once.
        names = {key: f"v{number}" for number, key in enumerate(things)}
        tests = (t.format(*[names[id(x)] for x in each]) for t, each in self._tests.values())
        source = (
            f"def holds():\n    try:\n        return {' and '.join(['True', *tests])}\n"
            "    except (LookupError, ValueError, AttributeError):\n        return False"
        )
        namespace = {names[key]: thing for key, thing in things.items()}
        exec(_compiled(source, "<frozen gradgrad>", "exec"), namespace)
        return namespace.pop("holds")

    def changed(self) -> str | None:
        """The name of something that is no longer the same, if anything is not."""
        for template, things in () if self.holds() else self._tests.values():
            if template == "{}[{}] is {}" and isinstance(things[0], dict):
                table, name, value = things
                if table.get(name, _MISSING) is not value:
                    return str(name)
            elif template == "{}.isdisjoint({})" and (new := set(things[0]) & set(things[1])):
                return str(min(new))
        return None if self.holds() else "a variable"


def _is_special_method(kind: type, name: str) -> bool:
    """Whether the user has given an Enum this method, which Python calls without naming it."""
    method = vars(kind)[name]
    is_special = name.startswith("__") and name not in _NOT_CALLED
    return is_special and type(method) is FunctionType and method.__module__ != "enum"


def _is_native(kind: type) -> bool:
    """Whether `kind` is written in C: it is no heap type, or it is immutable."""
    return not kind.__flags__ & 1 << 9 or bool(kind.__flags__ & 1 << 8)


def _is_library(kind: type) -> bool:
    module = kind.__module__
    return internals.is_layer(module) or internals.is_stateless(module) or module == "torch._C"


def _is_slot(attribute: Any) -> bool:
    return type(attribute) is MemberDescriptorType


def _is_pure(function: Any) -> bool:
    if function in _PURE or function is partial or internals.is_pure_builtin(function):
        return True
    if isinstance(function, type) and issubclass(function, Exception):
        return True
    owner = getattr(function, "__self__", None)
    unbound = owner is None or type(owner) is ModuleType
    return (
        unbound
        and function.__module__ in _PURE_MODULES
        and function.__name__ not in _UNSAFE_IN_THOSE
    )
