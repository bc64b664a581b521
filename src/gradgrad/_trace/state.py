"""The Python objects from before a call that the call has looked at, and what it saw in them."""

import array
import gc
import io
import numbers
import re
import weakref
from collections import OrderedDict, defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradgrad._ir.location import Location
from gradgrad._torch.internals import MODULE_TABLES, is_trusted
from gradgrad._trace import places
from gradgrad._trace.places import MISSING, SEQUENCES, Place
from gradgrad._trace.refusal import Untraceable

MAPPINGS = (dict, MappingProxyType)
CONTAINERS = (*MAPPINGS, *SEQUENCES, set)
PLAIN_CONTAINERS = (*CONTAINERS, OrderedDict, defaultdict)
REFERENCES = (weakref.ref, ContextVar)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_VALUES = (str, bytes, range, frozenset, PurePath, torch.device, torch.Size, numbers.Number)
# What C code reads from these, when it calls them, no frame shows.
LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_FUNCTION_METHODS = ("forward", "backward", "setup_context", "jvp", "vmap")


def is_value(thing: Any) -> bool:
    """Whether `thing` cannot change, and any equal object of its type does as well."""
    kind = type(thing)
    if kind in (int, float, str, bool) or thing is None or thing is MISSING:
        return True
    return issubclass(kind, _VALUES) or (kind.__module__ == "numpy" and _has_base(kind, "generic"))


def _has_base(kind: type, name: str) -> bool:
    return any(base.__name__ == name for base in kind.__mro__)


def own_attributes(thing: Any) -> Any:
    own = places.ATTRIBUTE.read(thing, "__dict__")
    return {} if own is MISSING else own


@dataclass(eq=False, slots=True)
class Known:
    """An object from before the call. A pinned one was not, or not only, found through a read."""

    thing: Any
    label: str
    pinned: bool = False
    argument: bool = False
    reads: dict[Any, "Read"] = field(default_factory=dict)
    whole: bool = False


class Read(NamedTuple):
    owner: Known
    place: Place
    key: Any
    value: Any
    label: str
    where: Location

    def now(self) -> Any:
        return self.place.read(self.owner.thing, self.key)

    def has_changed(self) -> bool:
        now = self.now()
        return now is not self.value and not (
            now == self.value if self.place.by_value else same_value(now, self.value)
        )


