"""The command line: `python -m gradgrad audit`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from gradgrad._diagnose.audit import audit


def _device(name: str) -> torch.device:
    try:
        torch.ones(1, dtype=torch.float64, device=name).item()
    except Exception as error:  # Each kind of missing device has its own class of error.
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(
            f"cannot compute in float64 on {name!r}: {reason}"
        ) from None
    return torch.device(name)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gradgrad")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "audit",
        help="show which layers are right at each order, alone and with gradgrad",
        description="Check the main layers' derivatives against finite differences, with PyTorch "
        "alone and with gradgrad. The exit status is 1 unless gradgrad is right everywhere.",
    )
    command.add_argument(
        "--device", type=_device, default="cpu", help="cpu (the default), cuda, ..."
    )
    return 0 if audit(parser.parse_args(arguments).device) else 1


if __name__ == "__main__":
    sys.exit(main())
