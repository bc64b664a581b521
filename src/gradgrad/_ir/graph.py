"""The graph that the tracer writes and every back end reads.

A graph is functional: no node writes to an argument, and a view is a value like any other.
Sizes that may change between calls are sympy expressions over `Graph.sizes`, both in shapes and in
the arguments of nodes. A symbol that is not in `Graph.sizes` depends on data: it is the length of
an axis of the first result whose shape names it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch

from gradgrad._ir.location import Location, current_line

Size: TypeAlias = int | sympy.Expr


@dataclass(eq=False, slots=True)
class Value:
    """One tensor. `order` lists the axes from the largest traced stride to the smallest."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None = None  # None: row-major


@dataclass(eq=False, slots=True)
class Node:
    """`op(*args, **kwargs)`, where `op` is an ATen overload, a custom operator or a `Loop`.

    `results` has an entry for each returned tensor, lists flattened, and `None` for anything else.
    A node without results is there for its effect (a check), and always runs.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value | None, ...]
    where: Location | None = field(default_factory=current_line.get)  # Known only for a dump.

    def reads(self) -> list[Value]:
        return list(values_in((self.args, tuple(self.kwargs.values()))))


@dataclass(eq=False)
class Graph:
    """`sizes` gives each free symbol its traced value, in the order in which calls pass them."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    sizes: dict[sympy.Symbol, int] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)


@dataclass(eq=False, frozen=True)
class Loop:
    """The operator of a scan: `Node(loop, (carries, xs, invariants, length), {}, results)`.

    The body takes the carries, one slice of each of `xs` and the invariants, and gives the next
    carries and one slice of each `y`. The node gives the last carries and the stacked `ys`.
    With `reverse`, time runs from the last slice to the first; slice `t` of `ys` still belongs to
    slice `t` of `xs`. With `recompute`, only one step's intermediates may be alive at a time.
    The body's sizes are expressions over the outermost graph's symbols.
    """

    body: Graph
    reverse: bool = False
    recompute: bool = False


def is_random(node: Node) -> bool:
    """Whether `node` gives other values each time that it runs."""
    if isinstance(node.op, Loop):
        return any(map(is_random, node.op.body.nodes))
    return torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ())


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from values_in(item)


def map_values(change: Callable[[Value], Any], argument: Any) -> Any:
    """`argument`, with each value in it replaced by `change(value)`."""
    if isinstance(argument, Value):
        return change(argument)
    if isinstance(argument, list | tuple):
        items = [map_values(change, item) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {name: map_values(change, item) for name, item in argument.items()}
    return argument
