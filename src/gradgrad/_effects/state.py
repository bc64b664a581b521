"""The Python state that a function can reach, and whether it is all of kinds that are understood.

This is a short list of what is safe. The search starts from the function and its arguments, and
follows cells, containers, and every global or attribute whose name any code that it finds spells.
Whatever else it meets, such as an iterator, a NumPy array or `getattr`, ends the proof.
"""

import builtins
import dis
import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradgrad._torch import internals

_VALUES = (
    *(bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_SEQUENCES, _MAPPINGS = (tuple, list), (dict, OrderedDict)
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float int isinstance len list
map max min pow range reversed round slice sorted str sum super tuple zip object"""
_PURE = {getattr(builtins, name) for name in _BUILTINS.split()}
_PURE_MODULES = ("math", "cmath", "_operator", "itertools", "_functools")
_UNSAFE_IN_THOSE = ("attrgetter", "methodcaller", "call", "_lru_cache_wrapper")
# With these, code reaches what it does not name.
_UNSAFE_OPCODES = ("IMPORT_NAME", "MATCH_CLASS", "LOAD_BUILD_CLASS", "LOAD_NAME")
_UNSAFE_NAMES = {"format", "format_map", "gi_frame", "tb_frame"}
_SAFE_DUNDERS = {"__init__", "__call__", "__name__", "__getitem__", "__len__", "__iter__"}
# Python calls these on an object only to make, copy or show it.
_NOT_CALLED = {"__init__", "__new__", "__getstate__", "__setstate__", "__init_subclass__"}
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "sort"}
_MISSING = object()


class _Unknown(Exception):
    """The search has met something that it does not understand."""


class _Code(NamedTuple):
    globals: frozenset[tuple[str, ...]]  # Each with the attributes that are read straight from it.
    attributes: frozenset[str]
    unsafe: str | None
    stores: bool  # To a global, or to an attribute of anything but its first argument.
    mutates: bool  # Possibly anything.


@lru_cache(4096)
def _read(code: CodeType) -> _Code:
    names: set[Any] = set()
    attributes, unsafe, stores, mutates = set(), None, False, False
    previous, chains, chain = None, [], None
    for op in dis.get_instructions(code):
        if op.opname == "EXTENDED_ARG":
            continue
        if (
            chain is not None
            and op.opname in ("LOAD_ATTR", "LOAD_METHOD")
            and not op.is_jump_target
        ):
            chain.append(op.argval)
        else:
            chain = None
        if op.opname.endswith("_GLOBAL"):
            chains.append(chain := [op.argval])
            stores |= op.opname != "LOAD_GLOBAL"
        elif op.opcode in dis.hasname:
            attributes.add(op.argval)
        if op.opname in ("STORE_ATTR", "DELETE_ATTR"):
            stores |= not code.co_argcount or previous != code.co_varnames[0]
        stores |= op.opname == "STORE_DEREF" and op.argval in code.co_freevars
        mutates |= op.opname in ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
        unsafe = op.opname.lower() if op.opname in _UNSAFE_OPCODES else unsafe
        loaded = op.argval if op.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) else None
        previous = loaded[-1] if isinstance(loaded, tuple) else loaded
    names.update(map(tuple, chains))
    for name in attributes:
        if name in _UNSAFE_NAMES or (name.startswith("__") and name not in _SAFE_DUNDERS):
            unsafe = name
    for inner in (_read(c) for c in code.co_consts if type(c) is CodeType):
        names, attributes = names | inner.globals, attributes | inner.attributes
        unsafe, stores, mutates = (
            unsafe or inner.unsafe,
            stores | inner.stores,
            mutates | inner.mutates,
        )
    mutates |= stores or not _MUTATORS.isdisjoint(attributes)
    return _Code(frozenset(names), frozenset(attributes), unsafe, stores, mutates)


class Reach:
    """If `unknown` is `None`, then while `holds()`, code run from `roots` reads the same state.

    `tensors` has the tensors that it found. Their layouts and contents are not its concern.
    """

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.unknown: str | None = None
        self.is_constant = True  # It reaches only code, and stores nothing outside itself.
        self.may_mutate = self.may_differentiate = False
        self._names = {"__call__", *names}
        self._tests: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        self._seen: dict[int, Any] = {}
        self._tables: dict[int, tuple[Any, Callable[[str], bool]]] = {}
        self._pending = list(roots)
        try:
            self._search()
        except _Unknown as error:
            self.unknown = str(error)

    def _search(self) -> None:
        while self._pending:
            while self._pending:
                thing = self._pending.pop()
                if id(thing) not in self._seen:
                    self._seen[id(thing)] = thing
                    self._visit(thing)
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

    def _follow(self, template: str, value: Any, *things: Any) -> None:
        if (f"{template} is {{}}", *map(id, things), id(value)) not in self._tests:
            self._test(f"{template} is {{}}", *things, value)
            self._pending.append(value)
            self.is_constant &= callable(value) or type(value) in (ModuleType, staticmethod)

    def _entry(self, table: Any, name: Any) -> None:
        constant = self.is_constant
        self._follow("{}[{}]", table[name], table, name)
        if table is vars(math) or table is vars(torch):
            self.is_constant = constant

    def _table(self, table: Any, always: Callable[[str], bool] = lambda name: False) -> None:
        self._tables.setdefault(id(table), (table, always))

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if thing is Tensor or thing is nn.Parameter or thing is torch.dtype:
            return
        if kind in _VALUES or isinstance(thing, enum.Enum) or internals.is_flag(thing):
            return
        if isinstance(thing, Tensor) and kind.__module__.startswith("gradgrad."):
            self.tensors.append(thing)
        elif kind in (Tensor, nn.Parameter):
            self.tensors.append(thing)
            self._test("not {}.__dict__", thing)
            if vars(thing):
                raise _Unknown("a tensor that has attributes")
        elif kind in _SEQUENCES or (isinstance(thing, tuple) and hasattr(kind, "_make")):
            self._items(thing, range(len(thing)))
            if kind not in _SEQUENCES:
                self._class(kind, made=False)
        elif kind in _MAPPINGS:
            self._items(thing, list(thing))
        elif kind is FunctionType:
            self._function(thing)
        elif kind is ModuleType:
            if "__getattr__" in vars(thing):
                raise _Unknown(f"the module {thing.__name__}")
            self._table(vars(thing))
        elif kind is MethodType:
            self._pending += (thing.__func__, thing.__self__)
        elif kind is partial:
            self._pending += (thing.func, thing.args, thing.keywords)
        elif kind in (staticmethod, classmethod):
            self._pending.append(thing.__func__)
        elif kind is property:
            self._pending += (thing.fget, thing.fset)
        elif kind is slice:
            self._pending += (thing.start, thing.stop, thing.step)
        elif kind is BuiltinFunctionType or (isinstance(thing, type) and _is_native(thing)):
            if not _is_pure(thing):
                raise _Unknown(f"`{thing.__name__}`")
        elif isinstance(thing, type):
            self._class(thing, made=True)
        elif kind.__name__ != "_tuplegetter":
            self._instance(thing)

    def _items(self, container: Any, keys: Any) -> None:
        if isinstance(container, tuple):
            self._pending += container
            return
        self._test("len({}) == {}" if keys else "not {}", container, *[len(keys)] * bool(keys))
        if isinstance(container, dict) and len(keys) > 1:
            self._test("[*{}] == {}", container, keys)
        self._pending += keys if isinstance(container, dict) else ()
        for key in keys:
            self._entry(container, key)

    def _function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            try:
                self._follow("{}.cell_contents", cell.cell_contents, cell)
            except ValueError:
                raise _Unknown("a variable that is not set yet") from None
        module = function.__globals__.get("__name__", "")
        if internals.is_stateless(module):
            self.may_differentiate |= internals.differentiates(module)
            return
        code, names = _read(function.__code__), function.__globals__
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
        self._pending += (function.__defaults__, function.__kwdefaults__)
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

    def _class(self, kind: type, *, made: bool) -> None:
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
        tests = (t.format(*(f"v{id(x)}" for x in each)) for t, each in self._tests.values())
        source = (
            f"def holds():\n    try:\n        return {' and '.join(['True', *tests])}\n"
            "    except (LookupError, ValueError, AttributeError):\n        return False"
        )
        namespace = {f"v{key}": thing for key, thing in things.items()}
        exec(compile(source, "<frozen gradgrad>", "exec"), namespace)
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
