"""Operators that are compositions of simpler ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.roots import is_flat
from gradgrad._taylor.jets import Jet, add, weighted_sum
from gradgrad._taylor.linear import from_end, reduced_axes
from gradgrad._taylor.step import RULES, JetNode, node_kinds, rule


def _softmax_jets(step: JetNode, y: Tensor, axes: Sequence[int], *, both: bool) -> tuple[Jet, Jet]:
    """The jets of `s = logsumexp(x)` and of `y = softmax(x)`: `ds = sum(y dx)`, `dy = y d(x - s)`.

    Without `both`, the second is only as complete as the first needs.
    """
    algebra, x = step.algebra, {c: t.to(y.dtype) for c, t in step.full().items()}
    log_sum: Jet = {}
    shifted: Jet = {}
    softmax: Jet = {}
    read = {term.right for c in algebra.carried for term in algebra.channels.splits[c]}
    for c in algebra.carried:
        if terms := algebra.chain_terms(c, x, y, softmax):
            log_sum[c] = weighted_sum(terms).sum([*axes], keepdim=True)
            if both or c in read:
                shifted[c] = x[c] - log_sum[c] if c in x else -log_sum[c]
                softmax[c] = weighted_sum(algebra.chain_terms(c, shifted, y, softmax))
    return log_sum, softmax


def _log_sum(step: JetNode, softmax: Tensor, axes: Sequence[int]) -> Jet:
    return _softmax_jets(step, softmax, axes, both=False)[0]


@rule("Softmax SafeSoftmax")
def _softmax(step: JetNode) -> Any:
    if not step.shape:
        return {}
    y = step.saved.result
    return _softmax_jets(step, y, [from_end(step.saved.dim, y.dim())], both=True)[1]


@rule("LogSoftmax")
def _log_softmax(step: JetNode) -> Any:
    if not step.shape:
        return {}
    y = step.saved.result
    log_sum = _log_sum(step, y.exp(), [from_end(step.saved.dim, y.dim())])
    return add((1, step.broadcast()), (-1, log_sum))


@rule("Logsumexp")
def _log_sum_exp(step: JetNode) -> Jet:
    x = step.saved.self
    if not (axes := reduced_axes(step.saved.dim, x.dim())):
        return step.inputs[0]
    kept = [1 if axis - x.dim() in axes else size for axis, size in enumerate(x.shape)]
    jet = _log_sum(step, (x - step.saved.result.reshape(kept)).exp(), axes)
    return {c: t.reshape((*step.lead(c, t), *step.shape)) for c, t in jet.items()}


def _variance(step: JetNode) -> Tensor | None:
    x, saved = step.saved.self, step.saved
    if not (axes := reduced_axes(saved.dim, x.dim())):
        return None
    centred = x - x.mean(axes, keepdim=True)
    count = math.prod(x.shape[axis] for axis in axes)
    correction = 1 if saved.correction is None else saved.correction
    return (centred * centred).sum(axes, keepdim=saved.keepdim) / (count - correction)


def _root(step: JetNode, square: Tensor | None) -> Tensor | None:
    if square is None or (step.algebra.order > 1 and not is_flat(step.node)):
        return None if square is None else square.sqrt()
    # At zero, PyTorch's choice of slope is zero.
    flat = square == 0
    return torch.where(flat, 0.0, torch.where(flat, 1.0, square).sqrt())


def _norm(step: JetNode) -> Tensor | None:
    x, saved = step.saved.self, step.saved
    if saved.ord != 2 or not (axes := reduced_axes(saved.dim, x.dim())):
        return None
    return _root(step, (x * x).sum(axes, keepdim=saved.keepdim))


def _tanh_backward(step: JetNode) -> Tensor:
    y = step.saved.output
    return step.saved.grad_output * (1 - y * y)


def _sigmoid_backward(step: JetNode) -> Tensor:
    y = step.saved.output
    return step.saved.grad_output * (y * (1 - y))


def _softmax_backward(step: JetNode) -> Tensor:
    y = step.saved.output
    weighted = step.saved.grad_output * y
    return weighted - y * weighted.sum(step.saved.dim, keepdim=True)


def _glu(step: JetNode) -> Tensor:
    value, gate = step.saved.self.chunk(2, step.saved.dim)
    return value * gate.sigmoid()


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (like.dim() - 2))


def _scaled(step: JetNode, x: Tensor) -> Tensor | None:
    """A norm's output, but for its bias, which PyTorch does not keep."""
    if step.inputs[2]:
        return None
    weight = step.saved.weight
    return x if weight is None else x * _per_channel(weight, x)


def _group_norm(step: JetNode) -> tuple[Tensor, ...] | None:
    x = step.saved.input
    groups = x.flatten(1).unflatten(1, (step.saved.group, -1))
    mean = groups.mean(-1, keepdim=True)
    centred = groups - mean
    variance = (centred * centred).mean(-1, keepdim=True)
    # From PyTorch 2.14 the node keeps no `eps`. Its reciprocal deviation has that in it.
    padded = step.saved.result2.detach().reshape(variance.shape).to(x.dtype) ** -2
    scale = (variance - variance.detach() + padded).rsqrt()
    y = _scaled(step, (centred * scale).reshape(x.shape))
    return None if y is None else (y, mean.squeeze(-1), scale.squeeze(-1))[: len(step.results)]


def _prelu(step: JetNode) -> Tensor:
    x = step.saved.self
    return torch.where(x > 0, x, step.saved.weight * x)


def _frozen_batch_norm(step: JetNode) -> Tensor | None:
    x, saved = step.saved.input, step.saved
    if saved.training:
        return None
    scale = (saved.running_var + saved.eps).rsqrt()
    return _scaled(step, (x - _per_channel(saved.running_mean, x)) * _per_channel(scale, x))


# Each writes the operator out again, on its saved arguments. None asks for the fallback.
Formula = Callable[[JetNode], Tensor | tuple[Tensor, ...] | None]

_FORMULAS: dict[str, Formula] = {
    "Var": _variance,
    "Std": lambda step: _root(step, _variance(step)),
    "LinalgVectorNorm": _norm,
    "NativeGroupNorm": _group_norm,
    "NativeBatchNorm CudnnBatchNorm": _frozen_batch_norm,
    "Glu": _glu,
    "PreluKernel": _prelu,
    "SoftmaxBackwardData": _softmax_backward,
    "TanhBackward": _tanh_backward,
    "SigmoidBackward": _sigmoid_backward,
}


def _following(formula: Formula) -> Callable[[JetNode], Any]:
    def follow(step: JetNode) -> Any:
        with torch.enable_grad():
            value = formula(step)
        if value is None:
            return NotImplemented
        return step.follow([value] if isinstance(value, Tensor) else value, step.algebra)

    return follow


for _names, _formula in _FORMULAS.items():
    RULES.update(dict.fromkeys(node_kinds(_names), _following(_formula)))
