"""Random draws on tensors that hold no data, where a generator's state cannot be put back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.dispatch_modes import PlainDispatchMode
from gradgrad._torch.schemas import schema, schema_arguments
from gradgrad.errors import DerivativeError

aten = torch.ops.aten

# Given the same sizes and numbers, these draw from the same law whatever their tensor holds.
_NOISE = frozenset(
    getattr(aten, name)
    for name in (
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
        *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_"),
        *("geometric_", "log_normal_", "normal"),
    )
)


def _is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not schema(op).random:
        return False
    given = dict(zip(schema(op).names, schema_arguments(op, args, kwargs), strict=True))
    return all(given.get(name, True) != 0 for name in ("dropout_p", "dropout", "train", "training"))


class DrawTape(PlainDispatchMode):
    """Appends each draw to `tape`, or, with `replay`, hands out the draws that it holds."""

    def __init__(self, tape: list[tuple[Any, Tensor]], *, replay: bool) -> None:
        super().__init__()
        self._tape = tape
        self._unread = iter(tape) if replay else None

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _is_random(op, args, kwargs):
            return op(*args, **kwargs)
        # A law that depends on a tensor is rewritten as a function of that tensor and of noise.
        family, reads_data = op.overloadpacket, any(isinstance(a, Tensor) for a in args[1:])
        if family is aten.native_dropout:
            x, p = args[:2]
            kept = self._uniform(x, kwargs) >= p
            return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept
        if family is aten.bernoulli:
            x = args[0]
            return (self._uniform(x, kwargs) < (args[1] if args[1:] else x)).to(x.dtype)
        if family is aten.bernoulli_ and reads_data:
            return args[0].copy_(self._uniform(args[0], kwargs) < args[1])
        if family is aten.normal and (reads_data or isinstance(args[0], Tensor)):
            mean, spread = args[0], args[1] if args[1:] else 1.0
            like = mean + spread
            return mean + spread * self._draw(aten.normal_, lambda: like.normal_(**kwargs))
        if family in _NOISE and not reads_data:
            noise = self._draw(family, lambda: op(*args, **kwargs))
            fills = self._unread is not None and schema(op).written
            return kwargs.get("out", args[0]).copy_(noise) if fills else noise
        if self._unread is not None:
            raise DerivativeError(f"the draws of {op} cannot be shared between evaluations")
        return op(*args, **kwargs)

    def _uniform(self, like: Tensor, kwargs: dict[str, Any]) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        return self._draw(
            aten.uniform_, lambda: torch.empty_like(like, dtype=dtype).uniform_(**kwargs)
        )

    def _draw(self, kind: Any, draw: Callable[[], Tensor]) -> Tensor:
        # The copies keep the tape as it was drawn: dropout goes on to scale its mask in place.
        if self._unread is None:
            noise = draw()
            self._tape.append((kind, noise.clone()))
            return noise
        recorded, noise = next(self._unread, (None, torch.empty(0)))
        if recorded is not kind:
            raise DerivativeError("the function makes different random draws on each evaluation")
        return noise.clone()
