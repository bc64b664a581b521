"""Tracing a call, in each of the ways that might work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from gradgrad._backend import backends
from gradgrad._compile.function import Options
from gradgrad._compile.guards import Guard
from gradgrad._compile.running import Build
from gradgrad._compile.variant import Variant
from gradgrad._ir.location import Location, is_user_file
from gradgrad._trace import places
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.run import Run
from gradgrad._trace.state import Read
from gradgrad._trace.watcher import described


@dataclass
class Refusal:
    """Calls that pass `guard` cannot be compiled."""

    reason: Untraceable
    guard: Guard
    may_be_a_mistake: bool  # An error ended the trace, and may end an eager run too.
    may_be_set_up: bool  # All that is wrong is a write, which may happen on the first call only.
    may_differentiate: bool = True

    def __post_init__(self) -> None:
        self.check = self.guard.check


def trace(
    fn: Callable[..., Any], arguments: Any, options: Options, shapes: dict[int, Sequence[int]]
) -> Variant | Refusal:
    """`shapes` has those of the tensors in the last trace's arguments, and is updated."""
    attach = torch.is_grad_enabled()
    build = partial(backends.build, backend=options.backend, cuda_graphs=options.cuda_graphs)
    with torch.inference_mode(False), torch.enable_grad():
        outcome, run = _with_any_sizes(fn, arguments, build, shapes, attach)
    if not attach and not run.calls.differentiated:
        # Grad mode was on only in case the function needed it.
        with torch.inference_mode(False), torch.no_grad():
            plain, _ = _with_any_sizes(fn, arguments, build, shapes, attach)
        if isinstance(plain, Variant):
            outcome = plain
        elif isinstance(outcome, Variant) or outcome.may_be_a_mistake:
            outcome, plain.may_differentiate = plain, False
        else:
            outcome.may_differentiate = not run.finished
    shapes.update(enumerate(tensor.shape for tensor in run.originals))
    return outcome


def _with_any_sizes(
    fn: Callable[..., Any], arguments: Any, build: Build, shapes: Any, attach: bool
) -> tuple[Variant | Refusal, Run]:
    kept: set[int] = set()
    later: list[torch.Tensor] = []
    dynamic = True
    while True:
        run = Run(fn, arguments, dynamic=dynamic, kept=kept, shapes=shapes, read_in_backward=later)
        outcome: Variant | Refusal
        try:
            outcome = Variant(run, build, attach=attach)
        except Exception as error:
            outcome = _refusal(run, error)
        if shared := run.also_closed_over():
            kept = kept | shared
        elif not later and (later := run.read_in_backward()):
            continue
        elif isinstance(outcome, Refusal) and outcome.may_be_a_mistake and dynamic:
            # Some of PyTorch works only on sizes that are plain numbers.
            dynamic = False
        else:
            return outcome, run


def _refusal(run: Run, error: Exception) -> Refusal:
    reason = next(iter(run.refusals()), error)
    if not isinstance(reason, Untraceable):
        summary = str(error).partition("\n")[0]
        reason = Untraceable(
            f"cannot run on tensors that hold no data ({type(error).__name__}: {summary})",
            where=_last_user_line(error),
        )
        reason.__cause__ = error
    guard = Guard(run, [], ignored=run.changes)
    set_up = run.finished and not run.refusals() and bool(run.changes)
    set_up = set_up and all(map(_may_be_set_up, run.changes))
    set_up = set_up or any(map(is_lazy, run.state.tensors()))
    # A library may log a notice on its first call only.
    set_up = set_up or "-packages" in reason.where.file
    if run.changes and run.finished and not run.refusals():
        reason = described(next((c for c in run.changes if not _may_be_set_up(c)), run.changes[0]))
    # The frames of a traceback would keep the arguments alive.
    return Refusal(reason.with_traceback(None), guard, reason.__cause__ is not None, set_up)


def _may_be_set_up(change: Read) -> bool:
    if change.place is places.DRAWS:
        return False
    if not is_user_file(change.where.file) or "-packages" in change.where.file:
        return True
    empty = change.value is None or change.value is places.MISSING or type(change.value) is bool
    return empty or change.place in (places.KEYS, places.MEMBERS)


def _last_user_line(error: BaseException) -> Location | None:
    found, entry = None, error.__traceback__
    while entry is not None:
        if is_user_file(file := entry.tb_frame.f_code.co_filename):
            found = Location(file, entry.tb_lineno)
        entry = entry.tb_next
    return found
