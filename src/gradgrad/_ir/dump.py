"""The switch that prints the compiler's stages: `GRADGRAD_DUMP=all`, or names such as `graph`."""

import os
import sys
import warnings
from collections.abc import Callable

STAGES = ("recording", "graph", "primitives", "regions")


def stages_in(setting: str) -> set[str]:
    names = set(setting.replace(",", " ").lower().split())
    if unknown := names.difference(STAGES, ["all"]):
        warnings.warn(
            f"GRADGRAD_DUMP has {', '.join(sorted(unknown))}. It takes all, or some of "
            f"{','.join(STAGES)}.",
            stacklevel=1,
        )
    return set(STAGES) if "all" in names else names - unknown


# Finding a call's source line walks the stack, so it is done only while this is not empty.
DUMPED = stages_in(os.environ.get("GRADGRAD_DUMP", ""))


def dump(stage: str, text: Callable[..., str], *things: object) -> None:
    """Print `text(*things)`, if `stage` has been asked for."""
    if stage in DUMPED:
        print(f"== {stage} ==\n{text(*things)}\n", file=sys.stderr)
