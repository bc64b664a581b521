"""What `.explain()` says of one call of a compiled function."""

from gradgrad._compile.session import Session
from gradgrad._compile.stages import CompiledStage


def explanation(name: str, session: Session, skips: bool, unknown: str | None) -> str:
    report, programs = session.report, session.evaluator.step.programs
    report.note_programs(session.evaluator.step)
    if report.refusal is not None:
        lines = [f"{name} runs {'in part ' * bool(programs)}eagerly: {report.refusal}"]
    elif len(programs) == 1:
        lines = [f"{name} is compiled: {_passes(programs[0][0].stage)}."]
    elif programs:
        lines = [f"{name} is compiled, as {len(programs)} programs."]
    else:
        lines = [f"{name} has too little tensor work to compile."]
    if skips:
        lines.append("Its Python is skipped while all that it can reach stays the same.")
    else:
        why = f"it can reach {unknown}" if unknown else "it does more than make one recording"
        lines.append(f"Its Python runs on each call, since {why}.")
    lines += [*report.remarks, *report.obstacle_lines()]
    for (stage, *_), sizes in programs:
        graph = stage.graph
        free = ", ".join(f"{symbol} = {n}" for symbol, n in zip(graph.sizes, sizes, strict=True))
        lines += [
            "",
            f"A program of {len(graph.nodes)} operators on {len(graph.inputs)} tensors. "
            f"Sizes that have changed, and are now free: {free or 'none'}.",
            stage.program.explain(sizes),
        ]
        is_apart = stage.attached and stage.fused is None
        if is_apart and (found := stage.derivative(tuple(stage.attached), False)) is not None:
            lines += ["", "Its backward pass:", found[0].program.explain(sizes)]
    return "\n".join(lines)


def _passes(stage: CompiledStage) -> str:
    if stage.fused is not None:
        return f"its value and {len(stage.fused)} gradients are computed in one pass"
    if stage.attached:
        return "one pass computes its outputs, and another, which repeats it, their gradients"
    return "one pass computes its outputs, which need no gradients"
