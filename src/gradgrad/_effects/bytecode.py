"""The names that a function's code spells, and whether it may write to what it reaches."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# With these, code reaches what it does not name.
_UNSAFE_OPCODES = ("IMPORT_NAME", "MATCH_CLASS", "LOAD_BUILD_CLASS", "LOAD_NAME")
_UNSAFE_NAMES = {"format", "format_map", "gi_frame", "tb_frame"}
_SAFE_DUNDERS = {"__init__", "__call__", "__name__", "__getitem__", "__len__", "__iter__"}
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "sort"}


class Spelled(NamedTuple):
    globals: frozenset[tuple[str, ...]]  # Each with the attributes that are read straight from it.
    attributes: frozenset[str]
    unsafe: str | None
    stores: bool  # To a global, or to an attribute of anything but its first argument.
    mutates: bool  # Possibly anything.


@lru_cache(4096)
def spelled_in(code: CodeType) -> Spelled:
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
    for inner in (spelled_in(c) for c in code.co_consts if type(c) is CodeType):
        names, attributes = names | inner.globals, attributes | inner.attributes
        unsafe, stores, mutates = (
            unsafe or inner.unsafe,
            stores | inner.stores,
            mutates | inner.mutates,
        )
    mutates |= stores or not _MUTATORS.isdisjoint(attributes)
    return Spelled(frozenset(names), frozenset(attributes), unsafe, stores, mutates)
