"""The table from an ATen overload to the rule that lowers it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from gradgrad._backend.lower.arrays import Array
from gradgrad._backend.lower.builder import Builder
from gradgrad._ir.graph import Size


@dataclass(frozen=True)
class Result:
    """What the trace says of a node's results. A rule's own are cast and shaped to match."""

    builder: Builder
    shapes: list[tuple[Size, ...]]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.shapes[0]

    def full(self, value: Any) -> Array:
        return Array(self.builder, self.builder.number(value, self.dtype).expand(self.shape))


# A rule takes the result, then every argument of the schema in order, defaults filled in.
Rule = Callable[..., Array | list[Array]]
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}


def overloads(names: str) -> list[str]:
    """A bare name stands for its `default`, `Tensor` and `Scalar` overloads."""
    return [
        f"aten.{name}{overload}"
        for name in names.split()
        for overload in ([""] if "." in name else [".default", ".Tensor", ".Scalar"])
    ]


def lowers(names: str) -> Callable[[SomeRule], SomeRule]:
    def declare(rule: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(overloads(names), rule))
        return rule

    return declare
