"""What `higher_order()` and `compiling()` share: how a block opens, closes and decorates.

PyTorch keeps one stack of modes for each thread, but generators and asyncio tasks take turns on a
thread, so their blocks may end in any order. A block that pushed a mode therefore stays in force
until all the blocks that opened after it have ended too, since they may rely on that mode.
"""

import inspect
import threading
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from gradgrad._autodiff.graph_errors import ErrorTranslation
from gradgrad._torch.interception import function_mode_count

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(slots=True, eq=False)
class _OpenBlock:
    block: "Block | None"  # None once the block has ended, and only waits to be closed.
    context: AbstractContextManager[Any]
    has_mode: bool


class _Open(threading.local):
    def __init__(self) -> None:
        self.entries: list[_OpenBlock] = []


_open = _Open()


class Block:
    """A context manager and decorator. It may be entered again, and from several threads."""

    def _block(self) -> AbstractContextManager[Any]:
        """What one entry into the block does."""
        raise NotImplementedError

    def __enter__(self) -> Any:
        context, modes = self._block(), function_mode_count()
        context.__enter__()
        _open.entries.append(_OpenBlock(self, context, function_mode_count() > modes))

    def __exit__(self, *error: Any) -> None:
        __tracebackhide__ = True
        entries = _open.entries
        entry = next((entry for entry in reversed(entries) if entry.block is self), None)
        if entry is None:
            raise RuntimeError(
                "A block of gradgrad ends in another thread than it began in, and did not cover "
                "the code that ran there. Decorate the generator or coroutine with "
                "`@gg.higher_order()` or `@gg.compiling()`, in place of the `with` inside it."
            )
        if entry.has_mode and entry is not entries[-1]:
            entry.block = None
            (translation := ErrorTranslation()).__enter__()
            translation.__exit__(*error)
            return
        _close(entries, entry, error)

    def __call__(self, fn: Function) -> Function:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = fn(*args, **kwargs)
            cover = _COVERS.get(type(result))
            return result if cover is None else cover(self, lambda: result)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _resumed(self, lambda: fn(*args, **kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _awaited(self, lambda: fn(*args, **kwargs))

        # Frameworks ask which kind of function they are given, so the wrapper is of that kind.
        inside: Any = plain
        if inspect.isgeneratorfunction(fn):
            inside = generator
        elif inspect.iscoroutinefunction(fn):
            inside = coroutine
        elif inspect.isasyncgenfunction(fn):
            inside = _async_generator_function(self, fn)
        return cast(Function, wraps(fn)(inside))


def runs_later(fn: Any) -> bool:
    """Whether a call of `fn` only makes a generator or a coroutine, and runs none of its body."""
    tests = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(fn) for test in tests)


def _close(entries: list[_OpenBlock], entry: _OpenBlock, error: tuple[Any, ...]) -> None:
    """Close `entry`, and then the blocks that have ended and were only waiting for it."""
    __tracebackhide__ = True
    try:
        # It stays in the list meanwhile, since closing may open and close other blocks.
        entry.context.__exit__(*error)
    finally:
        entries.remove(entry)
        if entries and (last := entries[-1]).block is None:
            last.block = Block()
            _close(entries, last, (None, None, None))


def _resumed(block: Block, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """The generator that `start()` gives, with `block` open whenever it runs, and only then."""
    generator, sent = start(), None
    resume = generator.send
    while True:
        try:
            with block:
                given = resume(sent)
        except StopIteration as stop:
            return stop.value
        try:
            resume, sent = generator.send, (yield given)
        except BaseException as error:  # That includes the `GeneratorExit` of `close()`.
            resume, sent = generator.throw, error


@types.coroutine
def _awaitable(block: Block, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
    return (yield from _resumed(block, start))


async def _awaited(block: Block, start: Callable[[], Any]) -> Any:
    return await _awaitable(block, start)


def _async_generator_function(block: Block, fn: Callable[..., Any]) -> Callable[..., Any]:
    async def inside(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, sent = fn(*args, **kwargs), None
        resume = generator.asend
        while True:
            try:
                given = await _awaitable(block, lambda: resume(sent))  # noqa: B023
            except StopAsyncIteration:
                return
            try:
                resume, sent = generator.asend, (yield given)
            except BaseException as error:
                resume, sent = generator.athrow, error

    return inside


# A plain function may return one of these too, as when another decorator stands in between.
_COVERS: dict[type, Callable[[Block, Callable[[], Any]], Any]] = {
    types.GeneratorType: _resumed,
    types.CoroutineType: _awaited,
    types.AsyncGeneratorType: lambda block, start: _async_generator_function(block, start)(),
}
