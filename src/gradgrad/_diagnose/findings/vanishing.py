"""`vanishing_derivative`: a derivative in the loss that is zero whatever the weights."""

from collections.abc import Callable

from torch import Tensor

from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.slopes import move
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.nearby import Nearby
from gradgrad._diagnose.watch.record import InnerDerivative, KernelRun, passes_change, upstream
from gradgrad._torch.functorch import unwrapped

_HIGHER_OPERATORS = ("hessian", "laplacian", "partials", "taylor", "hvp")
# These give several terms that stand alone. Among the results of others, some are truly zero.
_TERMS = ("partials", "taylor")
_PIECEWISE_LINEAR = ("relu", "leaky_relu", "prelu", "rrelu", "relu6", "hardtanh", "abs")


def vanishing_derivatives(run: WatchedRun) -> Callable[[], list[Finding]]:
    """A function that gives the findings, to be called once `run` is over."""
    suspects = {key: found for key in _zeros(run) if (found := _finding(run, *key))}
    subject, weights = run.subject, run.weights
    if isinstance(nearby := run.shadows, Nearby):
        kept = [suspects[key] for key in _zeros(run, nearby.sides[0].read) if key in suspects]
        return lambda: kept

    def confirmed() -> list[Finding]:
        if not suspects:
            return []
        # A layer that starts at zero gives zeros too, but only until the first step.
        with WatchedRun(subject, wide=True) as moved:
            move(moved, weights, seed=0, distance=1e-3)
            moved.forward()
            return [suspects[key] for key in _zeros(moved) if key in suspects]

    return confirmed


def _zeros(
    run: WatchedRun, read: Callable[[Tensor], Tensor] = Tensor.detach
) -> list[tuple[int, int]]:
    """The results that are all zeros, as (derivative, result)."""
    found = []
    for i, taken in enumerate(run.derivatives.taken):
        zero = [x is None or not read(unwrapped(x)).to_dense().any() for x in taken.results]
        if not taken.internal and (taken.operator in _TERMS or all(zero)):
            found += [(i, j) for j, is_zero in enumerate(zero) if is_zero]
    return found


def _finding(run: WatchedRun, index: int, position: int) -> Finding | None:
    taken = run.derivatives.taken[index]
    result = taken.results[position]
    if result is not None and (not result.numel() or run.kernels.writer(result) not in run.used):
        return None
    sources = upstream(taken.of, passes_change)
    if sources.isdisjoint(run.weight_ops):
        return None
    if taken.inputs and _is_apart(run, taken):
        return wording.finding(
            run,
            "vanishing_derivative",
            taken.call,
            "This derivative is zero because the output was not computed from the tensor that it "
            "is by. A slice taken apart from the forward pass is another tensor.",
            "Differentiate by the model's whole input, and slice the result:",
            "    u_x = torch.autograd.grad(u.sum(), xt, create_graph=True)[0][:, :1]",
        )
    if taken.order < 2 and taken.operator not in _HIGHER_OPERATORS:
        return None
    return _flat_model(run, taken, sources)


def _is_apart(run: WatchedRun, taken: InnerDerivative) -> bool:
    """Whether the results are zeros that `materialize_grads` put in place of nothing."""
    results = run.writers(taken.results)
    return (
        bool(results)
        and all(not op.order and not op.parents for op in results)
        and any(x.grad_fn is not None for x in taken.inputs)
    )


def _flat_model(run: WatchedRun, taken: InnerDerivative, sources: set[KernelRun]) -> Finding:
    calls = (op.call for op in run.ops if op in sources)
    kink = next((call for call in calls if call.name in _PIECEWISE_LINEAR), None)
    why = (
        f"With {wording.subject_of(run, kink)}, at {kink.location}, the model is piecewise linear."
        if kink
        else "The model is a polynomial of too low a degree in that input."
    )
    return wording.finding(
        run,
        "vanishing_derivative",
        taken.call,
        "This higher derivative is zero at every point whatever the weights, so its term teaches "
        f"nothing. {why}",
        "Use a smooth activation:",
        "    nn.Tanh()  # or nn.SiLU(), nn.GELU(), nn.Softplus()",
    )
