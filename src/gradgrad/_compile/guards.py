"""All that a trace has assumed, as one straight-line function of the arguments."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from gradgrad._backend.source import Source
from gradgrad._ir.location import Location, is_user_file
from gradgrad._torch.internals import MODULE_HOOKS, MODULE_TABLES
from gradgrad._torch.standins import StandIn
from gradgrad._trace import places
from gradgrad._trace.places import MISSING
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.run import Run
from gradgrad._trace.state import CONTAINERS, LINKS, Known, Read, is_value, same_value
from gradgrad._trace.structures import is_record

_UNPACK = "Pass the tensor as an argument of its own."
_NOWHERE = Location("<unknown>", 0)
_ALWAYS_DICTS = ("__dict__", *MODULE_HOOKS, *MODULE_TABLES)


class Cause(NamedTuple):
    """What a line of a guard checks."""

    label: str
    where: Location = _NOWHERE
    kind: str = "value"  # Or "number", "shape", "few rows" or "tensor".


class Guard:
    """`check((args, kwargs))` gives `(inputs, sizes)`, or the number of the line that failed."""

    def __init__(self, run: Run, inputs: Sequence[Any], ignored: Sequence[Read] = ()) -> None:
        writer = _Writer(run)
        skipped = set(map(id, ignored))
        for read in run.state.reads:
            if id(read) not in skipped:
                writer.read(read)
        self.check: Callable[[Any], Any] = writer.finish(inputs)
        self.causes = writer.causes


class _Writer:
    def __init__(self, run: Run) -> None:
        self._run, self._sizes = run, run.recorder.shapes.sizes
        self._source = Source({})
        self._source.lines = ["try:"]
        self._constant = self._source.name_of
        self._names: dict[int, str] = {id(run.arguments): "arguments"}
        self._originals = dict(zip(map(id, run.placeholders), run.originals, strict=True))
        self._found = Counter(id(read.value) for read in run.state.reads)
        self._distinct: dict[type, list[str]] = {}
        self._symbols: dict[sympy.Symbol, Cause] = {}
        self._derived: list[tuple[str, Any, Cause]] = []
        self.causes: dict[int, Cause] = {}

    def _line(self, line: str, cause: Cause) -> None:
        self._source.lines.append(f"    {line}")
        self.causes[len(self._source.lines) + 1] = cause  # The first line is the `def`.

    def _fail_if(self, condition: str, cause: Cause) -> None:
        self._line(f"if {condition}: return {len(self._source.lines) + 2}", cause)

    def _name(self, known: Known) -> str | None:
        if id(known.thing) not in self._names and known.pinned:
            self._bind(known, self._constant(known.thing), Cause(known.label))
        return self._names.get(id(known.thing))

    def read(self, read: Read) -> None:
        owner, value = self._name(read.owner), read.value
        if owner is None or read.place is places.DRAWS or _never_changes(read):
            return
        where = read.where if is_user_file(read.where.file) else _NOWHERE
        cause = Cause(read.label, where, "number" if type(value) in (int, float) else "value")
        found, constant = self._spelled(owner, read), self._constant
        if value is MISSING and read.place is places.ITEM:
            self._fail_if(f"{self._key(read.key)} in {owner}", cause)
        elif value is MISSING and read.place is places.INHERITED and not _has(read):
            self._fail_if(f"hasattr({owner}, {read.key!r})", cause)
        elif read.place is places.KEYS and not value:
            self._fail_if(owner, cause)
        elif read.place.by_value:
            self._fail_if(f"{found} != {self._source.text(value)}", cause._replace(kind="value"))
        elif value is None or value is MISSING or type(value) is bool:
            self._fail_if(f"{found} is not {self._source.text(value)}", cause)
        elif is_value(value) or type(value).__name__ == "builtin_function_or_method":
            same = f"{constant(same_value)}(value, {constant(value)})"
            self._fail_if(f"(value := {found}) is not {constant(value)} and not {same}", cause)
        elif id(value) in self._names:
            self._fail_if(f"{found} is not {self._names[id(value)]}", cause)
        elif read.key == "__dict__" and isinstance(read.owner.thing, ModuleType):
            self._names[id(value)] = constant(value)
        elif (
            _only_is_empty(self._run.state.known[id(value)], self._found)
            and read.key in _ALWAYS_DICTS
        ):
            self._fail_if(found, cause)
        elif _is_pinned(known := self._run.state.known[id(value)]):
            self._fail_if(f"{found} is not {constant(value)}", cause)
            self._bind(known, constant(value), cause)
        else:
            name = f"v{len(self._names)}"
            self._line(f"{name} = {found}", cause)
            if type(read.key) is str and read.key in _ALWAYS_DICTS:
                self._names[id(value)] = name
            else:
                self._bind(known, name, cause)

    def _spelled(self, owner: str, read: Read) -> str:
        """Source for the read: the plain spelling if that has been seen to give the same."""
        place, thing, key = read.place, read.owner.thing, read.key
        named = place in (places.ATTRIBUTE, places.INHERITED)
        if read.value is MISSING or not place.source:
            plain = False
        elif place is places.INHERITED:
            plain = type(read.value) is FunctionType or not hasattr(type(read.value), "__get__")
        elif place is places.ATTRIBUTE:
            plain = type(type(thing).__getattribute__) is not FunctionType
        else:
            plain = place is not places.ITEM or not (
                hasattr(type(thing), "__missing__") or type(type(thing).__getitem__) is FunctionType
            )
        if plain and (not named or key.isidentifier()):
            return place.source.format(owner, key if named else self._key(key))
        return f"{self._constant(place.read)}({owner}, {self._key(key)})"

    def _key(self, key: Any) -> str:
        return repr(key) if type(key) in (str, int) else self._constant(key)

    def _bind(self, known: Known, name: str, cause: Cause) -> None:
        thing, kind = known.thing, type(known.thing)
        self._names[id(thing)] = name
        if isinstance(thing, Tensor):
            self._tensor(thing, name, cause)
        elif kind is FunctionType and not _is_pinned(known):
            self._fail_if(f"{name}.__code__ is not {self._constant(thing.__code__)}", cause)
        elif not _is_pinned(known) or (known.reads and _may_change_class(thing)):
            self._fail_if(f"type({name}) is not {self._constant(kind)}", cause)
            if not _is_pinned(known) and not isinstance(thing, (*CONTAINERS, *LINKS)):
                self._distinct.setdefault(kind, []).append(name)

    def _tensor(self, tensor: Tensor, name: str, cause: Cause) -> None:
        real, constant = self._originals.get(id(tensor), tensor), self._constant
        self._distinct.setdefault(Tensor, []).append(name)
        tests = [
            f"type({name}) is not {constant(type(real))}",
            f"{name}.dtype is not {constant(real.dtype)}",
            f"{'not ' * real.requires_grad}{name}.requires_grad",
            f"not {name}.is_cpu" if real.is_cpu else f"{name}.device != {constant(real.device)}",
        ]
        if type(real) is not torch.nn.Parameter:
            tests.append(f"{name}.layout is not {constant(real.layout)}")
        self._fail_if(" or ".join(tests), cause._replace(kind="tensor"))
        cause = cause._replace(kind="shape")
        if type(tensor) is not StandIn or tensor is real:
            if not (torch.nn.parameter.is_lazy(real) or real.is_nested):
                self._fail_if(f"{name}.shape != {tuple(real.shape)}", cause)
            return
        axes = [f"{name}_{axis}" for axis in range(real.dim())]
        self._line(f"[{', '.join(axes)}] = {name}.shape", cause)
        traced = self._run.values[[*self._originals].index(id(tensor))].shape
        for axis, size in zip(axes, traced, strict=True):
            size = size if type(size) is int else self._sizes.resolved(size)
            if isinstance(size, sympy.Symbol) and size not in self._symbols:
                self._symbols[size] = cause
                self._fail_if(f"({size} := {axis}) < 2", cause._replace(kind="few rows"))
            elif type(size) is int and size < 2:
                self._fail_if(f"{axis} != {size}", cause._replace(kind="few rows"))
            else:
                self._derived.append((axis, size, cause))
        if hasattr(tensor, "sequences"):
            self._fail_if(f"{name}[0] != {tensor.sequences}", cause)

    def finish(self, inputs: Sequence[Any]) -> Callable[[Any], Any]:
        state, source = self._run.state, self._source
        for tensor in inputs:
            if id(tensor) not in self._names and type(tensor) is StandIn:
                raise Untraceable("takes a tensor inside an object that hides it", _UNPACK)
            if id(tensor) not in self._names:
                self._bind(Known(tensor, "a tensor"), self._constant(tensor), Cause("a tensor"))
        for known in state.known.values():
            if isinstance(known.thing, Tensor):
                self._name(known)
        for axis, size, cause in self._derived:
            self._fail_if(f"{axis} != {source.text(size)}", cause)
        for condition in self._sizes.conditions():
            symbols: set[Any] = getattr(condition, "free_symbols", set())
            if symbols <= self._symbols.keys():
                cause = self._symbols[next(iter(symbols))] if symbols else Cause("a size")
                self._fail_if(f"not {source.text(condition)}", cause)
        for known in state.known.values():
            if type(known.thing) in self._distinct and _is_pinned(known):
                names, name = self._distinct[type(known.thing)], self._constant(known.thing)
                names += [] if name in names else [name]
        for names in self._distinct.values():
            if len(names) > 1:
                ids = ", ".join(f"id({name})" for name in names)
                self._fail_if(f"len({{{ids}}}) != {len(names)}", Cause("which objects are one"))
        found = ", ".join(self._names[id(tensor)] for tensor in inputs)
        sizes = source.text([s for s in self._sizes.symbols if s in self._symbols])
        self._line(f"return [{found}], (*{sizes},)", Cause(""))
        line = f"{self._constant(sys.exc_info)}()[2].tb_lineno"
        source.lines += ["except Exception:", f"    return {line}"]
        return source.function("arguments")


def _is_pinned(known: Known) -> bool:
    """Whether only this very object will do. Otherwise one of its type and contents will."""
    thing, kind = known.thing, type(known.thing)
    if known.pinned:
        return True
    if isinstance(thing, (Tensor, *CONTAINERS)) or kind in (MethodType, *LINKS):
        return kind in (property, staticmethod, classmethod)
    if kind is FunctionType:
        return "<" not in thing.__qualname__ or not (known.whole or known.argument)
    if any(read.place is places.CONTENTS for read in known.reads.values()):
        return False
    constructor: object = kind.__new__
    in_python = constructor is object.__new__ or is_record(thing)
    return not (in_python and known.reads and (known.argument or is_record(thing)))


def _has(read: Read) -> bool:
    return hasattr(read.owner.thing, read.key)


def _only_is_empty(known: Known, found: Counter[int]) -> bool:
    """Whether all that matters about a table is that it is empty, so that it needs no name."""
    empty = [read.place is places.KEYS and not read.value for read in known.reads.values()]
    return empty == [True] and not known.pinned and found[id(known.thing)] == 1


def _may_change_class(thing: Any) -> bool:
    return not isinstance(thing, (type, FunctionType, ModuleType, *CONTAINERS))


def _never_changes(read: Read) -> bool:
    """Whether the read finds a plain value in a pinned object that nothing can write to."""
    fixed = type(read.owner.thing) in (tuple, property, staticmethod, classmethod)
    return fixed and _is_pinned(read.owner) and is_value(read.value)
