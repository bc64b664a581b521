"""Running a user's script or module in this process, for `check`, which stops it early."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path


def run_script(target: str, arguments: Sequence[str], *, is_module: bool) -> None:
    sys.argv = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(target).resolve().parent)
        runpy.run_path(str(Path(target).absolute()), run_name="__main__")
