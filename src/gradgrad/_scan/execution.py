"""Running a `Loop`: one node of the graph that is being traced, or a Python loop over its body."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.loops import run_loop
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Loop, is_random
from gradgrad._scan.steps import Tensors, python_loop
from gradgrad._scan.tracer import StepTracer
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.tracing import is_batched, without_autocast
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.tracer import Tracer, current_tracer


def execute(
    loop: Loop, carries: Tensors, xs: Tensors, invariants: Tensors, length: int
) -> tuple[Tensor, ...]:
    """The last carries and the stacked `ys`. Autograd must be off."""
    tracer = current_tracer()
    with without_function_modes(), without_autocast():
        if tracer is None:
            return tuple(_run(loop, carries, xs, invariants, length))
        if not transforms_active() and any(map(is_batched, (*carries, *xs, *invariants))):
            cure = "Use torch.func.jacrev or torch.vmap."
            tracer.refuse(Untraceable("differentiates a loop with batched gradients", cure))
        if transforms_active():
            counts = len(carries), len(xs)
            return _Batched.apply(loop, counts, length, *carries, *xs, *invariants)
        return tuple(_emit(tracer, loop, carries, xs, invariants, length))


def _run(loop: Loop, carries: Tensors, xs: Tensors, invariants: Tensors, length: int) -> Tensors:
    body, count = Replay(loop.body), len(carries)
    if any(map(is_batched, (*carries, *xs, *invariants))):
        # Which results are batched is not known beforehand, so they cannot be written in place.
        def step(carries: Tensors, xs: Tensors, invariants: Tensors) -> tuple[Tensors, Tensors]:
            results = body([*carries, *xs, *invariants], ())
            return results[:count], results[count:]

        carries, ys = python_loop(step, carries, xs, invariants, length, loop.reverse)
        results = [*carries, *ys]
    else:
        shapes = [(length, *y.shape) for y in loop.body.outputs[count:]]
        results = run_loop(loop, body, (), shapes, carries, xs, invariants, length)
    # A last carry may be an operand, or a view of one.
    return [*(carry.clone() for carry in results[:count]), *results[count:]]


def _emit(
    tracer: Tracer, loop: Loop, carries: Tensors, xs: Tensors, invariants: Tensors, length: int
) -> Tensors:
    body, count = loop.body, len(carries)
    read = {*body.outputs, *(value for node in body.nodes for value in node.reads())}
    slices, whole = body.inputs[count : count + len(xs)], body.inputs[count + len(xs) :]
    xs = [x for x, value in zip(xs, slices, strict=True) if value in read]
    invariants = [x for x, value in zip(invariants, whole, strict=True) if value in read]
    inputs = body.inputs[:count] + [value for value in body.inputs[count:] if value in read]

    size = tracer.shapes.sizes.symbolic
    results: list[Any] = [(carry.shape, carry.dtype, carry.device) for carry in carries]
    results += [((length, *map(size, y.shape)), y.dtype, y.device) for y in body.outputs[count:]]
    loop = replace(loop, body=replace(body, inputs=inputs))
    position = len(tracer.tape.nodes)
    traced = tracer.emit(loop, (list(carries), xs, invariants, length), results)
    if any(map(is_random, body.nodes)):
        tracer.effects += [node for node in tracer.tape.nodes[position:] if node.op is loop]
    return traced


class _Batched(torch.autograd.Function):
    """Under `vmap`, a loop is the loop of its batched body. This is never differentiated."""

    @staticmethod
    def forward(
        loop: Loop, counts: tuple[int, int], length: int, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        return execute(loop, *_split(operands, counts), length)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(
        info: Any, axes: Any, loop: Loop, counts: tuple[int, int], length: int, *operands: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        carries, xs, invariants = _split(list(zip(operands, axes[3:], strict=True)), counts)
        batched = [0] * len(carries) + [None if axis is None else 0 for _, axis in xs + invariants]
        carries = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in carries
        ]
        xs = [x if axis is None else x.movedim(axis, 1) for x, axis in xs]
        invariants = [x if axis is None else x.movedim(axis, 0) for x, axis in invariants]

        tape, body = StepTracer(current_tracer()), Replay(loop.body)
        sizes = tuple(map(tape.shapes.sizes.symbolic, loop.body.sizes))
        inputs = [*map(tape.like, carries), *(tape.like(x, sliced=True) for x in xs)]
        inputs += map(tape.like, invariants)
        with tape.session() as session:
            for constant in loop.body.constants.values():
                tape.adopt(constant)
            outputs = torch.vmap(lambda *inputs: body(inputs, sizes), tuple(batched))(*inputs)
        graph = tape.tape.graph(
            [*map(tape.value_of, inputs)], [*map(tape.value_of, outputs)], session.checks
        )
        results = execute(replace(loop, body=graph), carries, xs, invariants, length)
        return results, tuple(int(index >= len(carries)) for index in range(len(results)))


def _split(items: Sequence[Any], counts: tuple[int, int]) -> tuple[list[Any], list[Any], list[Any]]:
    carries, xs = counts
    return [*items[:carries]], [*items[carries : carries + xs]], [*items[carries + xs :]]
