"""Wrappers around the parts of PyTorch that no mode can see.

They are in place only while some thread is inside a block that needs them, and each must pass
through the calls of threads that are not.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Wrap = Callable[[Any], Any]

_lock = threading.RLock()


class _Patch(NamedTuple):
    owner: Any  # A class or a module.
    name: str
    wrap: Wrap


class Patches:
    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._blocks: set[object] = set()
        # What each owner held under each name, or None where it inherited it; and the wrapper.
        self._placed: dict[_Patch, tuple[Any, Any]] = {}

    def add(self, owner: Any, name: str, wrap: Wrap) -> None:
        """Replace an attribute of `owner` by `wrap(attribute)`, if this PyTorch has it."""
        if owner is not None and hasattr(owner, name):
            self._patches.append(_Patch(owner, name, wrap))

    @contextmanager
    def applied(self) -> Iterator[None]:
        block = object()
        try:
            with _lock:
                self._blocks.add(block)
                for entry in self._patches:
                    if entry not in self._placed:
                        owner, name, wrap = entry
                        wrapper = wrap(_unbound(owner, name))
                        self._placed[entry] = vars(owner).get(name), wrapper
                        setattr(owner, name, wrapper)
            yield
        finally:
            with _lock:
                self._blocks.discard(block)
                if not self._blocks:
                    self._restore()

    def _restore(self) -> None:
        for entry, (original, wrapper) in reversed([*self._placed.items()]):
            held = vars(entry.owner).get(entry.name)
            if held is wrapper and original is None:
                delattr(entry.owner, entry.name)
            elif held is wrapper:
                setattr(entry.owner, entry.name, original)
            # Otherwise another library has wrapped ours, which stays and passes calls through.
            if held is wrapper or held is original:
                del self._placed[entry]


def _unbound(owner: Any, name: str) -> Any:
    """As `inspect.getattr_static`, which is too slow for every call of an operator."""
    bases = getattr(owner, "__mro__", (owner,))
    return next(vars(base)[name] for base in bases if name in vars(base))


_for_twins = Patches()
patch, patched = _for_twins.add, _for_twins.applied
