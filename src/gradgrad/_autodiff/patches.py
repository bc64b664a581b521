"""Wrappers around the parts of PyTorch that no mode can see.

They are in place only while some thread is inside a block that needs them, or while something
holds a lease on them. Each must pass through the calls that are none of its business.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Wrap = Callable[[Any], Any]

_lock = threading.RLock()


class _Patch(NamedTuple):
    owner: Any  # A class or a module.
    name: str
    wrap: Wrap


class _Lease:
    """While this is alive, its patches stay in place."""


class Patches:
    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._users: set[object] = set()
        # What each owner held under each name, or None where it inherited it; and the wrapper.
        self._placed: dict[_Patch, tuple[Any, weakref.ref[Any]]] = {}
        self._lease: Callable[[], _Lease | None] = lambda: None

    def add(self, owner: Any, name: str, wrap: Wrap) -> None:
        """Replace an attribute of `owner` by `wrap(attribute)`, if this PyTorch has it."""
        if owner is not None and hasattr(owner, name):
            self._patches.append(_Patch(owner, name, wrap))

    @contextmanager
    def applied(self) -> Iterator[None]:
        user = object()
        try:
            self._join(user)
            yield
        finally:
            self._leave(user)

    def lease(self) -> object:
        """The patches stay in place until the result is freed."""
        if (lease := self._lease()) is None:
            lease, user = _Lease(), object()
            weakref.finalize(lease, self._leave, user)
            self._join(user)
            self._lease = weakref.ref(lease)
        return lease

    def _join(self, user: object) -> None:
        with _lock:
            self._users.add(user)
            for entry in self._patches:
                # If a wrapper has been freed, another library has overwritten it.
                if entry not in self._placed or self._placed[entry][1]() is None:
                    owner, name, wrap = entry
                    wrapper = wrap(_unbound(owner, name))
                    self._placed[entry] = vars(owner).get(name), weakref.ref(_function(wrapper))
                    setattr(owner, name, wrapper)

    def _leave(self, user: object) -> None:
        with _lock:
            self._users.discard(user)
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        for entry, (original, wrapper) in reversed([*self._placed.items()]):
            held = vars(entry.owner).get(entry.name)
            is_ours = held is not None and _function(held) is wrapper()
            if is_ours and original is None:
                delattr(entry.owner, entry.name)
            elif is_ours:
                setattr(entry.owner, entry.name, original)
            # Otherwise another library has wrapped ours, which stays and passes calls through.
            if is_ours or held is original:
                del self._placed[entry]


def _function(attribute: Any) -> Any:
    """A library that wraps a class method keeps its function, and drops the descriptor."""
    return attribute.__func__ if type(attribute) in (classmethod, staticmethod) else attribute


def _unbound(owner: Any, name: str) -> Any:
    """As `inspect.getattr_static`, which is too slow for every call of an operator."""
    bases = getattr(owner, "__mro__", (owner,))
    return next(vars(base)[name] for base in bases if name in vars(base))


_for_twins = Patches()
patch, patched = _for_twins.add, _for_twins.applied
