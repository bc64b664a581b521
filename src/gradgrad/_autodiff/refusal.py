"""Errors that wait: for a derivative to pass through a node, or for a traced graph to get data."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradgrad import errors
from gradgrad._torch.functorch import unwrapped
from gradgrad.errors import NotDifferentiableError

Explain = Callable[[], str]


def refuse_if(condition: Tensor, error: type[RuntimeError], message: str) -> None:
    """Raise if any entry of `condition` holds, in any member of a `vmap`'s batch."""
    torch.ops.gradgrad.refuse_if(unwrapped(condition).any(), error.__name__, message)


def _raise_if(condition: Tensor, error: str, message: str) -> None:
    if condition:
        raise getattr(errors, error, RuntimeError)(message)


# An operator, so that a traced graph can carry the check to the time when there is data.
_library = torch.library.Library("gradgrad", "FRAGMENT")
_library.define("refuse_if(Tensor condition, str error, str message) -> ()")
_library.impl("refuse_if", _raise_if, "CompositeExplicitAutograd")
_library.impl("refuse_if", lambda condition, error, message: None, "Meta")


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
