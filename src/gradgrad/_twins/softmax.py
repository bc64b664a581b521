"""Softmax and its kin.

A row that is all -inf has no softmax. Its NaN stays in the values, but is kept out of the
derivatives, where it would spoil them even if the row were never used.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._torch import kernels
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import in_dispatch_mode
from gradgrad._twins.elementwise import logaddexp
from gradgrad._twins.forward_mode import sparing_the_graph


def _masked_rows(x: Tensor, dim: Any) -> Tensor | None:
    """Which rows are all -inf. None if there are none and looking costs nothing."""
    if not x.is_floating_point() or x.is_nested or x.layout != torch.strided or x.numel() == 0:
        return None
    rows = x.detach().amax(dim, keepdim=True) == -math.inf
    can_look = x.is_cpu and not transforms_active() and not in_dispatch_mode()
    return None if can_look and not rows.any() else rows


def _normalise(
    kernel: Callable[..., Tensor], fill: float, input: Tensor, dim: int, dtype: Any = None
) -> Tensor:
    kernel = partial(sparing_the_graph, kernel, dim=dim, dtype=dtype)
    if (rows := _masked_rows(input, dim)) is None:
        return kernel(input)
    return kernel(input.masked_fill(rows, 0)).masked_fill(rows, fill)


def _declare(fill: float, kernel: Any, *aliases: Any) -> None:
    @twin_of(kernel, *aliases)
    def twin(input: Tensor, dim: Any = None, dtype: Any = None, axis: Any = None) -> Any:
        dim = axis if dim is None else dim
        return (
            _normalise(kernel, fill, input, dim, dtype) if isinstance(dim, int) else NotImplemented
        )


_declare(math.nan, torch.softmax, Tensor.softmax, torch.special.softmax)
_declare(math.nan, torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax)
_declare(0.0, kernels.safe_softmax)


@twin_of(torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp)
def logsumexp(input: Tensor, dim: Any = None, keepdim: bool = False, **aliases: Any) -> Any:
    dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
    if dim is None or not aliases.keys() <= {"axis", "keepdims"}:
        return NotImplemented
    if (rows := _masked_rows(input, dim)) is None:
        return sparing_the_graph(torch.logsumexp, input, dim, keepdim)
    total = sparing_the_graph(torch.logsumexp, input.masked_fill(rows, 0), dim, keepdim)
    return total.masked_fill(rows if keepdim else rows.squeeze(dim), -math.inf)


@twin_of(torch.logcumsumexp, Tensor.logcumsumexp)
def logcumsumexp(input: Tensor, dim: int) -> Any:
    """A scan by doubling. The kernel's rule takes logarithms of cotangents, which may be zero."""
    if not input.is_floating_point() or not isinstance(dim, int) or input.numel() == 0:
        return NotImplemented
    length, shift, total = input.size(dim) if input.dim() else 1, 1, input.clone()
    while shift < length:
        head, tail = total.split([shift, length - shift], dim)
        total = torch.cat([head, logaddexp(tail, total.narrow(dim, 0, length - shift))], dim)
        shift *= 2
    return total
