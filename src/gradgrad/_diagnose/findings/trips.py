"""Values that leave PyTorch, and come back into what is differentiated without their graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.flow import flows
from gradgrad._diagnose.watch.record import Export, KernelRun, passes_change, upstream
from gradgrad._ir.location import Location
from gradgrad._torch.functorch import unwrapped

_AS_ARRAY = (
    "This tensor leaves PyTorch for NumPy or Python, and what is computed from it comes back into "
    "the loss without a graph. The derivative through it is lost.",
    "Write the step in torch operations, such as `torch.sin(x)` for `np.sin`, or as a custom "
    "Function. If a constant is meant, say so:",
    "    with torch.no_grad():",
    "        constant = torch.from_numpy(step(x.detach().numpy()))",
)
_AS_NUMBER = (
    "This tensor becomes a Python number, as it does in `float` and in every function of `math`, "
    "and comes back into the loss without a graph. The derivative through it is lost.",
    "Write the step in torch operations:",
    "    torch.exp(weight)  # for math.exp(weight)",
    "If a constant is meant, say so with `.item()` or `.detach()`.",
)


def trips(run: WatchedRun) -> dict[Finding, bool]:
    """Each finding, with whether all that it loses is a gradient of the weights."""
    found: dict[Finding, bool] = {}
    for export in {
        (e.call.location, run.can_repeat or e.call.stack): e for e in run.calls.exports
    }.values():
        sources = upstream([export.source], _is_live)
        of_weights = not sources.isdisjoint(run.own_weight_ops)
        in_slope = run.differentiated(sources)
        needed = (run.used if of_weights else set()) | in_slope
        if not needed:
            continue
        if not run.can_repeat:
            returns = _seems_to_return(run, export, needed)
        elif export.is_number:
            returns = _number_returns(run, export, sources, of_weights)
        else:
            returns = _array_returns(run, export, needed)
        if returns:
            lines = _AS_NUMBER if export.is_number else _AS_ARRAY
            is_of_slope = (
                of_weights and not run.can_repeat and _seems_to_return(run, export, in_slope)
            )
            finding = wording.finding(run, "not_differentiable", export.call, *lines)
            found[finding] = of_weights and not is_of_slope
    return found


def _is_live(op: KernelRun) -> bool:
    """Whether `op` would pass a derivative on, but for the `.detach()` that NumPy demands."""
    is_gradient = op.dropped_by is not None and op.dropped_by.name == "backward"
    return op.name == "detach" or (passes_change(op) and not is_gradient)


def _array_returns(run: WatchedRun, export: Export, needed: set[KernelRun]) -> bool:
    places = [i for i, (op, _) in enumerate(run.kernels.imports) if op in needed]

    def imports(again: WatchedRun) -> list[Tensor]:
        return [x for i, (_, x) in enumerate(again.kernels.imports) if i in places]

    return bool(places) and _changes(run, export.call.location, imports)


def _number_returns(
    run: WatchedRun, export: Export, sources: set[KernelRun], of_weights: bool
) -> bool:
    evaluations = enumerate(run.derivatives.evaluations)
    places = [i for i, found in evaluations if not sources.isdisjoint(found.by)]

    def results(again: WatchedRun) -> list[Tensor]:
        evaluations = enumerate(again.derivatives.evaluations)
        outputs = [y for i, found in evaluations if i in places for y in found.outputs]
        return [again.loss, *outputs] if of_weights else outputs

    return _changes(run, export.call.location, results)


def _changes(
    run: WatchedRun, export: Location, observe: Callable[[WatchedRun], list[Tensor]]
) -> bool:
    """Whether any of the observed tensors changes when what is exported does."""

    def observed(perturbed: Location | None) -> list[Tensor]:
        with WatchedRun(run.subject, wide=True) as again:
            again.calls.perturbed = perturbed
            again.forward()
            return [again.shadows.read(unwrapped(x).detach()).clone() for x in observe(again)]

    first, second, perturbed = observed(None), observed(None), observed(export)
    # A tensor that differs of its own accord, such as noise, proves nothing.
    return any(
        torch.equal(a, b) and not torch.equal(a, c)
        for a, b, c in zip(first, second, perturbed, strict=False)
    )


def _seems_to_return(run: WatchedRun, export: Export, needed: set[KernelRun]) -> bool:
    """For a program that cannot run again: whether its source code brings the value back."""
    later = (op for op in needed if op.number > export.number and not op.order)
    ends = {op.call.stack for op in later if op.name == "import" or op.call.reads_number}
    return any(flows(export.call.stack, end) for end in ends)
