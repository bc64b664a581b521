"""Loss functions whose backward kernel has no derivative."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._torch import kernels
from gradgrad._twins.precision import cast, undifferentiated, widened

_NONE, _MEAN = 0, 1
# The logarithm of a probability of zero. With -inf, the derivatives of a sum of two would be NaN.
_IMPOSSIBLE = -1e30


def reduced(losses: Tensor, reduction: int) -> Tensor:
    """`reduction` is PyTorch's code for "none", "mean" or "sum"."""
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@twin_of(kernels.nn.mse_loss, forward_only=True)
def mse_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """The forward rule of its backward kernel raises if the target has no tangent."""
    dtype = undifferentiated(kernels.nn.mse_loss, input, target, reduction).dtype
    return cast(reduced((widened(input) - widened(target)).square(), reduction), dtype)


@twin_of(kernels.nn.huber_loss, forward_only=True)
def huber_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    dtype = undifferentiated(kernels.nn.huber_loss, input, target, reduction, delta).dtype
    error = widened(input) - widened(target)
    slope = error.clamp(-delta, delta)
    return cast(reduced(slope * (error - slope / 2), reduction), dtype)


@twin_of(kernels.nn.multi_margin_loss)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Any:
    kernel = kernels.nn.multi_margin_loss
    reference = undifferentiated(kernel, input, target, p, margin, weight, reduction)
    scores, target = torch.atleast_2d(widened(input)), target.reshape(-1, 1)
    others = torch.arange(scores.shape[1], device=scores.device) != target
    hinges = (margin - scores.gather(1, target) + scores).relu().where(others, 0)
    losses = (hinges if p == 1 else hinges * hinges).mean(1)
    losses = losses if weight is None else losses * weight[target[:, 0]]
    return cast(reduced(losses, reduction), reference.dtype).reshape(reference.shape)


@twin_of(kernels.nn.multilabel_margin_loss)
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Any:
    reference = undifferentiated(kernels.nn.multilabel_margin_loss, input, target, reduction)
    scores, target = torch.atleast_2d(widened(input), target)
    # A row of labels ends at its first negative entry.
    listed = (target < 0).cumsum(1) == 0
    labels = target.where(listed, 0)
    others = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    hinges = (1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)).relu()
    losses = hinges.where(listed.unsqueeze(2) & others.unsqueeze(1), 0).sum(1).mean(1)
    return cast(reduced(losses, reduction), reference.dtype).reshape(reference.shape)


@twin_of(torch.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    reference = undifferentiated(
        torch.ctc_loss, log_probs, targets, input_lengths, target_lengths, blank, _NONE, False
    )
    steps, lengths = (
        torch.as_tensor(given, device=log_probs.device).long().reshape(-1)
        for given in (input_lengths, target_lengths)
    )
    labels = _padded_labels(targets.to(log_probs.device).long(), lengths, blank)
    batch = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    losses = -_log_likelihood(widened(batch).clamp_min(_IMPOSSIBLE), labels, steps, lengths, blank)
    infinite = reference.reshape(-1).isinf()
    if zero_infinity:
        losses = losses.masked_fill(infinite, 0)
    else:
        losses = losses * torch.ones_like(losses).masked_fill(infinite, torch.inf)
    losses = losses / lengths.clamp_min(1) if reduction == _MEAN else losses
    return cast(reduced(losses.reshape(reference.shape), reduction), reference.dtype)


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """A row of labels for each sequence, filled up with blanks."""
    if targets.dim() == 1:
        width = int(lengths.max())
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(width, device=lengths.device)
        targets = F.pad(targets, (0, width))[places]
    return targets.where(
        torch.arange(targets.shape[1], device=lengths.device) < lengths[:, None], blank
    )


def _log_likelihood(
    log_probs: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm, over each row of labels with a blank before and after every one."""
    states = F.pad(
        torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1), (0, 1), value=blank
    )
    may_skip = states != F.pad(states, (2, 0), value=blank)[:, :-2]
    emissions = log_probs.gather(2, states.expand(log_probs.shape[0], -1, -1))
    start = torch.arange(states.shape[1], device=states.device) == 0
    alpha = log_probs.new_zeros(states.shape).masked_fill(~start, _IMPOSSIBLE)
    for time, emission in enumerate(emissions.unbind(0)):
        earlier = F.pad(alpha, (2, 0), value=_IMPOSSIBLE)
        arrivals = [alpha, earlier[:, 1:-1], earlier[:, :-2].where(may_skip, _IMPOSSIBLE)]
        alpha = (_log_sum(torch.stack(arrivals)) + emission).where((time < steps)[:, None], alpha)
    ends = F.pad(alpha, (1, 0), value=_IMPOSSIBLE)
    return _log_sum(ends.gather(1, torch.stack([2 * lengths, 2 * lengths + 1], 1)).T)


def _log_sum(terms: Tensor) -> Tensor:
    largest = terms.detach().amax(0)
    return largest + (terms - largest).exp().sum(0).log()


if hasattr(F, "linear_cross_entropy"):

    @twin_of(F.linear_cross_entropy)
    def linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
        """In chunks, it works out its gradient in the forward pass and keeps it as a constant."""
        return NotImplemented if options is None else F.linear_cross_entropy(*args, **kwargs)
