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
                    owner, name, wrap = entry
                    _originals[entry] = vars(owner).get(name)
                    setattr(owner, name, wrap(_unbound(owner, name)))
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _restore()


def _unbound(owner: type, name: str) -> Any:
    """As `inspect.getattr_static`, which is too slow for every call of an operator."""
    return next(vars(base)[name] for base in owner.__mro__ if name in vars(base))


def _restore() -> None:
    for (owner, name, _), original in _originals.items():
        if original is not None:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
    _originals.clear()
