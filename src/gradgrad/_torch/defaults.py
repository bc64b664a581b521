"""The arguments of an ATen overload, with the defaults of its schema."""

from collections.abc import Sequence
from functools import cache
from typing import Any


@cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def schema_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument, in order."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(op)[len(args) :])]
