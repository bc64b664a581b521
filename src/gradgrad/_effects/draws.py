"""Random draws as values that can be kept and given again, where no generator can be put back."""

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
        *("geometric_", "log_normal_", "normal", "native_dropout"),
    )
)
_Supply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not schema(op).random:
        return False
    given = dict(zip(schema(op).names, schema_arguments(op, args, kwargs), strict=True))
    return all(given.get(name, True) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def _is_noise(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    first = 0 if op.overloadpacket is aten.normal else 1  # Its first argument is the mean.
    reads_data = any(isinstance(a, Tensor) for a in (*args[first:], *kwargs.values()))
    return (op.overloadpacket in _NOISE or op is aten.bernoulli.p) and not reads_data


def draw(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The noise of this call. Dropout's is its mask."""
    result = op(*args, **kwargs)
    return result[1] if op is aten.native_dropout.default else result


class Draws(PlainDispatchMode):
    """Inside, the noise of each call is `supply(op, args, kwargs)`.

    A random call that is more than noise, as when its law is in a tensor, gives `otherwise(...)`.
    """

    def __init__(self, supply: _Supply, otherwise: _Supply) -> None:
        super().__init__()
        self._supply, self._otherwise = supply, otherwise

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _is_random(op, args, kwargs):
            return op(*args, **kwargs)
        if not _is_noise(op, args, kwargs):
            return self._otherwise(op, args, kwargs)
        # The copies keep the noise as it was drawn: dropout goes on to scale its mask in place.
        noise = self._supply(op, args, kwargs)
        if op is aten.native_dropout.default:
            return args[0] * noise * (1 / (1 - args[1]) if args[1] < 1 else 0.0), noise.clone()
        return args[0].copy_(noise) if schema(op).written else noise.clone()


class DrawTape(Draws):
    """Appends each draw to `tape`, or, with `replay`, hands out the draws that it holds."""

    def __init__(self, tape: list[tuple[Any, Tensor]], *, replay: bool) -> None:
        super().__init__(self._noise, self._from_noise)
        self._tape = tape
        self._unread = iter(tape) if replay else None

    def _noise(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if self._unread is None:
            self._tape.append((op, draw(op, *args, **kwargs).clone()))
            return self._tape[-1][1]
        recorded, noise = next(self._unread, (None, torch.empty(0)))
        if recorded is not op:
            raise DerivativeError("the function makes different random draws on each evaluation")
        return noise

    def _from_noise(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A law that depends on a tensor is rewritten as a function of that tensor and of noise."""
        family = op.overloadpacket
        if "out" in kwargs and _is_noise(op, args, kwargs | {"out": None}):
            return kwargs["out"].copy_(self._noise(op, args, kwargs))
        if family is aten.bernoulli:
            x = args[0]
            return (self._uniform(x, kwargs) < (args[1] if args[1:] else x)).to(x.dtype)
        if family is aten.bernoulli_:
            return args[0].copy_(self._uniform(args[0], kwargs) < args[1])
        if family is aten.normal:
            mean, spread = args[0], args[1] if args[1:] else 1.0
            return mean + spread * self._noise(aten.normal_.default, (mean + spread,), kwargs)
        if self._unread is not None:
            raise DerivativeError(f"the draws of {op} cannot be shared between evaluations")
        return op(*args, **kwargs)

    def _uniform(self, like: Tensor, kwargs: dict[str, Any]) -> Tensor:
        blank = torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
        return self._noise(aten.uniform_.default, (blank,), kwargs)
