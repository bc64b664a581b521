"""What a trace assumes about the sizes that are to stay free, and how an export keeps to it.

A graph holds only the branch that Python took. So each assumption either follows from what the user
declared, or is tested when the program runs, or stops the export with the line that made it.
"""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

import sympy
import torch

from gradgrad._backend.source import Source
from gradgrad._ir.location import Location, is_user_file, user_location


class Comparison(NamedTuple):
    """Somebody's Python evaluated `relation(left, right)` on sizes."""

    relation: Callable[..., Any]
    left: sympy.Expr
    right: sympy.Expr

    def outcome(self, sizes: Mapping[sympy.Symbol, Any]) -> bool:
        return bool(self.relation(self.left.subs(sizes), self.right.subs(sizes)))


class Assumptions:
    """The guards of a trace, and the comparisons that needed none, each with its first line."""

    def __init__(self) -> None:
        self.guards: dict[sympy.Basic, Location] = {}
        self._comparisons: dict[Comparison, Location] = {}

    def assume(self, condition: sympy.Basic) -> None:
        self.guards.setdefault(condition, user_location())

    def compare(self, file: str, relation: Callable[..., Any], left: Any, right: Any) -> None:
        if is_user_file(file):
            self._comparisons.setdefault(Comparison(relation, left, right), user_location())

    def require_guards(self, sizes: Mapping[sympy.Symbol, Any], count: int | None = None) -> None:
        """Tell `torch.export` of the first `count` guards, which it holds against the user's."""
        for condition in list(self.guards)[:count]:
            if condition.free_symbols <= sizes.keys():
                bool(evaluated(condition, sizes))

    def refuse_small(self, sizes: Mapping[sympy.Symbol, Any], traced: Mapping[Any, int]) -> None:
        """Add a test for each branch that a size of 0 or 1 could have sent the other way.

        The test is on tensors, because `torch.export` would fold one on sizes to `True`.
        """
        for comparison, where in self._comparisons.items():
            symbols = (comparison.left - comparison.right).free_symbols
            if not comparison.left.free_symbols | comparison.right.free_symbols <= sizes.keys():
                continue
            seen = comparison.outcome(traced)
            small = product(*([(s, 0), (s, 1), (s, traced[s])] for s in symbols))
            if any(comparison.outcome({**traced, **dict(each)}) != seen for each in small):
                sides = (evaluated(side, sizes) for side in (comparison.left, comparison.right))
                left, right = (torch.scalar_tensor(n, dtype=torch.float64) for n in sides)
                message = (
                    f"{where} compares sizes, and these give another answer than the ones that "
                    "were exported. Export the function again for them, with those sizes fixed."
                )
                torch.ops.aten._assert_async.msg(comparison.relation(left, right) == seen, message)


def evaluated(expression: Any, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    """`expression`, with `sizes` for its symbols. They may be numbers or PyTorch's symbols."""
    source = Source(dict.fromkeys(sizes, 0))
    source.lines.append(f"return {source.text(expression)}")
    return source.function("sizes")(list(sizes.values()))
