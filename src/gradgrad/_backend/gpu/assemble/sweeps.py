"""Orders the loops of an elementwise instruction, and shares its reductions among threads."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from gradgrad._backend.codegen.storage import coalesced
from gradgrad._backend.gpu.instructions import THREADS, WARP, Access, Local, Lookup, Sweep, Written
from gradgrad._ir.graph import Size
from gradgrad._ir.sizes import Estimate

Terms = Sequence[tuple[Any, ...]]

_LONG = 8  # A thread that would reduce this many values gains from the help of other warps.


def sweeps_of(
    extents: Sequence[Size],
    terms: Terms,
    inputs: Sequence[Access],
    outputs: Sequence[Written],
    estimate: Estimate,
) -> list[Sweep]:
    """Instructions for these outputs. The last of `extents` is the tile's rows.

    Outputs that reduce different axes need different threads, so each kind gets its own sweep.
    """
    by_axes: dict[tuple[int, ...], list[Written]] = defaultdict(list)
    for output in outputs:
        if output.combine not in ("store", "clear"):
            strides, row = output.access.strides, len(extents) - 1
            still = [axis for axis in range(row) if strides[axis] == 0]
            by_axes[(*still, *[row] * (output.combine == "rows"))].append(output)
    stores = [output for output in outputs if output.combine in ("store", "clear")]
    by_axes[next(iter(by_axes), ())] += stores
    return [
        one_sweep(extents, axes, *_needed(terms, inputs, own), estimate)
        for axes, own in by_axes.items()
    ]


def _needed(
    terms: Terms, inputs: Sequence[Access], outputs: Sequence[Written]
) -> tuple[Terms, list[Access], list[Written]]:
    """The same, with only the terms and inputs that `outputs` need."""
    live = {output.term for output in outputs}
    for i in reversed(range(len(terms))):
        if i in live and terms[i][0] not in ("input", "number"):
            live.update(terms[i][2:])
    places = {old: new for new, old in enumerate(sorted(live))}
    kept: list[tuple[Any, ...]] = []
    read: list[Access] = []
    for function, dtype, *arguments in map(terms.__getitem__, places):
        if function == "input":
            read.append(inputs[arguments[0]])
            arguments = [len(read) - 1]
        elif function != "number":
            arguments = [places[i] for i in arguments]
        kept.append((function, dtype, *arguments))
    return kept, read, [output._replace(term=places[output.term]) for output in outputs]


def one_sweep(
    extents: Sequence[Size],
    reduced: Collection[int],
    terms: Terms,
    inputs: Sequence[Access],
    outputs: Sequence[Written],
    estimate: Estimate,
    lookup: Lookup | None = None,
) -> Sweep:
    operands, row = [*inputs, *(output.access for output in outputs)], len(extents) - 1
    order = _coarsest_first(extents, operands, estimate)
    runs: list[list[int]] = []
    for axes in ([a for a in order if a not in reduced], [a for a in order if a in reduced]):
        # The rows stay an axis of their own, since the last tile may not use them all.
        at = axes.index(row) if row in axes else len(axes)
        runs += [axes[:at], axes[at : at + 1], axes[at + 1 :]]
    merged, operands, counts = coalesced(extents, operands, *runs)
    written = [o._replace(access=a) for o, a in zip(outputs, operands[len(inputs) :], strict=True)]
    kept, row_axis = sum(counts[:3]), sum(counts[:4]) if row in reduced else counts[0]
    sweep = Sweep(merged, kept, row_axis, terms, operands[: len(inputs)], written, lookup)
    if reduced:
        _share_reductions(sweep, order[-1] in reduced, estimate)
    return sweep


def _coarsest_first(
    extents: Sequence[Size], operands: Sequence[Access], estimate: Estimate
) -> list[int]:
    """Neighbouring threads take neighbours along the last axis, so that should be the densest."""
    row = len(extents) - 1
    arrays = [operand for operand in operands if operand.is_by_row]
    steps = [sum(abs(estimate(o.strides[a])) for o in arrays or operands) for a in range(row)]
    by_row = [min(abs(estimate(d.stride)) for d in o.digits if d.counter == "row") for o in arrays]
    steps.append(sum(by_row))
    return sorted(range(row + 1), key=lambda axis: (extents[axis] != 1, -steps[axis]))


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _share_reductions(sweep: Sweep, is_finest_reduced: bool, estimate: Estimate) -> None:
    results = estimate(*sweep.extents[: sweep.kept])
    values = estimate(*sweep.extents[sweep.kept :])
    if is_finest_reduced:
        spacing, fewest = 1, min(WARP, _power_of_two_from(estimate(sweep.extents[-1])))
    else:
        spacing, fewest = min(WARP, _power_of_two_from(estimate(sweep.extents[sweep.kept - 1]))), 1
    in_one_warp = WARP // spacing
    most = THREADS // spacing if values >= _LONG * in_one_warp else in_one_warp
    to_fill = max(1, THREADS // _power_of_two_from(results))
    lanes = max(fewest, min(most, to_fill, _power_of_two_from(values)))
    sweep.lanes, sweep.spacing = lanes, spacing if lanes > 1 else 1
    if lanes > in_one_warp:
        sweep.exchanges = [
            Local(THREADS * sweep.terms[term][1].itemsize, 0, 0)
            for _, term, combine in sweep.outputs
            if combine != "store"
        ]
