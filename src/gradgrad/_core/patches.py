"""Wrappers around the parts of PyTorch that no mode can see.

They are in place only while some thread is inside `higher_order()`, and each must pass through
the calls of threads that are not.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Wrap = Callable[[Any], Any]


class _Patch(NamedTuple):
    owner: type
    name: str
    wrap: Wrap


_PATCHES: list[_Patch] = []
_lock = threading.Lock()
_blocks: set[object] = set()
# What each owner held under each name, or None where it inherited it.
_originals: dict[_Patch, Any] = {}
# Each wrapper is kept with what it wraps, which another library may replace between blocks.
_wrappers: dict[_Patch, tuple[Any, Any]] = {}


def patch(owner: type | None, name: str, wrap: Wrap) -> None:
    """Replace an attribute of `owner` by `wrap(attribute)`, if this PyTorch has it."""
    if owner is not None and hasattr(owner, name):
        _PATCHES.append(_Patch(owner, name, wrap))


@contextmanager
def patched() -> Iterator[None]:
    block = object()
    try:
        with _lock:
            _blocks.add(block)
            for entry in _PATCHES:
                if entry not in _originals:
                    own = _originals[entry] = vars(entry.owner).get(entry.name)
                    setattr(entry.owner, entry.name, _wrapper(entry, own))
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _restore()


def _wrapper(entry: _Patch, own: Any) -> Any:
    original = own if own is not None else _inherited(entry.owner, entry.name)
    if entry not in _wrappers or _wrappers[entry][0] is not original:
        _wrappers[entry] = original, entry.wrap(original)
    return _wrappers[entry][1]


def _inherited(owner: type, name: str) -> Any:
    return next(vars(base)[name] for base in owner.__mro__ if name in vars(base))


def _restore() -> None:
    for (owner, name, _), original in _originals.items():
        if original is not None:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
    _originals.clear()
