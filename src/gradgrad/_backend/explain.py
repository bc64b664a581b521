"""A schedule in words."""

from collections import Counter
from itertools import groupby

import torch

from gradgrad._backend.schedule.layout import Schedule, Stage
from gradgrad._ir.graph import Loop
from gradgrad._ir.primitives import Call, Carry, Gather, Map, Reduce, Scatter
from gradgrad._ir.sizes import Estimate

_SMALL = 16_384  # regions with fewer operations than this share a line


def describe(schedule: Schedule, size: Estimate) -> str:
    def kind(stage: Stage | Call) -> object:
        if isinstance(stage, Call):
            return "calls"
        is_main = size(stage.rows) > 1 and any(isinstance(op, Reduce) for op in stage.ops)
        return (
            stage
            if is_main or sum(size(*op.space) for op in stage.ops) > _SMALL * len(stage.ops)
            else "small"
        )

    lines = []
    for key, run in groupby(filter(_is_work, schedule.stages), kind):
        stages = list(run)
        if isinstance(key, Stage):
            groups = f"{size(key.groups):,} groups of " if key.groups != 1 else ""
            rows = f"{groups}{size(key.rows):,} rows in tiles of {key.tile}"
            lines.append(f"row region, native: {rows}; {_contents([key])}")
        elif key == "small":
            regions = [stage for stage in stages if isinstance(stage, Stage)]
            lines.append(f"dense region, native: {_contents(regions)}")
        else:
            names = Counter(_name(stage) for stage in stages if isinstance(stage, Call))
            listed = (name if count == 1 else f"{name} × {count}" for name, count in names.items())
            lines.append(f"left to PyTorch: {', '.join(listed)}")
    return "\n".join(lines) or "nothing to compute"


def _is_work(stage: Stage | Call) -> bool:
    """Passing a size as a number is not."""
    return isinstance(stage, Stage) or stage.node.op is not torch.scalar_tensor


def _name(call: Call) -> str:
    op = call.node.op
    if isinstance(op, Loop):
        return "a Python loop over a compiled step"
    return getattr(op, "__name__", str(op)).removesuffix(".default")


def _contents(stages: list[Stage]) -> str:
    ops = [op for stage in stages for op in stage.ops]
    sums = [op for op in ops if isinstance(op, Reduce)]
    counts = {
        "time loops": len({op.loop for op in ops if isinstance(op, Carry)}),
        "products": sum(op.is_product for op in sums),
        "reductions": sum(not op.is_product for op in sums),
        "elementwise": sum(isinstance(op, Map) for op in ops),
        "gathers and scatters": sum(isinstance(op, Gather | Scatter) for op in ops),
    }
    return ", ".join(f"{name}: {count}" for name, count in counts.items() if count) or "copies"
