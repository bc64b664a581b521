"""Where this thread is: inside `higher_order()`, or a call of an operator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


class OutermostCall:
    """The outermost call of an operator or compiled function.

    It may evaluate a module any number of times, with gradients on, and not alike on every rank.
    So each distributed wrapper is prepared once for it, in the grad mode of its caller.
    """

    def __init__(self) -> None:
        self.trains = torch.is_grad_enabled()
        self.wrappers: list[Any] = []
        self.at_end = ExitStack()


class _Scope(threading.local):
    blocks = 0  # How many `higher_order()` blocks are open.
    call: OutermostCall | None = None
    eager = 0  # While this is positive, no call is noted.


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
def eagerly() -> Iterator[None]:
    """For code that needs real tensors, with real histories."""
    before = scope.eager
    try:
        scope.eager = before + 1
        yield
    finally:
        scope.eager = before


@contextmanager
def one_call(*, alone: bool = False) -> Iterator[OutermostCall]:
    """With `alone`, it is no part of a call that is already running."""
    outer = scope.call
    if outer is not None and not alone:
        yield outer
        return
    try:
        call = scope.call = OutermostCall()
        with call.at_end:
            yield call
    finally:
        scope.call = outer
