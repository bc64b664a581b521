"""Traces a recording with its nested gradients in Taylor mode, if that is the same and cheaper.

A survey first runs the recording with blanks for the derivatives, to see which sums of them are
used. The real trace is watched in the same way, and counts only if it uses the same.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._effects.walk import leaves_below
from gradgrad._record.recording import Structure
from gradgrad._record.traces import Trace
from gradgrad._rewrite.gradients import Gradients, Supply, blank
from gradgrad._rewrite.passes import TaylorPass, passes_of
from gradgrad._rewrite.supply import FromChannels

_MOST_SURVEYS = 3


class Rewritten(NamedTuple):
    trace: Trace
    outputs: list[Tensor]
    account: str


def in_taylor_mode(
    structure: Structure, numbers: Sequence[Any], labels: Sequence[Any], outputs: Sequence[int]
) -> Rewritten | None:
    """The trace of `structure`, and its values at `outputs`. None: keep reverse mode."""

    def run(
        supply: Supply, spared: Collection[int]
    ) -> tuple[Trace, list[Tensor], list[TaylorPass]]:
        trace = Trace(structure, numbers, labels)
        gradients = Gradients(trace.tracer, supply, spared)
        with trace.running(), gradients.running():
            values = structure.replay(trace.inputs, trace.numbers, outputs)
        gradients.finish(values)
        return trace, values, passes_of(gradients)

    def reached_in_reverse_mode() -> list[frozenset[int]]:
        """For each output, the inputs that would get a gradient from it, if only one of zeros."""
        trace = Trace(structure, numbers, labels)
        with trace.running():
            values = structure.replay(trace.inputs, trace.numbers, outputs)
        return leaves_below(values, trace.inputs)

    if sum(getattr(op, "func", None) is torch.autograd.grad for op, _ in structure.calls) < 2:
        return None
    spared: set[int] = set()
    # Whatever goes wrong, the plain trace has the answer or the error.
    with suppress(Exception):
        for _ in range(_MOST_SURVEYS):
            passes = run(blank, spared)[2]
            if not any(each.pays for each in passes):
                break
            if losers := [each for each in passes if not each.pays]:
                spared.update(*(each.calls for each in losers))
                continue
            trace, values, needed = run(FromChannels(passes), spared)
            is_same = needed == passes
            if is_same and any(each.may_omit_zeros for each in passes):
                is_same = leaves_below(values, trace.inputs) == reached_in_reverse_mode()
            return Rewritten(trace, values, _account(passes)) if is_same else None
    return None


def _account(passes: Sequence[TaylorPass]) -> str:
    calls = len(set().union(*(each.calls for each in passes)))
    channels = sum(len(each.plan.channels.orders) for each in passes)
    return (
        f"{calls} calls of autograd.grad are computed in Taylor mode, by {channels} "
        f"channel{'s' * (channels != 1)} in place of {sum(each.reverse_cost for each in passes)} "
        "passes in reverse mode."
    )
