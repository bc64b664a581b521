"""Regions as text. Primitives go by the names that their own printer gives them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from gradgrad._backend.schedule.steps import Pass, Put, Single, Step, Store, TimeLoop
from gradgrad._ir.primitives import Call, Load, Op, Reduce
from gradgrad._ir.printer import Names, operator_text, primitive_names

_LEAVES = ("input", "number")  # The terms of a loop that compute nothing.


def regions_text(stages: Sequence[Any], ops: Sequence[Op]) -> str:
    """`stages` has the regions of a schedule, and the calls between them."""
    names, lines = primitive_names(ops), []
    for stage in stages:
        if isinstance(stage, Call):
            lines.append(f"PyTorch's {operator_text(stage.node.op)} gives {names[stage]}")
            lines[-1] += _source_lines([stage])
            continue
        groups = f"{stage.groups} groups of " if stage.groups != 1 else ""
        rows = f"each tile of {stage.tile} of {groups}{stage.rows} rows"
        lines.append("once:" if stage.rows == 1 and not groups else f"for {rows}:")
        lines += [indent(line, "    ") for line in _steps(stage.steps, names)]
    return "\n".join(lines) or "nothing to compute"


def _steps(steps: Iterable[Step], names: Names) -> Iterator[str]:
    for step in steps:
        match step:
            case Pass():
                reads, results = [r.base for r in step.inputs], [o.place.base for o in step.outputs]
                kind = f"fused loop ({_functions(step)})"
                yield f"{kind}: {_flow(reads, results, names)}{_source_lines(results)}"
            case Single():
                op, reads = step.ops[0], [read.base for op in step.ops for read in op.reads]
                kind = "matrix product" if isinstance(op, Reduce) else type(op).__name__.lower()
                flow = _listed(reads, names) if isinstance(op, Load) else _flow(reads, [op], names)
                yield f"{kind}: {flow}{_source_lines(step.ops)}"
            case Store():
                yield f"store: {_listed([step.op], names)}"
            case TimeLoop():
                yield f"for each of {step.length} steps{', backwards' * step.reverse}:"
                yield from (indent(line, "    ") for line in _steps(step.body, names))


def _functions(loop: Pass) -> str:
    # The summand of a plain sum is a product of one factor.
    terms = [term for term in loop.terms if term[0] != "mul" or len(term) > 3]
    names = [term[0] for term in terms if term[0] not in _LEAVES]
    combined = [output.combine for output in loop.outputs if output.combine != "store"]
    names += ["sum" if name in ("rows", "add") else name for name in combined]
    return ", ".join(dict.fromkeys(names)) or "copy"


def _flow(reads: Iterable[Op], results: Iterable[Op], names: Names) -> str:
    return f"{_listed(reads, names)} -> {_listed(results, names)}".lstrip()


def _listed(ops: Iterable[Op], names: Names) -> str:
    """A tile goes by the name of the array that it was loaded from, and a part by its whole's."""
    wholes = (
        op.reads[0].base if isinstance(op, Load) else op.target.base if isinstance(op, Put) else op
        for op in ops
    )
    return ", ".join(dict.fromkeys(names[op] for op in wholes))


def _source_lines(ops: Iterable[Op]) -> str:
    places = sorted({op.where for op in ops if op.where is not None})
    listed = ", ".join(f"{Path(place.file).name}:{place.line}" for place in places)
    return f"  # {listed}" if places else ""
