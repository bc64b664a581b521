"""Runs the script on standard input with each optimizer, inside a block and not. Prints JSON."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

import gradgrad as gg
from gradgrad._optim import residuals


def outcome(script, method, block):
    """The script's `error`, and whether GaussNewton had to do without a recording."""
    file, names, fallbacks = Path(f"{method}.py").resolve(), {"__name__": "recipe"}, []
    file.write_text(script.replace("GaussNewton", method), encoding="utf-8")
    torch.manual_seed(0)
    residuals.by_autograd = lambda *args: fallbacks.append(None) or BY_AUTOGRAD(*args)
    with gg.compiling() if block == "compiling" else nullcontext():
        exec(compile(file.read_text(encoding="utf-8"), file, "exec"), names)
    return names["error"], bool(fallbacks)


BY_AUTOGRAD, SCRIPT = residuals.by_autograd, sys.stdin.read()
found = {
    method: [outcome(SCRIPT, method, block) for block in ("eager", "compiling")]
    for method in sys.argv[1:]
}
print(f"\n{json.dumps(found)}")
