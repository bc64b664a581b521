"""A scan on flat tuples of tensors: a Python loop, or one node where that pays."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradgrad._autodiff.examined import is_examined
from gradgrad._effects.state import Reach
from gradgrad._ir.location import user_location
from gradgrad._scan.steps import StepFunction, Tensors, Unrollable, python_loop
from gradgrad._torch.interception import dispatch_modes, in_forward_mode
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.support import unsupported

_thread = threading.local()


@contextmanager
def unrolled() -> Iterator[None]:
    """Make every scan a Python loop, for a function mode that has to see each step."""
    before = is_unrolled()
    _thread.unrolled = True
    try:
        yield
    finally:
        _thread.unrolled = before


def is_unrolled() -> bool:
    return getattr(_thread, "unrolled", False)


def traced_steps() -> int:
    """How many steps of scans are being traced now, one inside the other."""
    return sum(getattr(mode, "traces_step", False) for mode in dispatch_modes())


def unroll_steps_since(depth: int) -> None:
    """For code that must run at every step: make the scans begun since `depth` Python loops."""
    if traced_steps() > depth:
        raise Unrollable("calls a module whose output is being moved")


def is_traced() -> bool:
    """Whether a loop would now become a node of a compiled graph."""
    return _may_be_a_node() and any(getattr(mode, "traces", False) for mode in dispatch_modes())


def _may_be_a_node() -> bool:
    # PyTorch's forward mode is silently wrong when nested through a custom Function.
    return not (is_unrolled() or in_forward_mode() or is_examined())


def loop(
    step: StepFunction,
    carries: Tensors,
    xs: Tensors,
    invariants: Tensors,
    length: int,
    *,
    reverse: bool = False,
    recompute: bool = False,
    source: Any = None,
) -> tuple[Tensors, Tensors]:
    """The last carries, and the stacked `ys` in the order of `xs`.

    `source` is the user's function behind `step`, if there is one.
    """
    short = type(length) is int and length < 2
    traced = is_traced()
    if short or not (traced or (recompute and torch.is_grad_enabled() and _may_be_a_node())):
        return python_loop(step, carries, xs, invariants, length, reverse)

    try:
        if problem := unsupported():
            raise Untraceable(problem.what, problem.cure)
        if source is not None and (state := Reach([source])).unknown:
            raise Unrollable(f"can reach {state.unknown}, whose state a trace would not follow")
        if source is not None and state.may_mutate and not reverse:
            return _after_a_trial(step, carries, xs, invariants, length, recompute, state)
        # The tracer takes a second to import.
        from gradgrad._scan import capture, node

        body, closed_over = capture.capture(step, carries, xs, invariants)
    except (Unrollable, Untraceable) as error:
        if traced and isinstance(error, Untraceable):
            raise
        reason = str(error)  # Its traceback would keep this frame, and the user's tensors, alive.
    else:
        plan = node.ScanCall(body, length, reverse, recompute)
        flat = node.run(plan, [*carries, *xs, *invariants, *closed_over])
        return flat[: len(carries)], flat[len(carries) :]
    results = python_loop(step, carries, xs, invariants, length, reverse)
    if recompute:
        _warn(reason)
    return results


def _after_a_trial(
    step: StepFunction,
    carries: Tensors,
    xs: Tensors,
    invariants: Tensors,
    length: int,
    recompute: bool,
    state: Reach,
) -> tuple[Tensors, Tensors]:
    """The first step runs as it is, to show whether it changes any of `state`."""
    carries, first = step(carries, [x[0] for x in xs], invariants)
    rest = step, carries, [x[1:] for x in xs], invariants, length - 1
    if (changed := state.changed()) is None:
        carries, ys = loop(*rest, recompute=recompute)
    else:
        carries, ys = python_loop(*rest, False)
        if recompute:
            _warn(str(Unrollable(f"changes `{changed}`")))
    return carries, [torch.cat([y[None], more]) for y, more in zip(first, ys, strict=True)]


def _warn(reason: str) -> None:
    where = user_location()
    message = f"this scan keeps the intermediates of every step, as it cannot recompute: {reason}"
    warnings.warn_explicit(message, UserWarning, where.file, where.line)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype to which autocast would now lower `tensor` in a product, if it would."""
    device = tensor.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return None
    lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if lowered else None
