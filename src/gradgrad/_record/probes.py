"""What a call will give and do, learnt by running it on stand-ins.

No list says which functions may wait. One may if its probe shows that it is pure, or shows just
what it writes and draws. Whatever a probe cannot follow runs at once.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import sympy
import torch
from torch import Tensor

from gradgrad._backend.source import Code, Source
from gradgrad._effects.draws import draw
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.walk import nodes_below
from gradgrad._ir.graph import Loop, is_random
from gradgrad._record.counts import counts
from gradgrad._record.draws import supplying
from gradgrad._record.failures import index_bounds, may_fail, raises
from gradgrad._record.layouts import Form, form_of, layout
from gradgrad._record.ops import NotedOp
from gradgrad._record.recording import Structure, structure
from gradgrad._record.templates import Parts
from gradgrad._record.traces import Trace
from gradgrad._record.variants import Outcome, Probe, ProbedTensor, Variants
from gradgrad._record.work import PROBED, work
from gradgrad._torch.engine import saves_its_result, saves_tensors
from gradgrad._torch.placeholders import clean_slate
from gradgrad._torch.symbolic import expression, traced_value
from gradgrad._trace.refusal import Untraceable

# A probe with symbolic sizes takes three times as long, so it waits until shapes really vary.
_FIXED_PROBES = 2
_LAST_SYMBOLIC = 16
# Some numbers, such as an index, cannot be symbolic. Each of their values takes a probe.
_MOST_PROBES = 256
_LOOP = 64  # The weight of a loop, in operators. It is worth compiling whatever its length.


def probe(
    variants: Variants[Probe], whole: Structure, numbers: Sequence[Any]
) -> tuple[Probe, tuple[int, ...]]:
    if len(variants.made) >= _MOST_PROBES:
        return Untraceable(f"gives {whole.calls[-1][0].name} a number that keeps changing"), ()
    # The value of a scalar operand changes nothing that a probe finds.
    ignored = [position for position, scalar in enumerate(whole.scalars) if scalar]
    fixed = [None] * len(numbers)
    variants.sample([0 if scalar else n for n, scalar in zip(numbers, whole.scalars, strict=True)])
    varies = _FIXED_PROBES <= len(variants.made) < _LAST_SYMBOLIC
    with exclusively(), clean_slate():
        for labels in [variants.labels(), fixed] if varies else [fixed]:
            trace = Trace(whole, numbers, labels)
            try:
                found: Probe = _observed(trace, whole)
                break
            except Exception as error:
                found = refusal(error)
        match = trace.match(ignored)
    PROBED.count(len(trace.tracer.tape.nodes))
    variants.add(match, found)
    return found, tuple(trace.symbols.values())


def refusal(error: Exception) -> Untraceable:
    """`error` as a reason, without the frames of its traceback, which would keep tensors alive."""
    if isinstance(error, Untraceable):
        return Untraceable(error.what, error.cure)
    summary = str(error).partition("\n")[0]
    return Untraceable(f"cannot run without data ({type(error).__name__}: {summary})")


def _observed(trace: Trace, whole: Structure) -> Callable[[tuple[int, ...]], Outcome]:
    """Run `whole`, and learn about its last call."""
    tracer, (op, positions), alone = trace.tracer, whole.calls[-1], len(whole.calls) == 1
    source, drawing = Source({}), []

    def supply(random: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        drawing.append((random, args, kwargs))
        form = args[0] if args and isinstance(args[0], Tensor) else None
        like = tracer.tape.apply(random, *tracer.read(tuple(args)), **kwargs)
        return tracer.tensors(like[1] if type(like) is tuple and form is not None else like)

    # Autograd lets nothing write to a leaf.
    inputs = [tracer.with_history(x) if x.requires_grad and alone else x for x in trace.inputs]
    given = [*map(tracer.value_of, inputs)]
    with trace.running():
        earlier = structure((), whole.forms) if alone else _without_last(whole)
        args = earlier.replay(inputs, trace.numbers, positions)
        start, flags = len(tracer.tape.nodes), [x.requires_grad for x in args]
        histories = [x.grad_fn for x in args]
        with supplying(supply) if alone else nullcontext():
            parts = Parts([op.run(args, trace.numbers[len(trace.numbers) - len(op.scalars) :])])
    nodes = tracer.tape.nodes[start:]
    if any(is_random(node) for node in tracer.effects):
        raise Untraceable("draws at random inside a loop or a backward pass")
    sizes = (size for node in nodes for value in node.results if value for size in value.shape)
    free = tracer.shapes.sizes.symbols.keys()
    if any(not isinstance(size, int) and not size.free_symbols <= free for size in sizes):
        raise Untraceable("gives a result whose shape depends on data", "Use torch.where.")
    memories = [tracer.cell(x).memory for x in args]
    written = [index for index, memory in enumerate(memories) if memory in tracer.written]
    if not written and any(x.requires_grad != was for x, was in zip(args, flags, strict=True)):
        raise Untraceable("changes a tensor in place")

    op.weight = max(op.weight, sum(_LOOP if isinstance(node.op, Loop) else 1 for node in nodes))
    op.checks = bool(tracer.effects)
    op.may_fail, op.raises = op.checks or any(map(may_fail, nodes)), any(map(raises, nodes))
    with tracer:
        op.saves_result |= any(map(saves_its_result, parts.tensors))
        if alone:
            _learn_backward(op, histories, parts.tensors)
    bounds = index_bounds(nodes, given) if alone and op.may_fail else []
    described = []
    for y in parts.tensors:
        memory = tracer.cell(y).memory
        base = memories.index(memory) if alone and memory in memories else None
        described.append((_form(y), base, base is not None and y is args[base]))
    op.is_view = any(base is not None for _, base, _ in described)

    resolved = tracer.shapes.sizes.resolved

    def spelled(item: Any) -> Any:
        if isinstance(item, Tensor):
            shape = tuple(map(spelled, item.shape))
            return Code(f"{source.call(layout, [_form(item), shape], {})}.blank()")
        if type(item) in (list, tuple):
            return type(item)(map(spelled, item))
        if isinstance(item, torch.SymInt):
            item = expression(item)
        return resolved(item) if isinstance(item, sympy.Basic) else item

    results = [
        source.call(
            ProbedTensor, [source.call(layout, [form, spelled(tuple(y.shape))], {}), *alias], {}
        )
        for y, (form, *alias) in zip(parts.tensors, described, strict=True)
    ]
    calls = [source.call(draw, [op, *spelled(args)], kwargs) for op, args, kwargs in drawing]
    draw_all = Code(f"lambda: {source.text(calls)}") if calls else None
    fields = source.name_of(parts.template), spelled(parts.numbers), results, written, draw_all
    counted = source.call(work, spelled(counts(nodes)), {}), spelled(bounds)
    kept = [symbol for symbol in free if resolved(symbol) == symbol]
    outcome = source.call(Outcome, [*fields, *counted], {})
    source.lines = [f"{source.text(kept)} = sizes", f"return {outcome}"]
    return source.function("sizes")


def _without_last(whole: Structure) -> Structure:
    key = [token for op, args in whole.calls[:-1] for token in (op, *args)]
    return Structure(tuple(key), whole.forms)


def _form(tensor: Tensor) -> Form:
    shape, strides = ([*map(traced_value, sizes)] for sizes in (tensor.shape, tensor.stride()))
    return form_of(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad)


def _learn_backward(op: NotedOp, histories: Sequence[Any], results: Sequence[Tensor]) -> None:
    """With several results, a backward pass from one need not go through all of the call."""
    attached = [y for y in results if y.requires_grad]
    if len(attached) == 1:
        nodes = set(nodes_below([attached[0].grad_fn]))
        op.through = [i for i, node in enumerate(histories) if node in nodes]
        op.saves = any(map(saves_tensors, nodes))
        op.node_name = type(attached[0].grad_fn).__name__
