"""The containers of arguments and results: pytrees, and plain records such as dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gradgrad._torch.pytree import is_registered, tree_flatten, tree_unflatten

Rebuild = Callable[[list[Any]], Any]


def is_record(thing: Any) -> bool:
    if isinstance(thing, type | nn.Module):
        return False
    return dataclasses.is_dataclass(thing) or isinstance(thing, SimpleNamespace | UserDict)


def taken_apart(thing: Any) -> tuple[list[Any], Rebuild] | None:
    """What `thing` holds, and how to make one like it that holds other things. Else `None`."""
    kind = type(thing)
    if kind is tuple or kind is list:
        return list(thing), kind
    if kind is dict:
        keys = list(thing)
        return list(thing.values()), lambda parts: dict(zip(keys, parts, strict=True))
    if isinstance(thing, Tensor):
        return None
    if is_registered(kind) or (isinstance(thing, tuple) and hasattr(kind, "_fields")):
        parts, spec = tree_flatten(thing, is_leaf=lambda part: part is not thing)
        return parts, lambda parts: tree_unflatten(parts, spec)
    if isinstance(thing, dict):
        keys = list(thing)
        return list(thing.values()), lambda parts: _copied(thing, kind.__setitem__, keys, parts)
    if is_record(thing):
        names = list(vars(thing) if hasattr(thing, "__dict__") else thing.__dataclass_fields__)
        parts = [object.__getattribute__(thing, name) for name in names]
        return parts, lambda parts: _copied(thing, object.__setattr__, names, parts)
    return None


def _copied(thing: Any, setter: Callable[..., None], keys: list[Any], parts: list[Any]) -> Any:
    other = copy.copy(thing)
    for key, part in zip(keys, parts, strict=True):
        setter(other, key, part)
    return other


def replaced(
    change: Callable[[Tensor], Tensor],
    thing: Any,
    done: dict[int, tuple[Any, Any]],
    kept: Collection[int] = (),
) -> Any:
    """`thing` with `change` applied to each tensor. What holds no changed tensor is not copied.

    `done` maps the `id` of each object that has been visited to that object and its replacement.
    A container whose `id` is in `kept` is left as it is.
    """
    if id(thing) not in done:
        done[id(thing)] = thing, thing
        if isinstance(thing, Tensor):
            done[id(thing)] = thing, change(thing)
        elif id(thing) not in kept and (apart := taken_apart(thing)) is not None:
            parts = [replaced(change, part, done, kept) for part in apart[0]]
            if any(new is not old for new, old in zip(parts, apart[0], strict=True)):
                done[id(thing)] = thing, apart[1](parts)
    return done[id(thing)][1]
