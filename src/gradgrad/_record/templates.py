"""Arguments and results, taken apart into tensors, numbers, and a hashable template of the rest."""

import enum
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

TENSOR, INT, FLOAT, SLICE = (object() for _ in range(4))

LITERALS = {
    *(bool, str, complex, range, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
}
SEQUENCES = {tuple, list, torch.Size}


class Constant:
    """A value that belongs to the template. One that cannot be hashed is equal only to itself."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any, *, by_identity: bool = False) -> None:
        self.value, self._key = value, id(value) if by_identity else (type(value), value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self._key == other._key


class Parts:
    """`items`, taken apart. `foreign` tells whether one was an object that could hide state."""

    __slots__ = ("foreign", "numbers", "template", "tensors")

    def __init__(self, items: Iterable[Any]) -> None:
        self.template: list[Any] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.foreign = False
        self.add(items)

    def add(self, items: Iterable[Any]) -> None:
        template = self.template
        for item in items:
            kind = type(item)
            if kind is int or kind is float:
                template.append(INT if kind is int else FLOAT)
                self.numbers.append(item)
            elif kind in LITERALS or kind is Constant:
                template.append(item)
            elif isinstance(item, Tensor):
                template.append(TENSOR)
                self.tensors.append(item)
            elif kind is dict or kind is OrderedDict:
                template.append((kind, tuple(item)))
                if item:
                    self.add(item.values())
            elif kind in SEQUENCES or _is_record(item):
                template.append((kind, len(item)))
                self.add(item)
            elif kind is slice:
                template.append(SLICE)
                self.add((item.start, item.stop, item.step))
            elif kind is torch.SymInt:
                template.append(INT)
                self.numbers.append(item)
            elif isinstance(item, enum.Enum):
                template.append(Constant(item))
            elif isinstance(item, Real):
                self.add([int(item) if isinstance(item, Integral) else float(item)])
            else:
                self.foreign = True
                template.append(Constant(item, by_identity=True))


def _is_record(item: Any) -> bool:
    return isinstance(item, tuple) and (hasattr(item, "_fields") or hasattr(item, "n_fields"))


def filled(template: Sequence[Any], tensors: Iterable[Any], numbers: Iterable[Any]) -> list[Any]:
    """The items that `Parts` took apart, around other tensors and numbers."""
    tokens, rest = iter(template), (iter(tensors), iter(numbers))
    return [_item(token, tokens, *rest) for token in tokens]


def _item(token: Any, tokens: Iterator[Any], tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if token is TENSOR:
        return next(tensors)
    if token is INT or token is FLOAT:
        return next(numbers)
    if token is SLICE:
        return slice(*(_item(next(tokens), tokens, tensors, numbers) for _ in range(3)))
    if type(token) is not tuple:
        return token.value if type(token) is Constant else token
    kind, keys = token
    count = keys if type(keys) is int else len(keys)
    items = [_item(next(tokens), tokens, tensors, numbers) for _ in range(count)]
    if type(keys) is not int:
        return kind(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
