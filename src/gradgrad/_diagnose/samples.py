"""Calls that a program's own gradient cannot vouch for, tried alone once the program has stopped.

A wrong derivative by the points makes the loss itself wrong, while its gradient may be true to that
wrong loss. And a Function that computes in NumPy hides from the float64 values. A function can be
evaluated again to find both, so each such call is made into a small function of its own.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._diagnose.check import check
from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.live import LiveRun
from gradgrad._diagnose.watch.record import (
    InnerDerivative,
    KernelRun,
    Sample,
    downstream,
    passes_change,
    upstream,
)
from gradgrad._torch.pytree import map_tensors, tensors_in


class SampleTrial(NamedTuple):
    """A sample, and the derivative that the program needs of it."""

    sample: Sample
    # The places, among the sample's tensors, of those that the derivative is by.
    moving: tuple[int, ...]
    order: int
    is_forward: bool
    # Where a finding is to point.
    place: Finding

    @property
    def key(self) -> Any:
        """A layer that is used many times is tried once for each line."""
        return self.sample.func, self.place.where, self.moving, self.order, self.is_forward


def trials(run: LiveRun, last: InnerDerivative | None) -> Iterator[SampleTrial]:
    """The trials for the loss of `run`. `last` is its own pass, if that is for a derivative."""
    samples = list((run.calls.functions.samples or {}).values())
    if not samples:
        return
    behind = upstream([run.kernels.writer(run.loss)])
    used = [taken for taken in run.derivatives.taken if behind & {*run.writers(taken.results)}]
    derivatives = [
        (taken, downstream(run.ops, taken.call.by) & upstream(taken.of, passes_change))
        for taken in (*used, *filter(None, [last]))
        if taken.order and not taken.call.in_forward_mode
    ]
    for sample in samples:
        own = [op for op in run.ops if op.call is sample.call]
        place = wording.finding(run, "wrong_derivative", sample.call)
        needs = [(_places(sample, way), taken.order) for taken, way in derivatives if way & {*own}]
        if needs:
            moving = sorted({place for places, _ in needs for place in places})
            highest = max(op.order for op in own) + (last is not None)
            order = max(1, min(highest, max(order for _, order in needs)))
            # PyTorch's own first derivatives are not in doubt.
            if order > 1 or sample.call.is_custom:
                yield SampleTrial(sample, tuple(moving), order, False, place)
        if passes := [
            found for by in sample.primals if (found := _places(sample, downstream(run.ops, by)))
        ]:
            yield SampleTrial(sample, tuple(sorted(set().union(*passes))), len(passes), True, place)
        if any(op.opaque for op in own) and not run.used.isdisjoint(own):
            yield SampleTrial(sample, _places(sample, run.moving), 1, False, place)


def _places(sample: Sample, ops: set[KernelRun]) -> tuple[int, ...]:
    tensors = tensors_in((sample.args, sample.kwargs))
    pairs = enumerate(zip(tensors, sample.writers, strict=True))
    return tuple(i for i, (x, writer) in pairs if writer in ops and x.is_floating_point())


def tried(trial: SampleTrial) -> list[Finding]:
    """Call this where nothing is watched."""
    orders = [trial.order] if trial.is_forward else range(1, trial.order + 1)
    for order in orders if trial.moving else ():
        try:
            report = check(_as_loss(trial, order))
        except Exception:  # The call may need state that the program has since let go of.
            return []
        for found in report.findings:
            if found.kind == "wrong_derivative":
                message = "\n".join(filter(None, [trial.place.message, found.message]))
                return [dataclasses.replace(trial.place, message=message)]
    return []


def _as_loss(trial: SampleTrial, order: int) -> Callable[[], Tensor]:
    """A loss whose gradient takes the derivative of this order, or whose value does if forward."""
    sample = trial.sample
    given = tensors_in((sample.args, sample.kwargs))
    leaves = [given[place].requires_grad_() for place in trial.moving]

    def call(*moved: Tensor) -> Tensor:
        swapped = {id(leaf): x for leaf, x in zip(leaves, moved, strict=True)}

        def argument(x: Tensor) -> Tensor:
            # A Function may write to its input, which a leaf does not allow.
            x = swapped.get(id(x), x)
            return x if isinstance(x, torch.nn.Parameter) else x.clone()

        args, kwargs = map_tensors(argument, (sample.args, sample.kwargs))
        with higher_order() if sample.has_twins else nullcontext():
            # Only inside the block does `apply` suit `torch.func`.
            func = getattr(sample.func, "apply", sample.func)
            return _blend(tensors_in(func(*args, **kwargs)))

    def forward(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *xs: torch.func.jvp(f, xs, tuple(map(_pattern, leaves)))[1]

    def reverse(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *xs: _blend(
            torch.autograd.grad(f(*xs), xs, create_graph=True, materialize_grads=True)
        )

    f: Callable[..., Tensor] = call
    for _ in range(order if trial.is_forward else order - 1):
        f = forward(f) if trial.is_forward else reverse(f)
    return lambda: f(*leaves)


def _blend(tensors: Any) -> Tensor:
    """One number, in which each entry has a weight of its own, so that no error cancels."""
    inexact = [y for y in tensors if y.is_floating_point()]
    return torch.stack([(y * _pattern(y)).sum().double() for y in inexact]).sum()


def _pattern(like: Tensor) -> Tensor:
    numbers = torch.arange(1, like.numel() + 1, device=like.device) % 1009
    return (numbers * numbers % 23 / 11 - 0.95).to(like.dtype).view(like.shape)
