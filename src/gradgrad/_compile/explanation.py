"""What `.explain()` says of a trace, and what a warning says of too many."""

from gradgrad._compile.guards import Cause
from gradgrad._compile.variant import Variant
from gradgrad._trace.refusal import Untraceable

_RESIZE = "Pass a tensor whose size changes as an argument, and write x.shape[0] for len(x)."
_CHANGES = {
    "number": ("", "Keep a number that changes in a 0-d tensor, and update that in place."),
    "shape": ("the shape of ", _RESIZE),
    "few rows": ("the shape of ", _RESIZE),
    "tensor": ("the dtype, device or requires_grad of ", "Raise max_traces."),
    "value": ("", "Keep it the same between calls, or raise max_traces."),
}


def too_many(limit: int, cause: Cause | None) -> Untraceable:
    what = f"needs more than max_traces={limit} traces"
    if cause is None:
        return Untraceable(f"{what}, counting those for each grad mode and autocast", "Raise it.")
    part, cure = _CHANGES[cause.kind]
    where = cause.where if cause.where.line else None
    return Untraceable(f"{what}, because {part}`{cause.label}` keeps changing", cure, where)


def explanation(name: str, variant: Variant, sizes: tuple[int, ...]) -> str:
    step = variant.step
    if step.fused is not None:
        plan = f"its value and {len(step.fused)} gradients are computed in one pass"
    elif step.attached:
        plan = "one pass computes its outputs, and another, which repeats it, their gradients"
    else:
        plan = "one pass computes its outputs, which need no gradients"
    free = ", ".join(f"{symbol} = {n}" for symbol, n in zip(step.graph.sizes, sizes, strict=True))
    lines = [
        f"{name} is compiled: {plan}.",
        f"It has {len(step.graph.nodes)} operators on {len(step.graph.inputs)} tensors. "
        f"Each call first makes {len(variant.guard.causes)} checks.",
        f"Sizes that may change without a new trace: {free or 'none'}.",
        "",
        step.program.explain(sizes),
    ]
    if step.attached and step.fused is None:
        backward, _ = step.derivative(tuple(step.attached), False)
        lines += ["", "The backward pass:", backward.program.explain(sizes)]
    return "\n".join(lines)
