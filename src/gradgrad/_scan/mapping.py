"""A function of each slice, traced once, as a loop with no carries and no derivative.

Unlike the body of a scan, the function may run autograd through a graph that was made outside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.prune import first_data_size, prune
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._ir.liveness import needed
from gradgrad._ir.sizes import Estimate
from gradgrad._scan.execution import execute
from gradgrad._scan.tracer import StepTracer
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import split_tensors, tensors_in
from gradgrad._torch.symbolic import traced_value
from gradgrad._torch.transforms import VMAP
from gradgrad._trace.tracer import Tracer, current_tracer

# A back end runs a block of slices as one batch. These count the elements of all of its values.
# A block of a few slices shares the cost of reading what they have in common, and a longer one
# pays only while it stays in the cache.
_CACHED_BATCH, _LARGEST_BATCH = 1 << 21, 1 << 26
_SMALLEST_BLOCK, _USUAL_BLOCK = 2, 12
_FEW_CHUNKS = 2


def mapped(
    tracer: Tracer, function: Callable[..., Sequence[Tensor]], xs: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    """The results of `function` on each slice of `xs`, stacked. `None` if no loop can give them."""
    inner, length = StepTracer(tracer), xs[0].shape[0]
    slices = [inner.like(x, x.requires_grad, sliced=True) for x in xs]
    with inner.session():
        ys = function(*slices)
    if inner.effects or inner.written or any(y.requires_grad for y in ys):
        return None
    outputs = [*map(inner.value_of, ys)]
    whole = prune(inner.tape.graph([*map(inner.value_of, slices), *inner.captured], outputs))
    if first_data_size(whole):
        return None
    before, body = _split(whole, len(xs))
    sizes = tracer.shapes.sizes
    with without_function_modes(), torch.no_grad():
        for constant in before.constants.values():
            tracer.adopt(constant)
        given = [*inner.captured.values()]
        invariants = Replay(before)(given, tuple(map(sizes.symbolic, before.sizes)))
        made = (y for node in body.nodes if not _is_free(node) for y in node.results if y)
        size = Estimate(whole.sizes)
        elements = max(sum(size(*y.shape) for y in made), 1)
        block = min(max(_CACHED_BATCH // elements, _USUAL_BLOCK), _LARGEST_BATCH // elements)
        if traced_value(length) <= block or block < _SMALLEST_BLOCK:
            loop = Loop(body, recompute=traced_value(length) > block)
            return execute(loop, [], xs, invariants, length)
        return _in_blocks(tracer, body, xs, invariants, block)


def _in_blocks(
    tracer: Tracer, body: Graph, xs: Sequence[Tensor], invariants: Sequence[Tensor], most: int
) -> Sequence[Tensor]:
    """A loop that holds one block of slices at a time. The last slice fills up the last block."""
    length = int(xs[0].shape[0])
    count = -(-length // most)
    block = -(-length // count)
    if spare := count * block - length:
        xs = [torch.cat([x, x[-1:].expand(spare, *x.shape[1:])]) for x in xs]
    xs = [x.reshape(count, block, *x.shape[1:]) for x in xs]
    inner = StepTracer(tracer)
    inputs = [*(inner.like(x, sliced=True) for x in xs), *map(inner.like, invariants)]
    with inner.session(), torch.no_grad():
        ys = execute(Loop(body), [], inputs[: len(xs)], inputs[len(xs) :], block)
    outer = inner.tape.graph([*map(inner.value_of, inputs)], [*map(inner.value_of, ys)])
    ys = execute(Loop(outer, recompute=True), [], xs, invariants, count)
    return [y.flatten(0, 1)[:length] for y in ys]


def chunked_vmap(
    f: Callable[..., Any],
    tensors: Sequence[Tensor],
    axes: tuple[int, ...],
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
) -> Any:
    """`vmap`, but a trace holds `f` once, and not once for each chunk.

    Chunks are there to bound memory, which a loop does too. Results that have a history need all
    chunks' graphs at once in any case, so those are one batch.
    """
    tracer, results = current_tracer(), []

    def of_slices(*slices: Tensor) -> Sequence[Tensor]:
        results.append(f(*slices))
        return tensors_in(results[0])

    has_chunks = chunk_size is not None and tensors[0].shape[axes[0]] > _FEW_CHUNKS * chunk_size
    if tracer and has_chunks and out_dims == 0 and not transforms_active():
        xs = [x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
        if (ys := mapped(tracer, of_slices, xs)) is not None:
            return split_tensors(results[0])[1](ys)
        if any(y.requires_grad for y in tensors_in(results[0])):
            chunk_size = None
    return VMAP(f, axes, out_dims, randomness, chunk_size, *tensors)


def _is_free(node: Node) -> bool:
    """Whether a back end does `node` for nothing, where storing its result would cost."""
    name = getattr(getattr(node.op, "overloadpacket", None), "__name__", "")
    return getattr(node.op, "is_view", False) or name in ("zeros", "ones", "scalar_tensor")


def _split(whole: Graph, sliced: int) -> tuple[Graph, Graph]:
    """The work that is the same for all slices, and the body, which takes the results of that."""
    varying = set(whole.inputs[:sliced])
    for node in whole.nodes:
        if not varying.isdisjoint(node.reads()):
            varying.update(filter(None, node.results))
    shared: list[Value] = [*whole.inputs[sliced:]]
    shared += [
        y for n in whole.nodes for y in n.results if y and y not in varying and not _is_free(n)
    ]
    nodes = needed(whole.nodes, whole.outputs, given=shared)
    read = {*whole.outputs, *(value for node in nodes for value in node.reads())}
    shared = [value for value in shared if value in read]
    part = partial(replace, whole)
    before = part(inputs=whole.inputs[sliced:], nodes=needed(whole.nodes, shared), outputs=shared)
    return before, part(inputs=[*whole.inputs[:sliced], *shared], nodes=nodes)
