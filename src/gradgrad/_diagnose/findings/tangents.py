"""`wrong_derivative`, for the value of a forward-mode derivative inside the loss.

A wrong tangent makes the loss itself wrong, while its gradient may be true to that wrong loss. So
each forward-mode pass is repeated with its primals moved along their tangents.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.ledger import COARSE, FINE, SIDES, Scale, centred
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.places import in_custom_forward
from gradgrad._diagnose.watch.record import KernelRun, UserCall, upstream
from gradgrad._diagnose.watch.shadow import Constants, Diverged
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.watchers import Arguments, Watcher
from gradgrad._torch.functorch import transform_depth, unwrapped
from gradgrad._torch.pytree import tensors_in

# A loop over directions repeats one pass many times, and the first few stand for the rest.
_MOST_PASSES = 4


def forward_passes(run: WatchedRun) -> int:
    """How many of the loss's forward-mode passes to examine."""
    ops = [op for op in run.ops[: run.forward_ops] if op.call.in_forward_mode]
    # `no_grad` stops no tangent, so the values that it holds are no constants to forward mode.
    if any(op.stopped and op.name != "detach" for op in ops):
        return 0
    return min(_MOST_PASSES, sum(d.call.name == "unpack_dual" for d in run.derivatives.taken))


def wrong_tangents(subject: Subject, passes: int) -> list[Finding]:
    for index in range(passes):
        try:
            if _first_wrong(subject, index, everywhere=False):
                found = _first_wrong(subject, index, everywhere=True)
                return [_finding(*found)] if found else []
        except Diverged:
            break
    return []


class _ForwardPass:
    """Moves the primals of one pass, and notes primal and tangent at its end, or `everywhere`."""

    def __init__(self, run: WatchedRun, index: int, distance: float, everywhere: bool) -> None:
        self.ops: list[KernelRun] = []
        # The last axis holds a primal and its tangent, so that `vmap` lays both out alike.
        self.pairs: list[Tensor] = []
        self._run, self._index, self._distance, self._everywhere = run, index, distance, everywhere
        self._begun = 0
        # For each depth of transforms: the number of its latest pass, and whether that is open.
        self._passes: dict[int, tuple[int, bool]] = {}

    def before(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        name, depth = getattr(func, "__name__", ""), transform_depth()
        number, is_open = self._passes.get(depth, (-1, False))
        wanted = name == "_unpack_dual" or (self._everywhere and is_open and name != "__get__")
        if name == "_make_dual":
            if not is_open:
                number, self._begun = self._begun, self._begun + 1
                self._passes[depth] = number, True
            if number == self._index:
                args = (args[0] + self._distance * args[1], *args[1:])
        elif wanted and number == self._index and not in_custom_forward():
            self._note(tensors_in(args))
        if name == "_unpack_dual":
            self._passes[depth] = number, False
        return args, kwargs

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in filter(Tensor.is_floating_point, tensors):
            primal, tangent = unpack_dual(tensor)
            tangent = torch.zeros_like(primal) if tangent is None else tangent
            pair = unwrapped(torch.stack([primal, tangent], -1))
            with self._run.kernels.paused():
                self.ops.append(self._run.kernels.writer(tensor))
                self.pairs.append(self._run.shadows.read(pair).detach())


def _first_wrong(
    subject: Subject, index: int, *, everywhere: bool
) -> tuple[WatchedRun, KernelRun] | None:
    """The op that makes the first wrong tangent of a pass, with its evaluation."""
    constants = Constants()

    def observe(distance: float) -> tuple[WatchedRun, _ForwardPass]:
        with WatchedRun(subject, wide=True, constants=constants) as run:
            seen = _ForwardPass(run, index, distance, everywhere)
            run.forward(Watcher(seen.before))
        constants.rewind()
        return run, seen

    def wrong_entries(scale: Scale) -> list[Tensor]:
        sides = [observe(side * scale.step)[1].pairs for side in SIDES]
        if any([p.shape for p in side] != [p.shape for p in here.pairs] for side in sides):
            raise Diverged
        return [_wrong(*pairs, scale=scale) for pairs in zip(here.pairs, *sides, strict=True)]

    run, here = observe(0.0)
    fine = wrong_entries(FINE)
    if not any(entries.any() for entries in fine):
        return None
    # Rounding misleads the fine step, and kinks the coarse one, but not both at one entry.
    verdicts = zip(here.ops, fine, wrong_entries(COARSE), strict=True)
    return next(((run, op) for op, one, other in verdicts if (one & other).any()), None)


def _wrong(here: Tensor, *sides: Tensor, scale: Scale) -> Tensor:
    primal, tangent = here.unbind(-1)
    left, right = (
        (p[..., 0] - primal) / (s * scale.step) for p, s in zip(sides, SIDES, strict=True)
    )
    error = (centred(left, right) - tangent).abs()
    size = (left.abs() + tangent.abs()).nan_to_num(0.0, 0.0).max() if primal.numel() else 0.0
    allowed = scale.tolerance * size + scale.rounding * primal.abs() / scale.step
    return (error > allowed) & ((left - right).abs() <= scale.unevenness * error)


def _finding(run: WatchedRun, op: KernelRun) -> Finding:
    call = op.call
    # An outer pass sees nothing of what happens inside an inner one.
    inner = [d.results[0] for d in run.derivatives.taken if d.call.name == "unpack_dual"]
    if not (before := upstream([op])).isdisjoint(run.writers(inner)):
        call = _doubtful([s.call for s in run.ops if s in before]) or call
    cause = (
        f"A forward-mode derivative through {wording.subject_of(run, call)} disagrees with finite "
        "differences, so the loss itself has the wrong value."
    )
    cure = "Take it with `gg.jvp`, which is built on reverse mode:\n    gg.jvp(f, (x,), (v,))"
    return wording.finding(run, "wrong_derivative", call, cause, cure)


def _doubtful(calls: list[UserCall]) -> UserCall | None:
    suspects = [call for call in calls if call.in_forward_mode]
    custom = (call for call in suspects if call.is_custom)
    return next(custom, None) or next(filter(wording.has_twin, suspects), None)