def same_value(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is BuiltinMethodType:
        return bool(a == b)
    # Unlike `==`, `repr` knows that NaN is NaN, and that zeros have signs.
    return is_value(a) and (bool(a == b and a != 0) or repr(a) == repr(b))


class State:
    """Each place is read once, before the code that may read or write it has run."""

    def __init__(self) -> None:
        self.known: dict[int, Known] = {}
        self.reads: list[Read] = []
        self.functions: dict[CodeType, list[Known]] = {}
        self.refusals: list[Untraceable] = []
        self.where = Location("<unknown>", 0)

    def pin(self, thing: Any, label: str) -> None:
        """Take it that the code will find this very object."""
        if not is_value(thing):
            (self.known.get(id(thing)) or self.meet(thing, label, pinned=True)).pinned = True

    def read(self, owner: Any, place: Place, key: Any = None, label: str | None = None) -> Any:
        """What `owner` holds in `place`. It is noted if `owner` is from before the call."""
        known = self.known.get(id(owner))
        if known is None:
            return place.read(owner, key)
        if (seen := known.reads.get((place.read, key))) is not None:
            return seen.value
        value = place.read(owner, key)
        label = known.label if label is None else label
        read = known.reads[place.read, key] = Read(known, place, key, value, label, self.where)
        self.reads.append(read)
        if not place.by_value and id(value) not in self.known and not is_value(value):
            self.meet(value, label, argument=known.argument)
        return value

    def meet(
        self, thing: Any, label: str, *, pinned: bool = False, argument: bool = False
    ) -> Known:
        known = self.known[id(thing)] = Known(thing, label, pinned, argument)
        kind = type(thing)
        if issubclass(kind, Tensor):
            return known
        if kind is FunctionType and not is_trusted(thing.__code__.co_filename):
            self.functions.setdefault(thing.__code__, []).append(known)
        elif kind is FunctionType or kind.__module__.startswith("gradgrad."):
            self._pin_contents(known)
        elif kind in LINKS:
            for name in LINKS[kind]:
                bound = "self" if name == "__self__" else None
                self.entries(self.read(thing, places.ATTRIBUTE, name, bound), only=kind is partial)
        elif kind in REFERENCES:
            self.read(thing, places.REFERENT)
        elif issubclass(kind, type):
            if issubclass(thing, torch.autograd.Function):
                for name in _FUNCTION_METHODS:
                    self.read(thing, places.INHERITED, name, f"{thing.__name__}.{name}")
        elif (
            _has_base(kind, "ndarray")
            or _has_base(kind, "_CData")
            or kind in (bytearray, array.array)
        ):
            self.read(thing, places.CONTENTS)
        elif _has_base(kind, "RandomState") or hasattr(kind, "bit_generator"):
            self.read(thing, places.DRAWS)
        elif kind is BuiltinMethodType or kind.__name__ == "method":
            self._meet_receiver(getattr(thing, "__self__", None), label)
        elif issubclass(kind, _DICT_VIEWS):
            for viewed in gc.get_referents(thing):
                self._meet_receiver(viewed, label)
        elif hasattr(kind, "__next__") and not hasattr(kind, "fileno"):
            cure = "Call next() outside, and pass in what it gives."
            self.refusals.append(Untraceable(f"uses the iterator `{label}`", cure, self.where))
        return known

    def _meet_receiver(self, receiver: Any, label: str) -> None:
        if not isinstance(receiver, ModuleType | type | io.IOBase):
            self.pin(receiver, label)
            self.entries(receiver)

    def _pin_contents(self, known: Known) -> None:
        """The library's own objects do not change, but they hold the user's, which may."""
        thing, known.pinned = known.thing, True
        cells = range(len(getattr(thing, "__closure__", None) or ()))
        pending = [*(places.CELL.read(thing, i) for i in cells), *own_attributes(thing).values()]
        if isinstance(thing, partial):
            pending += [thing.func, thing.args, thing.keywords]
        seen = set()
        while pending:
            part = pending.pop()
            if id(part) not in seen:
                seen.add(id(part))
                if isinstance(part, CONTAINERS):
                    pending += part.values() if isinstance(part, MAPPINGS) else part
                elif part is not MISSING:
                    self.pin(part, getattr(part, "__name__", None) or type(part).__name__)

    def label(self, thing: Any) -> str:
        known = self.known.get(id(thing))
        return known.label if known else ""

    def item(self, container: Any, key: Any) -> Any:
        place = places.ITEM if isinstance(container, MAPPINGS) else places.INDEX
        label = f"{self.label(container)}[{key!r}]" if self.label(container) else str(key)
        return self.read(container, place, key, re.sub(r"\.__dict__\['(\w+)'\]$", r".\1", label))

    def entries(self, container: Any, only: bool = True) -> list[Any]:
        """All that `container` holds, if it is a container."""
        if not only or not isinstance(container, CONTAINERS) or is_value(container):
            return []
        if id(container) not in self.known:
            return list(container.values() if isinstance(container, MAPPINGS) else container)
        if isinstance(container, set):
            return list(self.read(container, places.MEMBERS))
        if isinstance(container, MAPPINGS):
            keys = self.read(container, places.KEYS)
            for key in keys:
                self.pin(key, self.label(container))
            return [*keys, *(self.item(container, key) for key in keys)]
        return [self.item(container, i) for i in range(self.read(container, places.LENGTH))]

    def attribute(self, thing: Any, name: str, *, if_present: bool = False) -> Any:
        """`thing.name`, found without running any code: a property is given, not called."""
        label = f"{self.label(thing) or type(thing).__name__}.{name}"
        if issubclass(type(thing), type):
            if name == "apply" and issubclass(thing, torch.autograd.Function):
                return MISSING  # `higher_order()` wraps it for the length of the trace.
            if if_present and places.INHERITED.read(thing, name) is MISSING:
                return MISSING
            return self._inherited(thing, name, label)
        own = places.ATTRIBUTE.read(thing, "__dict__")
        shared = places.INHERITED.read(type(thing), name)
        ours = type(thing).__module__.startswith("gradgrad.") and own is not MISSING
        if ours and shared is MISSING and name not in own and "__wrapped__" in own:
            return self.attribute(own["__wrapped__"], name, if_present=if_present)
        if type(shared) is MemberDescriptorType or name == "__dict__":
            return self.read(thing, places.ATTRIBUTE, name, label)
        if type(shared) is GetSetDescriptorType:
            return MISSING
        tables = []
        if own is not MISSING and isinstance(thing, nn.Module):
            tables = [table for table in MODULE_TABLES if name in own.get(table, ())]
        if if_present and shared is MISSING and not tables and (own is MISSING or name not in own):
            return MISSING
        if own is not MISSING and type(shared) is not property:
            self.read(thing, places.ATTRIBUTE, "__dict__", f"{self.label(thing)}.__dict__")
            if name in own or not tables:
                value = self.read(own, places.ITEM, name, label)
                if value is not MISSING or isinstance(thing, ModuleType):
                    return value
            if shared is MISSING and isinstance(thing, nn.Module):
                for table in tables or MODULE_TABLES:
                    entries = self.read(own, places.ITEM, table, f"{self.label(thing)}.{table}")
                    if entries is not MISSING and isinstance(entries, dict):
                        value = self.read(entries, places.ITEM, name, label)
                        if value is not MISSING:
                            return value
        return self._inherited(type(thing), name, label)

    def _inherited(self, kind: type, name: str, label: str) -> Any:
        if not kind.__flags__ & 1 << 9 or kind.__flags__ & 1 << 8:  # Written in C, or immutable.
            return MISSING
        if id(kind) not in self.known:
            self.pin(kind, kind.__name__)
        return self.read(kind, places.INHERITED, name, label)

    def changes(self) -> list[Read]:
        return [read for read in self.reads if read.has_changed()]

    def undo(self) -> None:
        """Put back what has changed: the lengths and keys of containers first."""
        for shapes in (True, False):
            for read in self.reads:
                if read.place.by_value is shapes and read.place.restore and read.has_changed():
                    read.place.restore(read.owner.thing, read.key, read.value)

    def tensors(self) -> list[Tensor]:
        return [known.thing for known in self.known.values() if isinstance(known.thing, Tensor)]
