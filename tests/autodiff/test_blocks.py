"""Blocks in generators and asyncio tasks, which take turns on one thread."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from itertools import permutations, product

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._autodiff import blocks
from gradgrad._autodiff.mode import is_active
from gradgrad._torch.interception import function_mode_count
from tests.oracles import assert_gradient_is_slope

BLOCKS = gg.higher_order, gg.compiling
each_block = pytest.mark.parametrize("block", BLOCKS)


@pytest.fixture(autouse=True)
def nothing_stays_open():
    yield
    assert not (function_mode_count() or blocks._open.entries)


def passing_through(fn):
    return wraps(fn)(lambda *args: fn(*args))


@pytest.mark.parametrize("decorator", [gg.higher_order(), gg.compiling(), gg.compile])
def test_a_decorated_generator_has_the_right_gradient(decorator):
    model = nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    x = torch.randn(5, 1, dtype=torch.float64, requires_grad=True)

    @decorator
    def losses():
        while True:
            y = model(x)
            for _ in range(2):
                (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            yield y.square().mean()

    assert_gradient_is_slope(losses().__next__, model[0].parameters())


@each_block
@pytest.mark.parametrize("between", [lambda fn: fn, passing_through])
def test_a_generator_is_covered_while_it_runs_and_keeps_its_protocol(block, between):
    seen = []

    @block()
    @between
    def echo():
        try:
            seen.append(((yield 1), is_active()))
            try:
                yield 2
            except KeyError:
                yield is_active()
            return "done"
        finally:
            seen.append(is_active())

    generator = echo()
    assert (next(generator), is_active(), generator.send("a")) == (1, False, 2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(generator.throw, KeyError()).result() is True
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    next(unfinished := echo())
    unfinished.close()
    assert seen == [("a", True), True, True]


@each_block
@pytest.mark.parametrize("between", [lambda fn: fn, passing_through])
def test_coroutines_and_async_generators_are_covered_while_they_run(block, between):
    @block()
    @between
    async def once():
        await asyncio.sleep(0)
        return is_active()

    @block()
    @between
    async def often():
        try:
            for _ in range(2):
                await asyncio.sleep(0)
                yield is_active()
        finally:
            await asyncio.sleep(0)
            ends.append(is_active())

    async def outside():
        return is_active()

    async def main():
        await anext(unfinished := often())
        await unfinished.aclose()
        return await asyncio.gather(once(), outside()), [x async for x in often()]

    ends = []
    assert asyncio.run(main()) == ([True, False], [True, True]) and ends == [True, True]


@each_block
def test_the_decorator_keeps_the_kind_of_function(block):
    def generator():
        yield is_active()

    async def coroutine():
        pass

    async def async_generator():
        yield

    assert inspect.isgeneratorfunction(block()(generator))
    assert inspect.iscoroutinefunction(block()(coroutine))
    assert inspect.isasyncgenfunction(block()(async_generator))
    with contextmanager(block()(generator))() as active:
        assert active and not is_active()


def held(block):
    with block():
        yield


@pytest.mark.parametrize("kinds", list(product(BLOCKS, repeat=3)))
def test_blocks_may_end_in_any_order(kinds):
    w = torch.ones(3, requires_grad=True)
    for order in permutations(range(3)):
        tasks, results = [held(kind) for kind in kinds], []
        for task in tasks:
            next(task)
        for i in order:
            assert is_active()
            results.append((w * 2).sum())
            next(tasks[i], None)
        assert not is_active()
        assert [(type(y), y.item()) for y in results] == [(torch.Tensor, 6)] * 3


def test_tasks_that_always_overlap_leave_nothing_behind():
    next(task := held(gg.higher_order))
    for i in range(20):
        next(newer := held(BLOCKS[i % 2]))
        task.close()
        task = newer
        assert len(blocks._open.entries) <= 3
    task.close()


@each_block
def test_a_block_that_ends_early_still_retells_its_error(block):
    next(first := held(block))
    next(second := held(block))
    with pytest.raises(gg.errors.NotDifferentiableError):
        first.throw(RuntimeError("derivative for aten::f is not implemented"))
    second.close()


def test_a_block_cannot_move_to_another_thread():
    with gg.higher_order() as _, ThreadPoolExecutor(1) as pool:
        block = blocks._open.entries[-1].block
        with pytest.raises(RuntimeError, match="Decorate the generator"):
            pool.submit(block.__exit__, None, None, None).result()
