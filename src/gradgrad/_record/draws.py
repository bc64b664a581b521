"""Random draws are made at once, from the user's generator, and become inputs of the call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._record.layouts import Form
from gradgrad._record.ops import KEPT_OPS, NotedOp
from gradgrad._torch.dispatch_modes import PlainDispatchMode
from gradgrad._torch.schemas import schema
from gradgrad._trace.refusal import Untraceable

aten = torch.ops.aten

# What these draw depends on the layout of their one tensor, if they take any, and not on its data.
_NOISE = {
    *(aten.rand, aten.randn, aten.randint, aten.randperm, aten.native_dropout),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.uniform_, aten.normal_, aten.exponential_, aten.random_, aten.bernoulli_),
}


class Draws(PlainDispatchMode):
    """Inside, each draw is `supply(op, args, kwargs)`. Dropout's draw is its mask."""

    def __init__(self, supply: Callable[..., Tensor]) -> None:
        super().__init__()
        self._supply = supply

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not schema(op).random:
            return op(*args, **kwargs)
        others = (*args[1:], *kwargs.values())
        noise = op.overloadpacket in _NOISE or op is aten.bernoulli.p
        if not noise or any(isinstance(other, Tensor) for other in others):
            raise Untraceable(f"draws from a distribution that is in a tensor ({op})")
        draw = self._supply(op, args, kwargs)
        if op is aten.native_dropout.default:
            return args[0] * draw * (1 / (1 - args[1]) if args[1] < 1 else 0.0), draw.clone()
        return args[0].copy_(draw) if schema(op).written else draw.clone()


def draw(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = op(*args, **kwargs)
    return result[1] if op is aten.native_dropout.default else result


class Drawn(NotedOp):
    """`op`, with its draws as more arguments."""

    def __init__(self, op: NotedOp, draws: tuple[Form, ...]) -> None:
        super().__init__(op.name, op.scalars)
        self._op, self._count = op, len(draws)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        draws = iter(tensors[-self._count :])
        with Draws(lambda *call: next(draws)):
            return self._op.run(tensors[: -self._count], numbers)


drawn = lru_cache(KEPT_OPS)(Drawn)
