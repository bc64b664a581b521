"""What a piece of code may read or write, from its bytecode.

`self.options["nu"]` is a chain: a variable, then attributes and constant subscripts. An attribute
of anything else is loose, and may apply to any object that the code lets out of a chain. An opcode
that is not known here only ends a chain, so that more is watched, never less.
"""

import dis
import re
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

# "named" is an attribute whose name is in a variable; "any" one whose name is computed.
Step = tuple[Literal["attribute", "item", "named", "any"], Any]

_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_ALL_ATTRIBUTES = {"vars", "dir", "attrgetter", "__getattr__", "__getattribute__", "__reduce_ex__"}
_FORMATS_AN_ATTRIBUTE = re.compile(r"\{\w*\.\w")
_ATTRIBUTE_WRITES = {"STORE_ATTR", "DELETE_ATTR"}
_ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD"}
_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}


class Chain(NamedTuple):
    scope: Literal["global", "local", "import"]
    name: str
    steps: tuple[Step, ...]


@dataclass
class Accesses:
    chains: dict[Chain, int] = field(default_factory=dict)  # With the line of each.
    loose: dict[str, int] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # Names that matter even where they are absent.
    any_attribute: bool = False


class _Op(NamedTuple):
    name: str
    argument: Any
    line: int
    joins: bool  # Control also arrives here by a jump.


@lru_cache(maxsize=4096)
def accesses(code: CodeType) -> Accesses:
    ops, found = _ops(code), Accesses()
    rebound = {op.argument for op in ops if op.name == "rebind"}
    count = (
        code.co_argcount
        + code.co_kwonlyargcount
        + (code.co_flags >> 2 & 1)
        + (code.co_flags >> 3 & 1)
    )
    on_entry = {*code.co_varnames[:count], *code.co_freevars}
    fixed = on_entry - rebound
    for name in on_entry & rebound:
        found.chains[Chain("local", name, ())] = code.co_firstlineno
    if {"locals", "globals", "eval", "exec"} & {op.argument for op in ops if op.name in _GLOBALS}:
        found.any_attribute = True
        found.chains[Chain("global", "", ())] = code.co_firstlineno
    if any(op.name == "constant" and _FORMATS_AN_ATTRIBUTE.search(str(op.argument)) for op in ops):
        found.any_attribute = True
    at, by_name = 0, False
    while at < len(ops):
        op, at = ops[at], at + 1
        if op.name in _GLOBALS or (op.name == "variable" and op.argument in fixed):
            steps, at = _steps(ops, at)
            if by_name and not ops[at].joins:
                steps.append(_name_argument(ops[at:], fixed))
            elif by_name:
                found.any_attribute = True
            scope: Any = "local" if op.name == "variable" else "global"
            found.chains.setdefault(Chain(scope, op.argument, tuple(steps)), op.line)
            by_name = scope == "global" and op.argument in _BY_NAME
            names = {op.argument, *(key for kind, key in steps if kind == "attribute")}
            found.any_attribute |= not names.isdisjoint(_ALL_ATTRIBUTES)
            continue
        found.any_attribute |= by_name
        by_name = False
        if op.name == "IMPORT_NAME":
            found.chains.setdefault(Chain("import", op.argument, ()), op.line)
        elif op.name in (*_ATTRIBUTE_READS, *_ATTRIBUTE_WRITES, "IMPORT_FROM", "LOAD_SUPER_ATTR"):
            found.loose.setdefault(op.argument, op.line)
            found.any_attribute |= op.argument in _ALL_ATTRIBUTES
            if op.name in _ATTRIBUTE_WRITES:
                found.optional.add(op.argument)
        elif op.name in ("MATCH_CLASS", "MATCH_KEYS"):
            found.any_attribute = True
    return found


def _steps(ops: list[_Op], at: int) -> tuple[list[Step], int]:
    steps: list[Step] = []
    while not ops[at].joins:
        op, after = ops[at], ops[at + 1 : at + 3]
        gets = op.name in _ATTRIBUTE_READS and op.argument == "get" and after[0].name == "constant"
        if gets and _is_last_argument(ops[at + 1 :]):
            return [*steps, ("attribute", "get"), ("item", after[0].argument)], at + 2
        if op.name in _ATTRIBUTE_READS or op.name in _ATTRIBUTE_WRITES:
            steps.append(("attribute", op.argument))
            at += 1
            if op.name in _ATTRIBUTE_WRITES:
                break
        elif op.name == "constant" and after[0].name == "subscript" and not after[0].joins:
            steps.append(("item", op.argument))
            at += 2
        else:
            break
    return steps, at


def _name_argument(ops: list[_Op], fixed: set[str]) -> Step:
    """The second argument of `getattr` or its kin."""
    if _is_last_argument(ops):
        if ops[0].name == "constant" and isinstance(ops[0].argument, str):
            return "attribute", ops[0].argument
        if ops[0].name == "variable" and ops[0].argument in fixed:
            return "named", ops[0].argument
    return "any", None


def _is_last_argument(ops: list[_Op]) -> bool:
    """Whether `ops[0]` is a whole argument of a call, with at most one simple one after it."""
    rest = ops[2:3] if ops[1:] and ops[1].name in ("constant", "variable") else ops[1:2]
    calls = bool(rest) and rest[0].name in ("PRECALL", "CALL")
    return calls and not any(op.joins for op in ops[:3])


def _ops(code: CodeType) -> list[_Op]:
    """The instructions, with the spellings of different Python releases made one."""
    ops: list[_Op] = []
    joins = False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        joins |= instruction.is_jump_target
        if name in ("EXTENDED_ARG", "PUSH_NULL", "NOP"):
            continue
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        if "_FAST" in name or "_DEREF" in name:
            # Some instructions handle two variables.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = argument if isinstance(argument, tuple) else (argument,)
            parts = [
                ("variable" if verb == "LOAD" else "rebind", variable)
                for verb, variable in zip(verbs, names, strict=False)
            ]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(argument) in (int, str):
            parts = [("constant", argument)]
        elif name == "LOAD_CONST":
            parts = [("constant", None)]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            parts = [("subscript", None)]
        else:
            parts = [(name, argument)]
        for part in parts:
            ops.append(_Op(*part, line, joins))
            joins = False
    return [*ops, _Op("end", None, 0, True)]
