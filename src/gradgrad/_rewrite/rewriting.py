"""Traces a recording in a form that is the same and cheaper: in Taylor mode, or rolled up.

For Taylor mode, a survey first runs the recording with blanks for the derivatives, to see which
sums of them are used. The real trace is watched in the same way, and counts only if it uses the
same.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgrad._effects.walk import leaves_below
from gradgrad._record.recording import Structure
from gradgrad._record.traces import Trace
from gradgrad._rewrite.gradients import Gradients, Supply, blank
from gradgrad._rewrite.passes import TaylorPass, passes_of
from gradgrad._rewrite.rolling import rolled
from gradgrad._rewrite.supply import FromChannels

HEAVIEST = 30_000  # In ATen operators. A longer graph takes minutes to build.
_MOST_SURVEYS = 3
# A loop that could be rolled up goes to Taylor mode only if that leaves a short graph, or one with
# so few operators for each turn that reverse mode cannot be repeating the network.
_SHORT, _ROOM = 1500, 24

_weights: WeakKeyDictionary[Structure, int] = WeakKeyDictionary()


class Rewritten(NamedTuple):
    trace: Trace
    outputs: list[Tensor]
    account: str


def rewritten(
    structure: Structure, numbers: Sequence[Any], labels: Sequence[Any], outputs: Sequence[int]
) -> Rewritten | None:
    """The trace of `structure`, and its values at `outputs`. None: trace it as it is."""
    loop = rolled(structure, numbers, labels, outputs)
    # Taylor mode merges the derivatives of a sum, such as a Laplacian, which lanes cannot.
    if structure.weight <= HEAVIEST and (loop is None or loop.nests):
        longest = inf if loop is None else structure.weight - loop.saving + _ROOM * loop.turns
        if found := _in_taylor_mode(structure, numbers, labels, outputs, max(longest, _SHORT)):
            return found
    if loop is not None:
        # Whatever goes wrong, the plain trace has the answer or the error.
        with suppress(Exception):
            trace = Trace(structure, numbers, labels)
            with trace.running():
                values = loop.replay(trace.inputs, trace.numbers)
            return Rewritten(trace, values, loop.account())
    return None


def weight_to_trace(structure: Structure, numbers: Sequence[Any]) -> int:
    """About how many operators a trace of `structure` takes, once its loops are rolled up."""
    if structure not in _weights:
        last = [len(structure.calls) - 1]
        loop = rolled(structure, numbers, [None] * len(numbers), last)
        _weights[structure] = structure.weight - (loop.saving if loop else 0)
    return _weights[structure]


def _in_taylor_mode(
    structure: Structure,
    numbers: Sequence[Any],
    labels: Sequence[Any],
    outputs: Sequence[int],
    longest: float,
) -> Rewritten | None:
    def run(
        supply: Supply, spared: Collection[int]
    ) -> tuple[Trace, list[Tensor], list[TaylorPass]]:
        trace = Trace(structure, numbers, labels)
        gradients = Gradients(trace.tracer, supply, spared, longest if supply is blank else inf)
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
