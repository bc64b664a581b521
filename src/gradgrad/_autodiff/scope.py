"""Where this thread is: inside `higher_order()`, a call of an operator, or a trace."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


class Call:
    """The outermost call of an operator or compiled function.

    It may evaluate a module any number of times, with gradients on, and not alike on every rank.
    So it speaks to each wrapper once, and in the grad mode of its caller.
    """

    def __init__(self, *, traced: bool) -> None:
        self.traced = traced
        self.trains = torch.is_grad_enabled()
        self.wrappers: list[Any] = []
        self.at_end = ExitStack()


class _Scope(threading.local):
    blocks = 0  # How many `higher_order()` blocks are open.
    call: Call | None = None


scope = _Scope()

BEFORE_BLOCK: list[Callable[[], None]] = []
"""What the rooms above this one do as a `higher_order()` block opens."""


@contextmanager
def one_block() -> Iterator[None]:
    """Enter this before `patched()`: a callback may add patches."""
    blocks = scope.blocks
    for prepare in BEFORE_BLOCK:
        prepare()
    try:
        scope.blocks = blocks + 1
        yield
    finally:
        scope.blocks = blocks


@contextmanager
def one_call(*, traced: bool = False) -> Iterator[Call]:
    """With `traced`, the wrappers that are met are only listed."""
    outer = scope.call
    if outer is not None and not traced:
        yield outer
        return
    try:
        call = scope.call = Call(traced=traced)
        with call.at_end:
            yield call
    finally:
        scope.call = outer
