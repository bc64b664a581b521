"""A custom Function, made to be right at every order or to say that it cannot be.

The subclass made here runs the author's methods on a tape. Intermediates that `forward` saved get
their graph back, and what `backward` or `jvp` computes outside the graph gets a refusal.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.refusal import refusing
from gradgrad._autodiff.tape import LostError, MethodTape, Recomputation, cut_off, varying
from gradgrad._ir.location import Location, user_location
from gradgrad._torch.functions import forward_mode_enabled
from gradgrad._torch.interception import in_forward_mode, primal
from gradgrad._torch.pytree import (
    map_tensors,
    tensors_in,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)

_SAVERS = {"to_save": "save_for_backward", "saved_for_forward": "save_for_forward"}
_MARKS = ("non_differentiable", "dirty_tensors", "_forward_cls")
# No derivative can hide in a value of these types.
_DISCRETE = (int, str, Size, slice, torch.dtype, torch.device, type(None), Tensor)


class _OutputForm(NamedTuple):
    shape: Size
    dtype: torch.dtype
    device: torch.device
    moves: bool


class Application(NamedTuple):
    """What is known of one application of a Function. Its context holds this."""

    function: Any
    location: Location
    hidden: Sequence[Tensor] = ()
    """The inputs, if the context depends on them in a way that has no graph."""
    outputs: Sequence[_OutputForm | None] = ()
    holders: Sequence[str] = ()
    """The attributes of the context that hold tensors."""

    def explain(self) -> str:
        name = self.function.__name__
        why = (
            "its forward saves values that it computed outside the graph"
            if self.hidden
            else "its backward or jvp leaves the graph (once_differentiable, no_grad, detach, "
            "NumPy or a kernel of its own)"
        )
        return (
            f"{self.location}: the custom Function {name}, defined at {_home(self.function)}, "
            f"cannot be differentiated again: {why}. Write it in differentiable torch operations, "
            f"and call `gg.register({name}, replacement)`."
        )


def _home(function: Any) -> Location:
    try:
        return Location(inspect.getfile(function), inspect.getsourcelines(function)[1])
    except (OSError, TypeError):
        code = getattr(inspect.unwrap(function.forward), "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code else user_location()


def is_old_style(function: Any) -> bool:
    """Whether `forward` takes the context, as opposed to there being a `setup_context`."""
    return function.setup_context is Function.setup_context


def backward_name(function: Any) -> str:
    return "backward" if function.vjp is Function.vjp else "vjp"


class Draft(FunctionCtx):
    """A stand-in context, whose contents can be read and changed before the real one gets them."""

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.output_grad_dtypes = None


def held(ctx: Any) -> dict[str, Any]:
    """All that a `forward` or a `setup_context` left in its context."""
    everything = vars(ctx) | {name: getattr(ctx, name, None) for name in _SAVERS}
    return {k: v for k, v in everything.items() if v is not None and k != "needs_input_grad"}


def fill(ctx: Any, contents: dict[str, Any]) -> None:
    for name, value in contents.items():
        if name in _SAVERS:
            getattr(ctx, _SAVERS[name])(*value)
        else:
            setattr(ctx, name, value)


@lru_cache(maxsize=256)
def guarded(function: Any) -> Any:
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        with MethodTape() as tape:
            output = function.forward(ctx, *args, **kwargs)
        settle(ctx, function, tape, [(x, x) for x in tensors_in(args)], args, output)
        return output

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        draft = Draft(ctx.needs_input_grad)
        with MethodTape() as tape:
            function.setup_context(draft, inputs, output)
        # An output has no graph yet, so what is computed from it here cannot be given one.
        pairs = [(y, None) for y in tensors_in(output)] + [(x, x) for x in tensors_in(inputs)]
        settle(draft, function, tape, pairs, inputs, output)
        fill(ctx, held(draft))

    first = forward if is_old_style(function) else setup_context
    methods = {first.__name__: first, backward_name(function): backward, "jvp": jvp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(function)(function.__name__, (function,), {**members, "__module__": __name__})


def settle(ctx: Any, function: Any, tape: MethodTape, pairs: Any, args: Any, output: Any) -> None:
    """Make the context of a finished `forward` ready for `backward` and `jvp` below.

    `pairs` are the inputs of a `Recomputation` of `tape`.
    """
    call = Application(function, user_location())
    constant = {id(y) for y in getattr(ctx, "non_differentiable", None) or ()}
    moves = any(ctx.needs_input_grad) or in_forward_mode()
    if moves and held(ctx).keys() - _MARKS and (inputs := varying(args)):
        differentiable = {id(y) for y in tensors_in(output)} - constant
        if not _give_graphs(ctx, Recomputation(tape, pairs), args, keep=differentiable):
            call = call._replace(hidden=inputs)
    if in_forward_mode():
        holders = {name for name, value in held(ctx).items() if tensors_in(value)}
        call = call._replace(holders=tuple(holders.difference(_SAVERS, _MARKS)))
    if in_forward_mode() and function.jvp is Function.jvp:
        ctx.save_for_forward(*(getattr(ctx, "to_save", None) or ()))
        outputs = [
            _OutputForm(y.shape, y.dtype, y.device, bool(varying(y)) and id(y) not in constant)
            if isinstance(y, Tensor)
            else None
            for y in (output if isinstance(output, tuple) else (output,))
        ]
        call = call._replace(outputs=outputs)
    ctx.gradgrad_call = call


def _give_graphs(ctx: Any, replay: Recomputation, args: Any, keep: set[int]) -> bool:
    """Swap the tensors in `ctx` for ones with a graph. False if something there is left without."""
    given = {id(leaf) for leaf in tree_leaves(args)}
    complete = True

    def live(tensor: Tensor) -> Tensor:
        nonlocal complete
        try:
            return tensor if id(tensor) in keep else replay.live(tensor)
        except LostError:
            complete = False
            return tensor

    with torch.enable_grad(), forward_mode_enabled(True):
        for name, value in held(ctx).items():
            if name in _MARKS:
                continue
            leaves, layout = tree_flatten(value)
            mended = [live(x) if isinstance(x, Tensor) else x for x in leaves]
            if any(map(operator.is_not, leaves, mended)):
                setattr(ctx, name, tree_unflatten(mended, layout))
            if replay.escaped:
                complete &= all(isinstance(x, _DISCRETE) or id(x) in given for x in leaves)
    return complete


class ContextView:
    """A context with some attributes replaced."""

    def __init__(self, ctx: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _ctx=ctx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)


class _WatchedContext(ContextView):
    """Notes the tensors read from a context, since under checkpointing they can be read once."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._ctx, name)
        self._read.extend(tensors_in(value))
        return value


