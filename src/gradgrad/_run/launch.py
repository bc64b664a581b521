"""`run` and `check`: this process becomes the interpreter that runs the script.

The script is run by Python itself, so nothing about it differs. Its environment puts `startup/` on
the path, whose `sitecustomize` opens the command's block when torch is imported.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

_STARTUP = str(Path(__file__).with_name("startup"))


def is_starting_a_script() -> bool:
    """Whether Python is importing the package on its way to a command that takes a script."""
    is_command = sys.argv[:2] in (["-m", "run"], ["-m", "check"])
    return is_command and _interpreter_options() is not None


def _interpreter_options() -> list[str] | None:
    """What stands before `-m gradgrad`, such as `-u`. None if Python was not started so."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if words[-1:] == ["gradgrad"] and words[1:]:
        words[-2:] = [words[-2] + "gradgrad"]
    if not (words and words[-1].startswith("-") and words[-1].endswith("mgradgrad")):
        return None
    joined = words.pop().removesuffix("mgradgrad")  # As in `-um gradgrad`.
    return words if joined == "-" else [*words, joined]


def launch(verb: str, command: Sequence[str], **settings: Any) -> NoReturn:
    """Run `python COMMAND` inside the block of `verb`, which the hook makes from `settings`."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        instead = "gg.check(loss, x)" if verb == "check" else "with gg.compiling():"
        sys.exit(
            f"gradgrad {verb} reaches the script through PYTHONPATH and sitecustomize, which "
            f"Python skips under -E, -I and -S. Leave that option out, or use `{instead}`."
        )
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
        "GRADGRAD_RUN_PYTHON": f"{sys.hexversion} {sys.prefix}",
        "GRADGRAD_RUN": json.dumps({"pid": os.getpid(), **settings}),
        "GRADGRAD_RUN_VERB": verb,
    }
    arguments = [sys.executable, *(_interpreter_options() or ()), *command]
    if os.name == "nt":  # There, `exec` returns to the shell at once.
        sys.exit(subprocess.call(arguments, env=environment))
    os.execve(sys.executable, arguments, environment)
