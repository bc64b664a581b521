"""`inert_term`: a term whose gradient goes to weights that are made anew each time."""

from collections.abc import Iterator

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.births import Birth
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import KernelRun, UserCall


def first_readers(run: WatchedRun) -> dict[Tensor, UserCall]:
    """For each leaf of the loss's graph, the first call that computes with it."""
    first: dict[KernelRun, UserCall] = {}
    for op in run.ops:
        if op in run.used and not op.stopped:
            for parent in op.parents:
                first.setdefault(parent, op.call)
    return {x: first.get(run.kernels.writer(x), run.places.start) for x in run.leaves}


def throwaway_weights(run: WatchedRun) -> Iterator[Finding]:
    """For one evaluation of a function. In a program, it shows over several steps."""
    if not run.births.of:
        return
    # A layer that the model keeps may be one that it builds on its first call alone.
    kept = {weight for _, module in run.subject.modules for weight in module.parameters()}
    for x, reader in first_readers(run).items():
        birth = run.births.of.get(x)
        is_used = x in run.derivatives.points or x in run.calls.gradients_read
        if birth is not None and (birth.is_copy or not (is_used or x in kept)):
            yield made_anew(run, birth, reader)


def made_anew(run: WatchedRun, birth: Birth, reader: UserCall) -> Finding:
    if birth.is_copy:
        cause = (
            "This makes a copy of the weights, and part of the loss runs through the copy. The "
            "gradient of that part goes to the copy, and the model gets none of it."
        )
        cure = "Call the model itself, with other weights if need be:"
    else:
        cause = (
            "This makes new weights each time, and the loss runs through them. Their gradient is "
            "thrown away with them, so that part of the loss trains nothing that lasts."
        )
        cure = "Build the network once, before the loop. To call it with other weights, write:"
    return wording.finding(
        run,
        "inert_term",
        birth.call(reader),
        cause,
        cure,
        "    torch.func.functional_call(model, weights, x)",
        "If a constant is meant, say so: `other.requires_grad_(False)`.",
    )
