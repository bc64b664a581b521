"""`scan` as one noted call, whose body is the step."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from gradgrad._effects.state import Reach
from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._record.nested import Closure, bound, capture, note_with_body, record_or_run
from gradgrad._record.noise import Noise
from gradgrad._record.operators import first_slice
from gradgrad._record.templates import Parts
from gradgrad._scan.loop import loop
from gradgrad._scan.purity import refusing_python_effects
from gradgrad._scan.scan import scan, scan_with
from gradgrad._scan.steps import Tensors, python_loop
from gradgrad._torch.interception import without_innermost_mode

# How many steps are tried for one that can stand for all that follow.
_MOST_TRIES = 4


@wraps(scan)
def recorded_scan(
    step: Any, carry: Any, xs: Any = None, *, length: int | None = None, recompute: bool = False
) -> Any:
    run = lambda: scan(step, carry, xs, length=length, recompute=recompute)  # noqa: E731
    if (mode := recording_mode()) is None or not callable(step):
        return run()

    def record() -> Any:
        def run_loop(flat: Any, carries: Tensors, inputs: Tensors, steps: int) -> Any:
            return _noted_loop(mode, step, flat, carries, inputs, steps, recompute)

        return scan_with(run_loop, refusing_python_effects, step, carry, xs, length)

    return record_or_run(mode, step, Parts((carry, xs)).tensors, record, run)


recorded_scan.__module__ = "gradgrad"


def _noted_loop(
    mode: RecordingMode,
    step: Any,
    flat: Any,
    carries: Tensors,
    xs: Tensors,
    length: int,
    recompute: bool,
    tries: int = _MOST_TRIES,
) -> tuple[Tensors, Tensors]:
    # The body runs the step's Python once, which will do only if that has no effects.
    if length < 2 or not tries or (state := Reach([step])).unknown is not None:
        return python_loop(flat, carries, xs, (), length, False)
    holds = state.holds
    given = [bound(mode, Tensor.clone, carry) for carry in carries]
    slices = [bound(mode, first_slice, x, 0) for x in xs]
    noise = Noise()
    captured = capture(
        mode, lambda: flat(given, slices, ()), [*given, *slices], exact=False, noise=noise
    )
    following, first = captured.result
    # `q.requires_grad_()` makes a leaf of a first carry with no history, and must not cut the next.
    is_odd_one = captured.nesting.asks_history and any(
        old.requires_grad != new.requires_grad for old, new in zip(carries, following, strict=True)
    )
    if not (is_pure := holds()) or is_odd_one:
        rest = following, [x[1:] for x in xs], length - 1, recompute
        last, ys = _noted_loop(mode, step, flat, *rest, tries - 1 if is_pure else 0)
        return last, [torch.cat([y[None], more]) for y, more in zip(first, ys, strict=True)]
    places, draws = _draws_for_every_step(mode, captured, noise, length)
    operands = list(carries), list(xs), draws, places, length, recompute
    return note_with_body(mode, _loop, captured, operands)


def _draws_for_every_step(
    mode: RecordingMode, captured: Closure, noise: Noise, length: int
) -> tuple[Any, list[Tensor]]:
    """Repeat the step's draws in eager mode's order. Also gives their places among its inputs."""
    if not noise.draws:
        return (), []
    free = {id(s.snapshot.tensor): place for place, s in enumerate(captured.free) if not s.op}
    first = [y for _, made in noise.draws for y in made]
    used = [column for column, y in enumerate(first) if id(y) in free]
    done = [first]

    def make() -> list[Tensor]:
        steps, done[:] = done[:], []
        steps += [
            [y for draw, _ in noise.draws for y in draw()] for _ in range(length - len(steps))
        ]
        return [torch.stack([step[column] for step in steps]) for column in used]

    # To a scan around this one, the draws of all these steps are one draw.
    for outer in mode.recorder.noises():
        del outer.draws[-len(noise.draws) :]
    with without_innermost_mode():
        return [str(free[id(first[column])]) for column in used], mode.recorder.draw(make)


def _loop(body: Any, carries: Tensors, xs: Tensors, noise: Tensors, *rest: Any) -> Any:
    places, length, recompute = rest

    def step(carries: Tensors, slices: Tensors, _: Tensors) -> Any:
        drawn = dict(zip(map(int, places), slices[len(xs) :], strict=True))
        # As aliases, the parts of the carry are independent, even if one was made from another.
        carries = [part.view_as(part) if part.requires_grad else part for part in carries]
        return body(carries, slices[: len(xs)], instead=drawn)

    return loop(step, carries, [*xs, *noise], (), length, recompute=recompute)