def _watched(method: Callable[..., Any], ctx: Any, flowing: Sequence[Any]) -> Any:
    """`method(ctx, *flowing)`, with a refusal on each result that has lost a part of its graph."""
    call: Application = ctx.gradgrad_call
    incoming, read = tensors_in(flowing), list[Tensor]()
    with higher_order(), MethodTape() as tape:
        output = method(_WatchedContext(ctx, _read=read), *flowing)
    results = output if isinstance(output, tuple | list) else (output,)
    missing = cut_off(tape, [*incoming, *read], incoming, results)
    results = tuple(
        refusing(result, [*sources, *call.hidden], call.explain)
        if isinstance(result, Tensor)
        else result
        for result, sources in zip(results, missing, strict=True)
    )
    return results if isinstance(output, tuple | list) else results[0]


def backward(ctx: Any, *cotangents: Any) -> Any:
    function = ctx.gradgrad_call.function
    method = getattr(function, backward_name(function))
    if torch.is_grad_enabled() or in_forward_mode():
        return _watched(method, ctx, cotangents)
    return method(ctx, *cotangents)


def jvp(ctx: Any, *tangents: Any) -> Any:
    call: Application = ctx.gradgrad_call
    # PyTorch turns forward mode off here, for the outer levels too, and so drops their tangents.
    # Only the tangents of this level must stay out.
    with forward_mode_enabled(True):
        holders = {name: getattr(ctx, name) for name in ("saved_tensors", *call.holders)}
        ctx = ContextView(ctx, **map_tensors(primal, holders | {"gradgrad_call": call}))
        if call.function.jvp is Function.jvp:
            return _transposed(ctx, tangents)
        return _watched(call.function.jvp, ctx, tangents)


def _transposed(ctx: Any, tangents: Sequence[Any]) -> Any:
    """The `jvp` of a Function that has none. `backward` is linear, and this is its transpose."""
    outputs: Sequence[_OutputForm | None] = ctx.gradgrad_call.outputs
    zeros: list[Any] = [y and torch.zeros(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    ctx = ContextView(ctx, needs_input_grad=tuple(tangent is not None for tangent in tangents))

    def pairing(cotangents: dict[int, Tensor]) -> Tensor:
        gradients = backward(ctx, *(cotangents.get(i, zero) for i, zero in enumerate(zeros)))
        gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
        pairs = [
            (g, t) for g, t in zip(gradients, tangents, strict=False) if len(varying((g, t))) == 2
        ]
        return sum(((g.conj() * t).real.sum() for g, t in pairs), torch.zeros(()))

    found = torch.func.grad(pairing)({i: zeros[i] for i, y in enumerate(outputs) if y and y.moves})
    return tuple(found.get(i) for i in range(len(outputs)))
