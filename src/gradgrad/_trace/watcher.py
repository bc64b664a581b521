"""Follows a function through Python, to learn what state it reads and whether it changes any.

As each frame starts, all that its code may read is noted in a `State`. So there is a record of
every place from before the code could write to it: enough to guard a trace, and to undo the run.
"""

import gc
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

from torch import Generator, Tensor, nn
from torch.jit import ScriptModule

from gradgrad._autodiff.registry import TWINS
from gradgrad._ir.location import Location, is_user_file
from gradgrad._torch.hooks import GLOBAL_HOOKS
from gradgrad._torch.internals import (
    MODULE_BIRTHS,
    MODULE_CALL,
    MODULE_HOOKS,
    MODULE_PLUMBING,
    MODULE_TABLES,
    is_torch_file,
    is_trusted,
)
from gradgrad._torch.parallel import is_replicated
from gradgrad._torch.pytree import is_registered
from gradgrad._trace import effects, places
from gradgrad._trace.accesses import Accesses, Chain, accesses
from gradgrad._trace.places import MISSING, SEQUENCES
from gradgrad._trace.recorder import Recorder
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.state import (
    CONTAINERS,
    MAPPINGS,
    PLAIN_CONTAINERS,
    REFERENCES,
    Read,
    State,
    is_value,
    own_attributes,
)

_ASIDE = {
    *("importlib", "_frozen_importlib", "warnings", "_py_warnings", "traceback", "linecache"),
    *("inspect", "typing", "abc", "enum", "re", "sympy", "mpmath"),
}


@dataclass
class _Scope:
    """One piece of code, and the objects to which its loose attribute names have been applied."""

    file: str
    accesses: Accesses
    loose: dict[str, int]
    released: dict[int, Any] = field(default_factory=dict)
    followed: set[Any] = field(default_factory=set)


