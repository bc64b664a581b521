"""Dead code: which nodes of a graph its results need."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from gradgrad._ir.graph import Loop, Node, Value


def needed(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    given: Iterable[Value] = (),
    effects: Iterable[Node] = (),
    narrowed: Callable[[Node, set[Value]], Node] | None = None,
) -> list[Node]:
    """Those of `nodes` that `outputs` and `effects` depend on, once `given` is known.

    `narrowed(node, wanted)` stands for a loop of whose results only some may be wanted.
    """
    known, forced = set(given), set(effects)
    wanted = set(outputs) - known
    # A size that depends on data is defined by the first node whose result has it.
    definers: dict[sympy.Basic, Node] = {}
    for node in nodes:
        if torch.Tag.dynamic_output_shape in getattr(node.op, "tags", ()):
            for symbol in _symbols([value.shape for value in node.results if value]):
                definers.setdefault(symbol, node)
    kept = []
    for node in reversed(nodes):
        if node in forced or not wanted.isdisjoint(node.results):
            if narrowed is not None and isinstance(node.op, Loop):
                node = narrowed(node, wanted)
            kept.append(node)
            wanted.update(value for value in node.reads() if value not in known)
            if definers:
                named = _symbols([node.args, [value.shape for value in node.results if value]])
                forced.update(definers[symbol] for symbol in named & definers.keys())
    return kept[::-1]


def _symbols(item: Any) -> set[sympy.Basic]:
    if isinstance(item, list | tuple):
        return set().union(*map(_symbols, item))
    return item.free_symbols if isinstance(item, sympy.Basic) else set()
