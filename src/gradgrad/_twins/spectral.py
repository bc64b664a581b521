"""Singular values and eigenvalues that are equal, or nearly so.

The derivative of the vectors divides by the gaps between the values. For a smooth function of the
matrix the numerator vanishes with the gap, and what is left is rounding over rounding. The missing
term is not in the cotangents, so it is refused; but the nearest rotation has no such term.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradgrad._autodiff.refusal import refuse_if
from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.rules import through_reverse
from gradgrad._autodiff.tape import varying
from gradgrad._effects.walk import upstream
from gradgrad._ir.location import user_location
from gradgrad._torch.dispatch import running_node
from gradgrad._torch.functorch import layers
from gradgrad._torch.history import clock, recorded_at
from gradgrad._torch.interception import carries_tangents
from gradgrad._torch.isolation import without_saved_tensor_hooks
from gradgrad._torch.nodes import Saved, kind_of
from gradgrad._torch.pytree import tensors_in
from gradgrad.errors import NotDifferentiableError

# For each node: the name of its values, and their place among its results.
_VALUES = {
    "LinalgSvdBackward0": ("S", 1),
    "LinalgEighBackward0": ("eigenvalues", 0),
    "LinalgEigBackward0": ("eigenvalues", 0),
}
# The largest relative error that rounding may leave in a derivative.
_TOLERANCE = {torch.float32: 1e-2, torch.float64: 1e-6}
# A difference of this many roundings is no difference.
_ROUNDINGS = 64


def decomposed(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`op(*args, **kwargs)`, with a guard on each decomposition that it makes."""
    message = (
        f"{user_location()}: this matrix has singular values or eigenvalues that are equal, or too "
        "close for its dtype, and the derivative that is needed divides by their differences. "
        "Write the function without the decomposition: by `det`, traces of powers or "
        "`matrix_exp`, or for the nearest rotation by repeating `R = (R + R.inverse().mT) / 2`. "
        "If the values are only close, use float64."
    )
    if carries_tangents():
        return through_reverse(partial(_guarded, message, op), *args, **kwargs)
    return _guarded(message, op, *args, **kwargs)


class _Older:
    """The nodes that exist now, as a container."""

    def __init__(self) -> None:
        self._now = clock()

    def __contains__(self, node: Any) -> bool:
        return recorded_at(node) < self._now


def _guarded(message: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    older = _Older()
    # Under a checkpoint, what a node saved could be read only once.
    with without_saved_tensor_hooks():
        result = op(*args, **kwargs)
    last = [x.grad_fn for y in tensors_in(result) for x in layers(y) if x.grad_fn is not None]
    for node, _ in upstream(last, older):
        if kind_of(node) in _VALUES:
            node.register_hook(partial(_after_backward, message))
    return result


def _after_backward(message: str, gradients: Any, cotangents: Sequence[Tensor | None]) -> Any:
    node = running_node()
    saved, (name, place) = Saved(node), _VALUES[kind_of(node)]
    values, (gradient,) = getattr(saved, name), gradients
    by_vectors = [g for i, g in enumerate(cotangents) if i != place and g is not None]
    if gradient is None or not by_vectors or values.shape[-1] < 2 or not values.numel():
        return None
    count, by_values = values.shape[-1], cotangents[place]
    # The rows of `Vh` are its vectors.
    columns = [
        g.mT if i == 2 else g for i, g in enumerate(cotangents) if g is not None and i != place
    ]
    weight = sum(g.detach()[..., :count].abs().amax(-2) for g in columns)
    assert isinstance(weight, Tensor)
    spoilt = _spoilt(values.detach(), weight, None if by_values is None else by_values.detach())
    if name == "S" and by_values is None and len(by_vectors) == 2 and not gradient.is_complex():
        gradient, cancelled = _of_vectors_alone(saved, columns, weight, spoilt)
        spoilt = spoilt & ~cancelled
    refuse_if(spoilt, NotDifferentiableError, message)
    if not torch.is_grad_enabled():
        return (gradient,)
    # A derivative by the cotangents is forward mode, and one by the matrix is of the next order.
    for order, sources in ((1, varying(by_vectors)), (2, [values])):
        if sources:
            gradient = gradient * _Order.apply(message, order, values, *sources)
    return (gradient,)


def _gaps(values: Tensor) -> Tensor:
    """The difference of each pair, relative to the largest value. A value is far from itself."""
    largest = values.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)
    gaps = (values.unsqueeze(-1) - values.unsqueeze(-2)).abs() / largest.unsqueeze(-1)
    return gaps + torch.eye(values.shape[-1], dtype=gaps.dtype, device=gaps.device)