class Watcher:
    """`with Watcher(fn) as watcher: fn()`. Printing, clocks and the like raise `Untraceable`.

    Afterwards `watcher.effects()` has what the run did that a replay would not, and
    `watcher.state.undo()` takes its writes back.
    """

    follows_user_code = True

    def __init__(self, fn: Any, recorder: Recorder | None = None) -> None:
        self.state = State()
        self._recorder = recorder
        self._new_modules: dict[int, Any] = {}
        self._scopes: dict[CodeType, _Scope | None] = dict.fromkeys(MODULE_PLUMBING)
        self._nested: set[CodeType] = set()
        self._paused_in: FrameType | None = None
        self._hooks: list[Any] = []
        self.state.pin(fn, getattr(fn, "__name__", None) or type(fn).__name__)
        for twin in TWINS.values():
            if not str(getattr(getattr(twin, "func", twin), "__module__", "")).startswith(
                "gradgrad."
            ):
                self.state.pin(twin, "a registered twin")
        # Operators add global hooks for a while, perhaps before any module has been called.
        for hooks in GLOBAL_HOOKS:
            self.state.pin(hooks, "the global module hooks")
            self.state.entries(hooks)

    def __enter__(self) -> "Watcher":
        self._hooks.append(sys.getprofile())
        sys.setprofile(self)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: TracebackType | None) -> None:
        hook = self._hooks.pop()
        if sys.getprofile() is not self and error is None and not self.state.refusals:
            self.state.refusals.append(Untraceable("sets a profile hook"))
        # A profiler written in C cannot be handed back, only started again.
        sys.setprofile(hook if callable(hook) else None)
        if hasattr(hook, "enable") and not callable(hook):
            hook.enable()

    def effects(self) -> list[Untraceable]:
        return [*self.state.refusals, *map(described, self.state.changes())]

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._paused_in is not None:
            if event == "return" and frame is self._paused_in:
                self._paused_in = None
        elif event == "call":
            if self._scopes.get(frame.f_code, MISSING) is not None:
                self._enter(frame)
            elif frame.f_code is MODULE_CALL:
                self._enter_module(frame.f_locals["self"])
        elif event == "return":
            if frame.f_back and (scope := self._scopes.get(frame.f_back.f_code)):
                self._release(scope, argument)
        elif event == "c_call":
            if type(getattr(argument, "__self__", None)) is Generator:
                self._stop(effects.of_generator(argument, self._recorder))
            elif self._scopes.get(frame.f_code) and not self._serves_a_library(frame):
                self._stop(effects.of_data_access(argument, self._recorder))
                self._stop(effects.of_builtin(argument))

    def _stop(self, refusal: Untraceable | None) -> None:
        if refusal is not None:
            self.state.refusals.append(refusal)
            raise refusal

    def _scope(self, code: CodeType) -> _Scope | None:
        if code not in self._scopes:
            self._scopes[code] = None
            if not is_trusted(code.co_filename):
                found = accesses(code)
                self._scopes[code] = _Scope(code.co_filename, found, dict(found.loose))
                self._nested.update(c for c in code.co_consts if type(c) is CodeType)
        return self._scopes[code]

    def _enter(self, frame: FrameType) -> None:
        code, state = frame.f_code, self.state
        scope = None if (is_aside := _is_aside(frame)) else self._scope(code)
        if scope is None or self._serves_a_library(frame):
            # PyTorch's own log may end in the user's handlers.
            if is_aside or frame.f_globals.get("__name__") == "logging":
                self._paused_in = frame
            return
        self._stop(effects.of_frame(frame))
        variables = frame.f_locals
        state.where = Location(scope.file, code.co_firstlineno)
        if code in MODULE_BIRTHS:
            self._new_modules[id(variables["self"])] = variables["self"]
        if code.co_argcount:
            self._find_method(variables.get(code.co_varnames[0]), code)
        self._read_functions(scope, code)
        if is_user_file(scope.file) or is_torch_file(scope.file):
            self._follow_globals(scope, frame.f_globals)
        for chain, line in scope.accesses.chains.items():
            if chain.scope == "local" and not _is_leaf(root := variables.get(chain.name)):
                state.where = Location(scope.file, line)
                self._follow(scope, root, chain, variables)
        if state.refusals:
            raise state.refusals[0]

    def _enter_module(self, module: Any) -> None:
        self.state.where = Location("<unknown>", 0)
        if id(module) not in self.state.known and id(module) not in self._new_modules:
            self.state.pin(module, type(module).__name__)
        if isinstance(module, ScriptModule):
            self.state.read(module, places.SCRIPTED)
        self._stop(effects.of_module(module))
        if is_replicated(module):
            # Each replay speaks to this very wrapper. Its patched `forward` only calls the module.
            self.state.pin(module, type(module).__name__)
        self.state.attribute(module, "module" if is_replicated(module) else "forward")
        for name in MODULE_HOOKS:
            self.state.entries(self.state.attribute(module, name))

    def _serves_a_library(self, frame: FrameType) -> bool:
        """Whether this is the standard library, at work for code that is not followed."""
        file, caller = frame.f_code.co_filename, frame.f_back
        if is_user_file(file) or is_torch_file(file):
            return False
        if caller is None or not self._scopes.get(caller.f_code):
            return True
        return self._serves_a_library(caller)

    def _find_method(self, receiver: Any, code: CodeType) -> None:
        """Python finds special methods, and those of `super()`, with no name in the bytecode."""
        if code not in self.state.functions and not _is_leaf(receiver):
            for base in (receiver if isinstance(receiver, type) else type(receiver)).__mro__:
                if code.co_name in vars(base):
                    self.state.attribute(base, code.co_name)

    def _read_functions(self, scope: _Scope, code: CodeType) -> None:
        state = self.state
        hidden = code not in state.functions and code not in self._nested
        if hidden and set(code.co_freevars) - {"__class__"} and is_user_file(scope.file):
            # C code called it, so only the collector knows which closure this can be.
            state.functions[code] = []
            for function in gc.get_referrers(code):
                if type(function) is FunctionType:
                    state.pin(function, code.co_name)
        lines = {chain.name: line for chain, line in reversed(scope.accesses.chains.items())}
        for known in state.functions.get(code, ()):
            if not known.whole:
                known.whole, function = True, known.thing
                for index, name in enumerate(code.co_freevars):
                    state.where = Location(scope.file, lines.get(name, code.co_firstlineno))
                    if name != "__class__":
                        state.read(function, places.CELL, index, name)
                if is_user_file(scope.file):
                    state.read(function, places.ATTRIBUTE, "__code__")
                    for name in ("__defaults__", "__kwdefaults__"):
                        if getattr(function, name):
                            label = f"the defaults of {code.co_name}"
                            state.entries(state.read(function, places.ATTRIBUTE, name, label))

    def _follow_globals(self, scope: _Scope, names: dict[str, Any]) -> None:
        if id(names) in scope.followed:
            return
        scope.followed.add(id(names))
        state = self.state
        if id(names) not in state.known:
            state.pin(names, "")
        for chain, line in scope.accesses.chains.items():
            state.where = Location(scope.file, line)
            if chain.scope == "import":
                for name in {chain.name, chain.name.partition(".")[0]} & sys.modules.keys():
                    state.pin(sys.modules[name], name)
                    self._release(scope, sys.modules[name])
            elif chain.scope == "global" and not chain.name:
                self._stop(Untraceable("looks up variables by name", "", state.where))
            elif chain.scope == "global":
                builtin = chain.name not in names and hasattr(sys.modules["builtins"], chain.name)
                if not builtin or is_user_file(scope.file):
                    root = state.read(names, places.ITEM, chain.name, chain.name)
                    self._follow(scope, root, chain, None)

    def _follow(self, scope: _Scope, thing: Any, chain: Chain, variables: Any) -> None:
        state, steps = self.state, list(chain.steps)
        while steps and not is_value(thing):
            kind, key = steps[0]
            if kind == "named":
                name = variables.get(key) if variables else None
                kind, key = ("attribute", name) if isinstance(name, str) else ("any", None)
            if kind == "any":
                return self._release(scope, thing, every_attribute=True)
            if type(thing) is dict and key == "get" and steps[1:2] and steps[1][0] == "item":
                steps = steps[1:2]
                continue
            if kind == "item" and key is not None and _is_indexed_plainly(thing, key):
                found = state.item(thing, key)
            elif kind == "item" or isinstance(thing, CONTAINERS) or type(thing) in REFERENCES:
                break
            elif isinstance(thing, Tensor):
                if key not in own_attributes(thing):
                    return None
                found = state.attribute(thing, key)
            else:
                found = state.attribute(thing, key)
            if found is MISSING or (kind == "attribute" and _is_computed(thing, found)):
                if kind == "item":
                    break
                # What the rest applies to is known only once some frame has returned it.
                steps = steps[1:]
                thing = None
                break
            thing, steps = found, steps[1:]
        self._loosen(scope, [key for kind, key in steps if kind == "attribute"])
        return self._release(scope, thing, any(kind in ("any", "named") for kind, _ in steps))

    def _loosen(self, scope: _Scope, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in scope.loose]:
            scope.loose.update(dict.fromkeys(new, self.state.where.line))
            things, scope.released = list(scope.released.values()), {}
            self._release(scope, things)

    def release(self, thing: Any) -> None:
        """Code that is not followed may read anything in the containers of `thing`."""
        self._release(_Scope("<unknown>", Accesses(), {}), thing)

    def _release(self, scope: _Scope, first: Any, every_attribute: bool = False) -> None:
        """The code may do anything with `first` that its loose names allow."""
        state, pending, visited = self.state, [first], set()
        while pending:
            thing = pending.pop()
            if id(thing) in visited or _is_leaf(thing):
                continue
            visited.add(id(thing))
            every = every_attribute and thing is first
            if id(thing) in state.known:
                if id(thing) in scope.released and not every:
                    continue
                scope.released[id(thing)] = thing
            pending += state.entries(thing)
            kind = type(thing)
            if kind in PLAIN_CONTAINERS or kind.__module__.startswith("gradgrad."):
                continue
            if kind in REFERENCES:
                pending.append(state.read(thing, places.REFERENT))
            if kind is attrgetter:
                self._loosen(scope, ".".join(thing.__reduce__()[1]).split("."))
            if kind in (MethodType, FunctionType):
                pending += [
                    state.attribute(thing, n) for n in own_attributes(thing) if n in scope.loose
                ]
                continue
            if callable(thing) and not isinstance(thing, type):
                self._read_call(kind)
            if every or scope.accesses.any_attribute or is_registered(kind):
                pending += self._attributes(scope, thing, every)
            where = state.where
            for name, line in [*scope.loose.items()]:
                state.where = Location(scope.file, line)
                optional = name in scope.accesses.optional and not isinstance(thing, ModuleType)
                if not isinstance(thing, Tensor) or name in own_attributes(thing):
                    pending.append(state.attribute(thing, name, if_present=not optional))
            state.where = where

    def _read_call(self, kind: type) -> None:
        call = places.INHERITED.read(kind, "__call__")
        if type(call) is FunctionType and call.__code__ not in MODULE_PLUMBING:
            self.state.attribute(kind, "__call__")

    def _attributes(self, scope: _Scope, thing: Any, asked: bool) -> list[Any]:
        state = self.state
        if isinstance(thing, nn.Module) and is_torch_file(scope.file):
            # PyTorch computes the names of weights and layers, not of a user's counters.
            plain = [name for name, value in vars(thing).items() if isinstance(value, Tensor)]
            return [state.attribute(thing, name) for name in (*MODULE_TABLES, *plain)]
        if isinstance(thing, ModuleType) and not (asked and _is_users(thing)):
            return []
        if isinstance(thing, type | ModuleType):
            names = [name for name in vars(thing) if not name.startswith("__")] if asked else []
            return [state.attribute(thing, name) for name in names]
        slots = [name for base in type(thing).__mro__ for name in vars(base).get("__slots__", ())]
        return [state.attribute(thing, name) for name in ("__dict__", *slots)]


