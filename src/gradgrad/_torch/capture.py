"""PyTorch's own tools that write calls down: Dynamo and `jit.trace`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from gradgrad._torch.names import private

Function = TypeVar("Function", bound=Callable[..., Any])

is_jit_tracing = private("torch._C", "_is_tracing", lambda: False)

_GRAPH_VALUES = (torch.Tensor, int, float, str, type(None), torch.dtype, torch.device)


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def only_inlined_by_dynamo(function: Function) -> Function:
    """Dynamo may trace into `function`, but compiles neither it nor its callees on their own.

    Its guards cannot tell the methods of a tensor apart, so a compiled handler would mix them up.
    """
    with suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def are_graph_values(values: tuple[Any, ...] | list[Any]) -> bool:
    """Whether a node of Dynamo's graph can take each of `values` as an argument."""
    for value in values:
        if isinstance(value, (tuple, list)):
            if not are_graph_values(value):
                return False
        elif not isinstance(value, _GRAPH_VALUES):
            return False
    return True