def _pairs(per_value: Tensor) -> Tensor:
    return per_value.unsqueeze(-1) + per_value.unsqueeze(-2)


def _spoilt(values: Tensor, weight: Tensor, by_values: Tensor | None) -> Tensor:
    """The pairs whose term is lost in rounding, where `weight` sizes each vector's cotangent."""
    gaps, sizes = _gaps(values), values.abs()
    scale = weight.amax()
    if by_values is not None:
        weight = weight + (by_values.abs() * sizes).where(weight > 0, 0)
        scale = scale.maximum((by_values.abs() * sizes.amax(-1, keepdim=True)).amax())
    noise = torch.finfo(gaps.dtype).eps * _pairs(weight)
    return (noise > _TOLERANCE[gaps.dtype] * scale * gaps) | (gaps == 0)


def _of_vectors_alone(
    saved: Saved, cotangents: Sequence[Tensor], weight: Tensor, tied: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of a function of `U` and `Vh`, and the tied pairs that it has no term for.

    Those are the pairs that it lets turn together, as `U @ Vh` does.
    """
    values = saved.S
    count = values.shape[-1]
    left, right = saved.U[..., :count], saved.Vh.mT[..., :count]
    by_left, by_right = (g[..., :count] for g in cotangents)
    turns = [(m := v.mT @ g) - m.mT for v, g in ((left, by_left), (right, by_right))]
    together, apart = turns[0] + turns[1], turns[0] - turns[1]
    rounding = _ROUNDINGS * torch.finfo(values.dtype).eps * _pairs(weight)
    sums = _pairs(values)
    is_regular = sums > _ROUNDINGS * torch.finfo(values.dtype).eps * values[..., :1, None]
    cancelled = tied & is_regular & (together.detach().abs() <= rounding)
    diagonal = torch.eye(count, dtype=torch.bool, device=values.device)
    differences = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(cancelled | diagonal, 1)
    inner = together.masked_fill(cancelled, 0) / differences + apart / sums.masked_fill(diagonal, 1)
    gradient = left @ (inner / 2) @ right.mT
    if left.shape[-2] > count:
        gradient = (
            gradient + (by_left - left @ (left.mT @ by_left)) / values[..., None, :] @ right.mT
        )
    if right.shape[-2] > count:
        gradient = (
            gradient + left / values[..., None, :] @ (by_right - right @ (right.mT @ by_right)).mT
        )
    return gradient, cancelled


class _Order(torch.autograd.Function):
    """The number one. A derivative through it has `order` powers of the gaps beneath it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, order: int, values: Tensor, *sources: Tensor) -> Tensor:
        return torch.ones((), dtype=values.dtype.to_real(), device=values.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.order = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        values, *sources = ctx.saved_tensors
        gaps = _gaps(values.detach())
        spoilt = torch.finfo(gaps.dtype).eps > _TOLERANCE[gaps.dtype] * gaps**ctx.order
        refuse_if(spoilt, NotDifferentiableError, ctx.message)
        if not torch.is_grad_enabled():
            return (None,) * (3 + len(sources))
        # The zeros stay linear in the cotangent, so that pulling them back again meets the guard.
        following = cotangent * _Order.apply(ctx.message, ctx.order + 1, values, values)
        return None, None, None, *(torch.zeros_like(x) * following for x in sources)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise NotDifferentiableError(ctx.message)


_BY_HOME = {
    (torch.linalg,): "svd svdvals eig eigvals eigh eigvalsh cond",
    (torch, Tensor): "svd",
    (torch,): "nuclear_norm",
}

for _homes, _names in _BY_HOME.items():
    for _op in (getattr(home, name) for home in _homes for name in _names.split()):
        twin_of(_op)(partial(decomposed, _op))