def described(change: Read) -> Untraceable:
    if change.place is places.DRAWS:
        return Untraceable(*effects.python_randomness(), change.where)
    return Untraceable(
        f"changes the Python variable `{change.label}`",
        "Do that outside the function, or keep the value in a tensor and update it in place.",
        change.where if change.where.line and is_user_file(change.where.file) else None,
    )


def _is_leaf(thing: Any) -> bool:
    if isinstance(thing, Tensor):
        return type(thing).__name__ == "StandIn" or not own_attributes(thing)
    return is_value(thing) or type(thing).__module__ == "torch"


def _is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    return is_user_file(file) and "-packages" not in file


def _is_indexed_plainly(thing: Any, key: Any) -> bool:
    if not isinstance(thing, MAPPINGS) and not (isinstance(thing, SEQUENCES) and type(key) is int):
        return False
    return type(type(thing).__getitem__) is not FunctionType


def _is_computed(owner: Any, found: Any) -> bool:
    """Whether `found` is a descriptor of the owner's class, which stands for some other value."""
    if isinstance(owner, ModuleType) or type(found) in (FunctionType, staticmethod, classmethod):
        return False
    return hasattr(type(found), "__get__") and not callable(found)


def _is_aside(frame: FrameType) -> bool:
    """Whether `frame` does what needs no repeating: an import, a warning, introspection."""
    name, module = frame.f_code.co_name, frame.f_globals.get("__name__") or ""
    collecting = any(getattr(call, "__code__", None) is frame.f_code for call in gc.callbacks)
    return (
        collecting
        or name == "__del__"
        or module.partition(".")[0] in _ASIDE
        or "namedtuple_" in module
    )
