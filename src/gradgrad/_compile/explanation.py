"""What `.explain()` says of a trace."""

from gradgrad._compile.variant import Variant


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
