"""Operators that gather rows into bags and segments, or scatter them back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.refusal import refuse_if
from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.rules import Rule, nestable
from gradgrad._ir.location import user_location
from gradgrad._torch import kernels
from gradgrad._torch.functorch import tracing
from gradgrad._torch.interception import in_forward_mode
from gradgrad._twins.precision import cast, undifferentiated, widened
from gradgrad.errors import NotDifferentiableError

_MEAN, _MAX = 1, 2
_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


class _SparseEmbedding(Rule):
    """A derivative of a sparse gradient drops terms. So only the last backward pass makes one."""

    @staticmethod
    def forward(weight: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Tensor:
        return torch.embedding(weight, indices)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None, None, None
        weight, indices = ctx.saved_tensors
        sparse = not (torch.is_grad_enabled() or in_forward_mode())
        scatter = torch.ops.aten.embedding_backward
        return scatter(cotangent, indices, weight.shape[0], *ctx.options, sparse), None, None, None

    jvp = nestable(lambda _, inputs, tangent, *__: torch.embedding(tangent, inputs[1]))


@twin_of(torch.embedding)
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not sparse:
        return NotImplemented
    return _SparseEmbedding.apply(weight, indices, padding_idx, scale_grad_by_freq)


@twin_of(torch.nn.functional.one_hot)
def one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """A trace gets a comparison in its place, which would give zeros for a label out of range."""
    if tracing() and input.dtype == torch.int64 and num_classes != -1:
        message = f"{user_location()}: one_hot needs class values from 0 to num_classes - 1."
        refuse_if((input < 0) | (input >= num_classes), RuntimeError, message)
    return NotImplemented


@twin_of(torch.gather, Tensor.gather)
def gather(*args: Any, sparse_grad: bool = False, **kwargs: Any) -> Any:
    return torch.gather(*args, **kwargs) if sparse_grad else NotImplemented


@twin_of(torch.embedding_bag)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    options = (
        scale_grad_by_freq,
        mode,
        sparse,
        per_sample_weights,
        include_last_offset,
        padding_idx,
    )
    reference, *bookkeeping = undifferentiated(
        torch.embedding_bag, weight, indices, offsets, *options
    )
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    indices, count = indices.flatten(), reference.shape[0]
    places = torch.arange(indices.shape[0], device=indices.device)
    # What is padding, or lies past the last offset, goes into one more bag that is then dropped.
    bags = (torch.bucketize(places, offsets, right=True) - 1).masked_fill(indices == padding, count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:-1, None]
    if mode == _MAX:
        winners = bookkeeping[2].long().clamp_min(0)
        return weight.gather(0, winners).masked_fill(sizes == 0, 0), *bookkeeping
    rows = widened(torch.embedding(weight, indices, padding, scale_grad_by_freq, sparse))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    sums = rows.new_zeros(count + 1, weight.shape[1]).index_add(0, bags, rows)[:-1]
    return cast(sums / sizes.clamp_min(1) if mode == _MEAN else sums, reference.dtype), *bookkeeping


@twin_of(kernels.segment_reduce)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
    **options: Any,
) -> Any:
    given = {"lengths": lengths, "offsets": offsets, "axis": axis, "initial": initial, **options}
    reference = undifferentiated(kernels.segment_reduce, data, reduce, **given)
    if offsets is None:
        assert lengths is not None  # or the kernel would have raised
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    axis %= data.dim()
    count, trailing = reference.shape[axis], (1,) * (data.dim() - axis - 1)
    places = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    # Two more segments take what lies before the first offset and past the last.
    segments = torch.searchsorted(offsets.contiguous(), places.contiguous(), right=True)
    segments = segments.reshape(*segments.shape, *trailing).expand(data.shape)
    how, neutral = _SEGMENT_REDUCTIONS[{"amax": "max", "amin": "min"}.get(reduce, reduce)]
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    start = data.new_full(shape, neutral if initial is None else initial)
    totals = start.scatter_reduce(axis, segments, data, how).narrow(axis, 1, count)
    sizes = offsets.diff().reshape(*reference.shape[: axis + 1], *trailing)
    return reference.where(sizes == 0, totals / sizes.clamp_min(1) if reduce == "mean" else totals)


@twin_of(torch.as_strided_scatter, Tensor.as_strided_scatter)
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Any:
    """PyTorch's gradient keeps the overwritten entries of `input`, and drops the others."""
    undifferentiated(torch.as_strided_scatter, input, src, size, stride, storage_offset)
    if not input.is_contiguous() or input.storage_offset():
        raise NotDifferentiableError(
            f"{user_location()}: as_strided_scatter has a derivative only for an input that is "
            "contiguous from the start of its storage. Pass "
            "`input.clone(memory_format=torch.contiguous_format)`."
        )
    places = torch.arange(input.numel(), device=input.device).as_strided(
        size, stride, storage_offset
    )
    written = input.flatten().scatter(0, places.flatten(), cast(src, input.dtype).flatten())
    return written.view(input.shape)
