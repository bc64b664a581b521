"""The tools that watch PyTorch work, and the places where each of them starts."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.autograd.profiler
import torch.jit

from gradgrad._torch.optimizers import is_profiling

ANOMALY_SWITCH = torch, "set_anomaly_enabled"
# An attribute that the tool looks up as it starts, whichever alias of the tool the user calls.
STARTS: list[tuple[Any, str]] = [
    (torch.autograd.profiler, "_run_on_profiler_start"),
    (torch.jit._trace, "_trace_impl"),
    (torch.jit._trace, "trace_module"),
    (torch.jit, "trace_module"),
    (torch.jit._trace.ONNXTracedModule, "forward"),
    (torch.jit._recursive, "create_script_module"),
    (torch.jit._script.RecursiveScriptModule, "save"),
    (torch.jit._script.RecursiveScriptModule, "save_to_buffer"),
]


def observer() -> str | None:
    """The name of a tool that is on now, and is owed each operator as eager mode runs it."""
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    return "the profiler" if is_profiling() else None


def dynamo_switches() -> Iterator[tuple[Any, str]]:
    """The function that turns Dynamo on for a call of `torch.compile`'s result, and off again."""
    if (module := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        yield module, "_maybe_set_eval_frame"


def checkpointed(frame: FrameType) -> tuple[Any, ...] | None:
    """The function and the arguments of the checkpoint that `frame` is setting up."""
    names = frame.f_locals
    is_known = names.keys() >= {"fn", "args", "kwargs"}
    return (names["fn"], names["args"], names["kwargs"]) if is_known else None
