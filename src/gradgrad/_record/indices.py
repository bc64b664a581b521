"""Noted calls that take one entry of a tensor, as each turn of a Python loop over it does."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgrad._record import recording
from gradgrad._record.ops import Function, Pick, pick
from gradgrad._record.recording import Structure
from gradgrad._record.templates import filled

_SELECTS, _UNBINDS = (torch.select, Tensor.select), (torch.unbind, Tensor.unbind)

_firsts: WeakKeyDictionary[Structure, tuple[Structure | None, list[int]]] = WeakKeyDictionary()


class Entry(NamedTuple):
    """`source[key]`, where the key holds only integers, slices, `None` and an ellipsis."""

    source: int  # Its position in the structure.
    key: tuple[Any, ...]
    settings: tuple[Any, ...]


def entry_of(structure: Structure, position: int, numbers: Sequence[Sequence[Any]]) -> Entry | None:
    """What the call at `position` takes, if it is such a call. `numbers` are those of each call."""
    op, args = structure.calls[position]
    taken = None
    if type(op) is Pick:
        taken, position = op.index, args[0]
        op, args = structure.calls[position]
    if type(op) is not Function or len(args) != 1:
        return None
    if op.func not in (_UNBINDS if taken is not None else (Tensor.__getitem__, *_SELECTS)):
        return None
    *given, kwargs = filled(op.template, [None], numbers[position])
    if op.func is Tensor.__getitem__:
        index = basic_index(given[1])
    else:
        named = dict(zip(("input", "dim", "index"), given, strict=False)) | kwargs
        axis, at = named.get("dim", 0), named.get("index", taken)
        whole = (slice(None),) * (axis if axis >= 0 else -1 - axis)
        index = (*whole, at) if axis >= 0 else (..., at, *whole)
    return None if index is None else Entry(args[0], index, op.settings)


def basic_index(index: Any) -> tuple[Any, ...] | None:
    items = index if type(index) is tuple else (index,)
    is_basic = all(type(item) in (int, slice) or item is None or item is ... for item in items)
    return items if is_basic else None


def numbers_by_call(structure: Structure, numbers: Sequence[Any]) -> list[Sequence[Any]]:
    found, start = [], structure.sizes
    for op, _ in structure.calls:
        found.append(numbers[start : start + len(op.scalars)])
        start += len(op.scalars)
    return found


def at_first_entries(structure: Structure, numbers: Sequence[Any]) -> tuple[Structure, list[Any]]:
    """The same calls, but each takes entry 0. All their results and gradients keep their layouts.

    So one probe serves for the gradient calls of a whole Python loop.
    """
    if structure not in _firsts:
        _firsts[structure] = _first_entries(structure)
    first, indices = _firsts[structure]
    numbers = list(numbers)
    for place in indices:
        numbers[place] = 0
    return first or structure, numbers


def _first_entries(structure: Structure) -> tuple[Structure | None, list[int]]:
    """The structure with other picks, if it needs any, and which of its numbers are indices."""
    key: list[Any] = []
    indices: list[int] = []
    places, has_picks = numbers_by_call(structure, range(len(structure.scalars))), False
    for position, (op, args) in enumerate(structure.calls):
        if type(op) is Pick and getattr(structure.calls[args[0]][0], "func", None) in _UNBINDS:
            op, has_picks = pick(0, op.is_view), has_picks or op.index != 0
        elif type(op) is Function and op.func is Tensor.__getitem__:
            # With its place for each number, the key tells where its integers are.
            entry = entry_of(structure, position, places)
            indices += [item for item in entry.key if type(item) is int] if entry else []
        elif type(op) is Function and op.func in _SELECTS and op.template[-1] == (dict, ()):
            indices += places[position][1:]
        key += [op, *args]
    return recording.structure(tuple(key), structure.forms) if has_picks else None, indices
