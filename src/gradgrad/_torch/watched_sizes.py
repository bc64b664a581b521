"""Symbolic sizes that report each thing that a trace assumes about them, as it is assumed."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental import sym_node

from gradgrad._torch.symbolic import DECISIONS, CachingSymNode, Sizes

_RELATIONS = ("eq", "ne", "gt", "lt", "le", "ge")
# The Python files that lie between `n > 0` in somebody's code and the node that answers it.
_OPERATOR_FILES = (sym_node.__file__, torch.__file__)


class WatchedSizes(Sizes):
    """`assumed(condition)` is called for each new guard.

    PyTorch answers `n > 0` and `n == 1` with no guard, since it takes every size for 2 or more. So
    `compared(file, relation, left, right)` is called for each comparison in Python code.
    """

    def __init__(
        self,
        env: Any,
        assumed: Callable[[sympy.Basic], None],
        compared: Callable[[str, Callable[..., Any], Any, Any], None],
    ) -> None:
        super().__init__()
        self.env, self.assumed, self.compared = env, assumed, compared

    def unique(self, node: Any) -> CachingSymNode:
        found = super().unique(node)
        found.__class__ = _WatchedSymNode
        return found


class _WatchedSymNode(CachingSymNode):
    sizes: WatchedSizes


def _watch_decision(name: str) -> None:
    def decide(self: _WatchedSymNode, *args: Any) -> Any:
        guards = self.sizes.env.guards
        count = len(guards)
        answer = getattr(CachingSymNode, name)(self, *args)
        for guard in guards[count:]:
            self.sizes.assumed(guard.expr)
        return answer

    setattr(_WatchedSymNode, name, decide)


def _watch_relation(name: str) -> None:
    def compare(self: _WatchedSymNode, other: Any) -> Any:
        first = frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename in _OPERATOR_FILES:
            frame = frame.f_back
        # C++ calls a node directly, with none of those files in between.
        if frame is not first:
            relation = getattr(operator, name)
            self.sizes.compared(frame.f_code.co_filename, relation, self.expr, other.expr)
        return getattr(CachingSymNode, name)(self, other)

    setattr(_WatchedSymNode, name, compare)


for _name in (*DECISIONS, "guard_float"):
    _watch_decision(_name)
for _name in _RELATIONS:
    _watch_relation(_name)
