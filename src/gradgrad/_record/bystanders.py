"""Calls that have nothing to do with waiting work, and run at once without further thought.

They load a batch, count, or average the weights. Most loops make many of them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradgrad._effects.calls import DIFFERENTIATES, spellings
from gradgrad._record.recorder import may_start
from gradgrad._record.templates import LITERALS
from gradgrad._torch.interception import without_function_modes

_SIMPLE = frozenset({int, float, slice, torch.Size, *LITERALS})
_CUTS = frozenset({*spellings("detach"), Tensor.data.__get__})  # type: ignore[attr-defined]
_NEVER = DIFFERENTIATES | {Tensor.data.__set__}  # type: ignore[attr-defined]


def bystanders(func: Any, args: Any, kwargs: Any, classes: set[type]) -> list[Tensor] | None:
    """The tensors of such a call, or else `None`. `classes` are those of real tensors."""
    found: list[Tensor] = []
    if not _add(args, found, classes) or (kwargs and not _add(kwargs.values(), found, classes)):
        return None
    with without_function_modes():
        for x in found:
            if x.requires_grad and func not in _CUTS and may_start(func):
                return None
    return None if func in _NEVER else found


def _add(items: Iterable[Any], found: list[Tensor], classes: set[type]) -> bool:
    """`False` if one of `items` is a placeholder, or anything else that is out of the ordinary."""
    for item in items:
        kind = type(item)
        if kind in classes:
            found.append(item)
        elif kind is tuple or kind is list:
            if not _add(item, found, classes):
                return False
        elif kind not in _SIMPLE and kind.__module__ != "numpy":
            return False
    return True
