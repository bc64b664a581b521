"""Tracing a step once, with a stand-in for each tensor that it closes over."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from gradgrad._effects.calls import DESCRIBES, DIFFERENTIATES
from gradgrad._effects.draws import DrawTape
from gradgrad._effects.watchers import Arguments, Watcher
from gradgrad._ir.graph import Loop, Value
from gradgrad._scan.body import StepBody
from gradgrad._scan.steps import StepFunction, Tensors, Unrollable
from gradgrad._scan.tracer import StepTracer
from gradgrad._torch.functorch import inside_custom_function, transforms_active, unwrapped
from gradgrad._torch.interception import dispatch_modes, without_function_modes
from gradgrad._torch.pytree import map_tensors, tree_leaves
from gradgrad._torch.standins import StandIn
from gradgrad._trace.calls import CallMode
from gradgrad._trace.tracer import current_tracer, is_ordinary

_READS_NO_VALUES = DESCRIBES | {Tensor.grad.__get__}  # type: ignore[union-attr]


def capture(
    step: StepFunction, carries: Tensors, xs: Tensors, invariants: Tensors
) -> tuple[StepBody, list[Tensor]]:
    """The body of `step`, and the tensors that it closes over, which are its last invariants."""
    tape, transformed = StepTracer(current_tracer()), transforms_active()
    attach = torch.is_grad_enabled()
    lifting = _Lifting(tape, transformed)
    # A carry that does not require grad yet may do so after a step.
    carries = [tape.like(carry, attach) for carry in carries]
    xs = [tape.like(x, x.requires_grad or transformed, sliced=True) for x in xs]
    invariants = [tape.like(x, x.requires_grad or transformed) for x in invariants]
    reads = CallMode(tape) if tape.parent is None else nullcontext()
    with tape.session() as session, reads:
        with Watcher(lifting.before):
            results = step(carries, xs, invariants)
        next_carries, ys = map_tensors(lifting.lifted, results)
    if tape.refusals:
        raise tape.refusals[0].copy()
    if tape.written:
        raise Unrollable("writes to a tensor that it did not make")
    if tape.parent is None and tape.shapes.sizes.assumes_about_data():
        raise Unrollable("assumes a size that depends on data")
    if any(_depends_on_own_data(tape, y) for y in ys):
        raise Unrollable("gives a y whose shape depends on data")
    if session.draws and any(isinstance(mode, DrawTape) for mode in dispatch_modes()):
        raise Unrollable("makes random draws that another evaluation must share")
    if transformed and (
        session.draws or tape.captured or any(isinstance(n.op, Loop) for n in tape.tape.nodes)
    ):
        raise Unrollable("draws, scans or transforms under a torch.func transform")

    originals = [original for original, _ in lifting.pairs.values()]
    invariants += [stand_in for _, stand_in in lifting.pairs.values()]
    # `Function.apply` and `torch.func` take their arguments without showing them to any mode. Such
    # a tensor is an input as it is.
    unlifted = {id(tensor): tensor for tensor in (*tape.captured.values(), *originals)}
    read = {id(tensor) for tensor in tape.captured.values()}
    if transformed:
        unlifted.clear()
    sources = tape.sources([*next_carries, *ys], [*unlifted.values(), *carries, *xs, *invariants])
    reached = set().union(*sources)
    direct = [x for place, x in enumerate(unlifted.values()) if place in reached or id(x) in read]
    body = StepBody(
        tape,
        carries,
        xs,
        [*invariants, *direct],
        list(next_carries),
        list(ys),
        draws=session.draws,
        checks=session.checks,
    )
    return body, [*originals, *direct]


def _depends_on_own_data(tape: StepTracer, y: Tensor) -> bool:
    def symbols(values: Iterable[Value | None]) -> set[Any]:
        sizes = (size for value in values if value for size in value.shape)
        return set().union(*(size.free_symbols for size in sizes if not isinstance(size, int)))

    given = [*map(tape.value_of, tape.placeholders), *tape.captured]
    return not symbols([tape.value_of(y)]) <= symbols(given) | set(tape.shapes.sizes.symbols)


def _without_scalar_tensors(table: StandIn, index: Any) -> tuple[Tensor, Any]:
    """`table[t]` reads the number in `t`, to give a view. A step's inputs can give a copy."""
    items = list(index) if type(index) is tuple else [index]
    scalar = [isinstance(i, Tensor) and i.dim() == 0 and i.dtype == torch.int64 for i in items]
    basic = [item is None or item is ... or type(item) in (int, slice) for item in items]
    if table.cell.memory.source is None or not any(scalar) or sum(scalar + basic) < len(items):
        return table, index
    skipped = table.dim() - sum(item is not None and item is not ... for item in items)
    selected, axis = cast(Tensor, table), 0
    for item, is_scalar in zip(items, scalar, strict=True):
        if is_scalar:
            selected = selected.movedim(axis, 0)[item.unsqueeze(0)].squeeze(0)
        elif item is not None:
            axis += skipped if item is ... else 1
    return selected, tuple(item for item, is_basic in zip(items, basic, strict=True) if is_basic)


class _Lifting:
    """Swaps each tensor from outside the step for a new leaf, which has no history or hooks."""

    def __init__(self, tape: StepTracer, transformed: bool) -> None:
        self._tape, self._transformed = tape, transformed
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def before(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        if func in _READS_NO_VALUES or current_tracer() is not self._tape:
            return args, kwargs
        args, kwargs = map_tensors(self.lifted, (args, kwargs))
        if func in DIFFERENTIATES and (
            func is not torch.autograd.grad or self._names_outer(tree_leaves(args[1]))
        ):
            # Such a derivative follows the carry back through all the steps before.
            raise Unrollable("differentiates by a tensor that it closes over")
        if func is Tensor.__getitem__ and type(args[0]) is StandIn:
            args = _without_scalar_tensors(*args)
        return args, kwargs

    def lifted(self, tensor: Tensor) -> Tensor:
        tape = self._tape
        with without_function_modes():
            plain = unwrapped(tensor)
            # Inside the step's own transform, a wrapper is that transform's.
            if tape.made(plain) or (plain is not tensor and transforms_active()):
                return tensor
            if self._transformed and inside_custom_function():
                raise Unrollable("hands a custom Function a tensor of a torch.func transform")
        if id(tensor) not in self.pairs:
            if type(plain) is not StandIn and not is_ordinary(plain):
                raise Unrollable(f"reads a {type(plain).__name__} that is not a plain dense tensor")
            # Ask with the caller's modes on: one of them may stand another tensor in for this one.
            moves = tensor.requires_grad or self._transformed
            self.pairs[id(tensor)] = tensor, tape.like(tensor, moves)
        return self.pairs[id(tensor)][1]

    def _names_outer(self, inputs: Sequence[Any]) -> bool:
        """`inputs` holds tensors, and the parts of gradient edges."""
        lifted = {id(stand_in) for _, stand_in in self.pairs.values()}
        return any(id(getattr(item, "variable", item)) in lifted for item in inputs)
