"""Tensors whose history a backward pass has freed. As in eager mode, a second pass raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.tracing import lean_apply
from gradgrad.errors import StaleGraphError


def second_backward() -> StaleGraphError:
    return StaleGraphError(
        "Trying to backward through the graph a second time: an earlier pass has freed it. Compute "
        "the loss again on every step, or give the first pass retain_graph=True."
    )


class _Freed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_freed = True  # The recorder starts no step from such a tensor.
        return make()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> Any:
        if seed is None:
            return None, None
        raise second_backward()


_anchor = torch.empty(0, device="cpu", requires_grad=True)
_apply = lean_apply(_Freed)


def freed(data: Tensor) -> Tensor:
    """A copy of `data` with such a history."""
    with torch.enable_grad():
        return _apply(_anchor, data.clone)
