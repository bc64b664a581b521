"""The ops of a loop that must run step by step: those between its carries and their next values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from gradgrad._ir.graph import Node
from gradgrad._ir.primitives import Carry, Op

Unit = tuple[Op, ...]  # one op, or the cycle of a loop with its carries first


def find_cycles(users: Mapping[Op, list[Op]]) -> dict[Node, Unit]:
    loops: dict[Node, list[Op]] = defaultdict(list)
    for op in users:
        if isinstance(op, Carry):
            loops[op.loop].append(op)
    return {
        loop: _in_order(
            _reachable(carries, users.__getitem__) & _reachable(carries, lambda op: op.needs())
        )
        for loop, carries in loops.items()
    }


def _reachable(starts: Iterable[Op], neighbours: Callable[[Op], Iterable[Op]]) -> set[Op]:
    seen = set(starts)
    stack = list(seen)
    while stack:
        new = set(neighbours(stack.pop())) - seen
        seen |= new
        stack += new
    return seen


def _in_order(ops: set[Op]) -> Unit:
    """By rank, except that operands go first. Carries count as having none."""
    ordered: dict[Op, None] = {}
    stack = sorted(ops, key=lambda op: (not isinstance(op, Carry), op.rank), reverse=True)
    while stack:
        op = stack[-1]
        missing = [n for n in op.needs() if n in ops and n not in ordered]
        if missing and not isinstance(op, Carry):
            stack += missing
        else:
            ordered[stack.pop()] = None
    return tuple(ordered)
