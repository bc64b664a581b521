"""Custom Functions and checkpoints. No mode sees them, so their entry points are wrapped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradgrad._autodiff import guarded
from gradgrad._autodiff.mode import expand, higher_order, is_active
from gradgrad._autodiff.patches import patch
from gradgrad._autodiff.registry import TWINS, twin_of
from gradgrad._autodiff.tape import MethodTape, as_one_step, varying
from gradgrad._ir.location import user_location
from gradgrad._torch import functions
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.pytree import map_tensors, tensors_in
from gradgrad.errors import DerivativeError

_guarding = ContextVar("guarding", default=False)


@contextmanager
def guarding_functions() -> Iterator[None]:
    """For an operator whose kernel applies a Function. The mode is off while a kernel runs."""
    token = _guarding.set(True)
    try:
        yield
    finally:
        _guarding.reset(token)


def _needs_a_guard(function: Any) -> bool:
    ours = function.__module__.startswith("gradgrad.")
    return not ours and not functions.is_made_by_a_transform(function)


def _apply(kernel: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply `function`, where `kernel(function, *args)` is how PyTorch would."""
    if function in TWINS and (twin := expand(TWINS[function], args, kwargs)) is not NotImplemented:
        return twin

    def apply() -> Any:
        if not _needs_a_guard(function):
            return kernel(function, *args, **kwargs)
        if transforms_active() and guarded.is_old_style(function):
            return _apply_old_style(function, args)
        return kernel(guarded.guarded(function), *args, **kwargs)

    return as_one_step(apply, apply, args)


def _wrap_apply(original: Any) -> Any:
    def kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
        return original.__get__(None, function)(*args, **kwargs)

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        guards = is_active() or _guarding.get()
        return (partial(_apply, kernel) if guards else kernel)(function, *args, **kwargs)

    return classmethod(apply)


@twin_of(functions.custom_function_call, always=True)
def _under_transform(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.func`, an alias of `apply` comes here."""
    if function not in TWINS and not _needs_a_guard(function):
        return NotImplemented
    return _apply(functions.custom_function_call, function, *args, **kwargs)


def _apply_old_style(function: Any, args: tuple[Any, ...]) -> Any:
    """`torch.func` refuses a `forward` that takes the context. So run that first, on its own.

    A second Function then ties the outputs to the inputs, and takes all that was saved as inputs.
    """
    draft = guarded.Draft([bool(varying(x)) and isinstance(x, Tensor) for x in args])
    detached = map_tensors(Tensor.detach, args)
    with torch.no_grad(), MethodTape() as tape:
        output = function.forward(draft, *detached)
    if getattr(draft, "dirty_tensors", None):
        raise DerivativeError(
            f"{user_location()}: {function.__name__} changes an input in place, so it needs a "
            "`setup_context` to run under torch.func. Give it one, or a twin with `gg.register`."
        )
    pairs = list(zip(tensors_in(detached), tensors_in(args), strict=True))
    guarded.settle(draft, function, tape, pairs, args, output)
    contents = guarded.held(draft)
    outputs = output if isinstance(output, tuple) else (output,)
    operands = (*args, *outputs, *tensors_in(contents))
    first, last = len(args), len(args) + len(outputs)

    def view(ctx: Any) -> Any:
        return guarded.ContextView(ctx, needs_input_grad=ctx.needs_input_grad[:first])

    class Tie(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return map_tensors(Tensor.clone, inputs[first:last])

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            here = dict(zip(map(id, (*operands, *outputs)), (*inputs, *output), strict=True))
            guarded.fill(ctx, map_tensors(lambda tensor: here[id(tensor)], contents))

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            found = guarded.backward(view(ctx), *cotangents)
            found = tuple(found) if isinstance(found, tuple | list) else (found,)
            return found + (None,) * (len(operands) - len(found))

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            found = guarded.jvp(view(ctx), *tangents[:first])
            return found if isinstance(found, tuple) else (found,)

    tied = Tie.apply(*operands)
    return tied if isinstance(output, tuple) else tied[0]


def _wrap_context_constructor(original: Any) -> Any:
    """Guard a call through an alias of a C `apply`, which looks up its methods after this."""

    def construct(ctx: Any) -> None:
        original(ctx)
        function = functions.function_of(ctx)
        if not ((is_active() or _guarding.get()) and _needs_a_guard(function)):
            return
        if function in TWINS:
            raise DerivativeError(
                f"{user_location()}: this PyTorch does not let gradgrad swap an alias of "
                f"`{function.__name__}.apply` for its twin. Write `{function.__name__}.apply(...)`."
            )
        name = "forward" if guarded.is_old_style(function) else "setup_context"
        method, twin = getattr_static(function, name), guarded.guarded(function)

        def once(*args: Any, **kwargs: Any) -> Any:
            setattr(function, name, method)
            functions.set_function_of(ctx, twin)
            return getattr(twin, name)(*args, **kwargs)

        setattr(function, name, staticmethod(once))

    return construct


patch(Function, "apply", _wrap_apply)
if functions.APPLY_IS_PYTHON:
    patch(functions.FunctionBase, "apply", _wrap_apply)
else:
    patch(BackwardCFunction, "__init__", _wrap_context_constructor)


@twin_of(CheckpointFunction)
def reentrant_checkpoint(run: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """It detaches its inputs in the backward pass. The other kind saves as much memory."""
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _wrap_checkpoint_frame(original: Any) -> Any:
    """The recomputation has to meet the same twins, though the block may have ended by then."""

    def construct(frame: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(frame, higher_order()(recompute) if is_active() else recompute, *args, **kwargs)

    return construct


patch(functions.CheckpointFrame, "__init__", _wrap_checkpoint_frame)
