"""A missing derivative, as a node that raises only if a derivative has to pass through it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradgrad.errors import NotDifferentiableError

Explain = Callable[[], str]


def refusing(result: Tensor, sources: Sequence[Tensor], explain: Explain) -> Tensor:
    """`result`, which depends on `sources` in a way that cannot be differentiated."""
    if not sources:
        return result
    if result.grad_fn is not None and result.grad_fn.name().endswith("::Error"):
        result = result.detach()  # `once_differentiable` would raise first, and name nothing.
    return result * _Refusal.apply(explain, *sources).to(result.dtype)


class _Refusal(torch.autograd.Function):
    """The number one."""

    @staticmethod
    def forward(explain: Explain, *sources: Tensor) -> Tensor:
        return torch.ones((), device=sources[0].device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.explain = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotDifferentiableError(ctx.explain())

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, None]:
        return _Refusal.apply(*inputs), None
