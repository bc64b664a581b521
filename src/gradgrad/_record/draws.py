"""Random draws are made at once, from the user's generator, and become inputs of the call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from torch import Tensor

from gradgrad._effects.draws import Draws
from gradgrad._record.layouts import Form
from gradgrad._record.ops import KEPT_OPS, NotedOp
from gradgrad._trace.refusal import Untraceable


def supplying(supply: Callable[..., Tensor]) -> Draws:
    """Only noise can be drawn before the data are known, and still be what eager mode draws."""
    return Draws(supply, _refuse)


def _refuse(op: Any, *_: Any) -> NoReturn:
    raise Untraceable(f"draws from a distribution that is in a tensor ({op})")


class Drawn(NotedOp):
    """`op`, with its draws as more arguments."""

    def __init__(self, op: NotedOp, draws: tuple[Form, ...]) -> None:
        super().__init__(op.name, op.scalars)
        self._op, self._count = op, len(draws)

    def run(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        draws = iter(tensors[-self._count :])
        with supplying(lambda *call: next(draws)):
            return self._op.run(tensors[: -self._count], numbers)


drawn = lru_cache(KEPT_OPS)(Drawn)
