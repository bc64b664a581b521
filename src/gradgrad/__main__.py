"""The command line: `python -m gradgrad run`, `check` and `audit`.

A script is started before the package has imported torch, so each command imports its own needs.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradgrad._run.launch import launch

# Each is a keyword of `compiling` and an option of `run`, with what argparse needs to know.
_BLOCK_OPTIONS: dict[str, dict[str, Any]] = {
    "backend": {
        "choices": ("auto", "native", "inductor", "eager"),
        "default": "auto",
        "help": "what compiles the steps",
    },
    "cuda_graphs": {"action": "store_true", "help": "replay the steps as CUDA graphs"},
}


def _device(name: str) -> Any:
    import torch

    try:
        torch.ones(1, dtype=torch.float64, device=name).item()
    except Exception as error:  # Each kind of missing device has its own class of error.
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(
            f"cannot compute in float64 on {name!r}: {reason}"
        ) from None
    return torch.device(name)


def _audit(options: argparse.Namespace) -> int:
    from gradgrad._diagnose.audit import audit

    return 0 if audit(options.device) else 1


def _run(options: argparse.Namespace) -> int:
    given = {name: getattr(options, name) for name in _BLOCK_OPTIONS}
    launch("run", _script_words(options), explains=options.explain, options=given)


def _check(options: argparse.Namespace) -> int:
    launch("check", _script_words(options), steps=options.steps)


def _script_words(options: argparse.Namespace) -> list[str]:
    return ["-m"] * options.module + [options.script, *options.arguments]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, and got {text!r}")
    return int(text)


def _takes_a_script(command: argparse.ArgumentParser) -> None:
    command.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    # As two arguments, these would lose a `--` that is meant for the script.
    command.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="a path, or with -m the name of a module, and then the script's own arguments",
    )


def _find_the_script(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not (words := options.words[options.words[:1] == ["--"] :]):
        parser.error(f"name a script, as in: python -m gradgrad {options.command} train.py")
    options.script, *options.arguments = words
    if not (options.module or Path(options.script).exists()):
        parser.error(
            f"there is no file {options.script!r}; for a module, write -m {options.script}"
        )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gradgrad")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        allow_abbrev=False,
        help="run a training script, unedited, with its steps compiled",
        description="Run a script inside gg.compiling(). The exit status is the script's.",
    )
    run.add_argument("--explain", action="store_true", help="end with all obstacles, not a summary")
    for name, how in _BLOCK_OPTIONS.items():
        run.add_argument(f"--{name.replace('_', '-')}", **how)
    _takes_a_script(run)
    run.set_defaults(act=_run)
    check = commands.add_parser(
        "check",
        allow_abbrev=False,
        help="examine the derivatives in the first steps of a training script, unedited",
        description="The exit status is 1 if there is a finding, and 2 if the script makes no "
        "backward pass.",
    )
    check.add_argument(
        "--steps", type=_count, metavar="N", help="watch N steps, for a fault that comes later"
    )
    _takes_a_script(check)
    check.set_defaults(act=_check)
    audit = commands.add_parser(
        "audit",
        help="show which layers are right at each order, alone and with gradgrad",
        description="Check the main layers' derivatives against finite differences, with PyTorch "
        "alone and with gradgrad. The exit status is 1 unless gradgrad is right everywhere.",
    )
    audit.add_argument("--device", type=_device, default="cpu", help="cpu (the default), cuda, ...")
    audit.set_defaults(act=_audit)
    options = parser.parse_args(arguments)
    if "words" in options:
        _find_the_script(parser, options)
    return options.act(options)


if __name__ == "__main__":
    sys.exit(main())
