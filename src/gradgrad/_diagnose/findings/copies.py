"""`inert_term`: a term whose gradient goes to a copy of the network that nothing trains."""

from torch import Tensor, nn

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.record import upstream

_COPYING = ("clone", "copy_", "_to_copy", "detach")


def copies_trained(run: WatchedRun) -> list[Tensor]:
    """The parameters of the loss's graph that were made, in this run, from other weights."""
    found: list[Tensor] = []
    for x in run.leaves:
        if isinstance(x, nn.Parameter) and x not in run.kernels.outside:
            writer = run.kernels.writer(x)
            # In a whole program, each weight is at last made from others, by the optimizer.
            through = None if run.can_repeat else lambda op: op.name in _COPYING
            if not upstream([writer], through).isdisjoint(run.weight_ops - {writer}):
                found.append(x)
    return found


def throwaway_copy(run: WatchedRun, parameter: Tensor) -> Finding:
    return wording.finding(
        run,
        "inert_term",
        run.kernels.writer(parameter).call,
        "This makes a copy of the weights, and part of the loss runs through the copy. The "
        "gradient of that part goes to the copy, and the model gets none of it.",
        "Call the model itself, with other weights if need be:",
        "    torch.func.functional_call(model, weights, x)",
        "If a constant is meant, say so: `copy.requires_grad_(False)`.",
    )
