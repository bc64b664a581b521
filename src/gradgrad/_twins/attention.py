"""Scaled dot-product attention: the formula, or a recomputing scan over blocks of queries."""

import math
import sys
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._autodiff.mode import may_be_differentiated
from gradgrad._autodiff.registry import twin_of
from gradgrad._scan.loop import autocast_dtype, is_unrolled, loop
from gradgrad._scan.steps import Tensors
from gradgrad._torch import kernels
from gradgrad._twins.forward_mode import sparing_the_graph

BLOCK = 128
# Up to this many scores a head, keeping them is faster than computing them again.
MOST_SCORES_KEPT = 1024 * 1024


@twin_of(F.scaled_dot_product_attention, always=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    # With dropout, a pass that needs no derivative must still draw as its recomputation will.
    if not dropout_p and not may_be_differentiated((query, key, value, attn_mask), in_twin=True):
        return NotImplemented
    lowered = autocast_dtype(query)
    query, key, value = (t.to(autocast_dtype(t) or t.dtype) for t in (query, key, value))
    mask = None if attn_mask is None else _as_plain_mask(attn_mask, query)
    if not _is_valid(query, key, value, mask, dropout_p, is_causal, enable_gqa):
        return NotImplemented
    if enable_gqa:
        key, value = (_repeat_heads(t, query.shape[-3]) for t in (key, value))
    if mask is not None and not _covers_scores(mask, query, key):
        return NotImplemented
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))

    dtype = query.dtype
    with torch.autocast(query.device.type, enabled=False) if lowered else nullcontext():
        # As in PyTorch's kernels, scores of half precision are worked out in float32.
        working = torch.promote_types(dtype, torch.float32)
        query, key, value = (t.to(working) for t in (query, key, value))
        queries, keys = query.shape[-2], key.shape[-2]
        if queries > 2 * BLOCK and queries * keys > MOST_SCORES_KEPT and not is_unrolled():
            return _in_blocks(query * scale, key, value, mask, dropout_p, is_causal).to(dtype)
        positions = torch.arange(queries, device=query.device) if is_causal else None
        weights, attends = _weights(query * scale, key, mask, positions)
        return _average(F.dropout(weights, dropout_p), value, attends).to(dtype)


def _as_plain_mask(mask: Tensor, query: Tensor) -> Tensor:
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(mask, biases.CausalBias):
        queries, keys = mask.seq_len_q, mask.seq_len_kv
        shift = keys - queries if mask.variant == biases.CausalVariant.LOWER_RIGHT else 0
        return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(shift)
    return mask.to(autocast_dtype(mask) or mask.dtype)


def _is_valid(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
) -> bool:
    """If not, the call goes to PyTorch, whose errors users know."""
    tensors = (query, key, value)
    if any(t.is_nested or t.dim() < 2 + grouped or t.dtype != query.dtype for t in tensors):
        return False
    if grouped and any(query.shape[-3] % t.shape[-3] != 0 for t in (key, value)):
        return False
    if mask is not None and (
        mask.dtype not in (torch.bool, torch.float32, query.dtype) or (causal and query.dim() != 4)
    ):
        return False
    return (
        query.is_floating_point()
        and 0 <= dropout <= 1
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] == value.shape[-2]
    )


def _scores_shape(query: Tensor, key: Tensor) -> tuple[int, ...]:
    batch = torch.broadcast_tensors(query[..., :0, :0], key[..., :0, :0])[0].shape[:-2]
    return (*batch, query.shape[-2], key.shape[-2])


def _covers_scores(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    shape = _scores_shape(query, key)
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    return mask.dim() <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    *batch, groups, length, width = tensor.shape
    copies = tensor.unsqueeze(-3).expand(*batch, groups, heads // groups, length, width)
    return copies.flatten(-4, -3)


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, positions: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The softmax of the scores, and which queries attend to anything (None: all of them).

    `positions` places the queries among the keys, for causal attention.
    """
    scores = query @ key.mT
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, torch.zeros((), dtype=query.dtype, device=query.device), -math.inf)
    attends = None
    if positions is not None:
        ahead = torch.arange(key.shape[-2], device=key.device) > positions[:, None]
        if mask is None:
            return _softmax(scores.masked_fill(ahead, -math.inf)), None
        mask = torch.where(ahead, -math.inf, mask)
    if mask is not None:
        # A row that is all -inf has no softmax. Leave it unmasked, and zero its output instead.
        attends = (mask != -math.inf).any(-1, keepdim=True)
        scores = scores + torch.where(attends, mask, 0)
    return _softmax(scores), attends


def _softmax(scores: Tensor) -> Tensor:
    """No row here is all -inf, so this skips the twin of softmax, which looks for such rows."""
    return sparing_the_graph(kernels.bare_softmax, scores, -1, False)


def _average(weights: Tensor, value: Tensor, attends: Tensor | None) -> Tensor:
    output = weights @ value
    return output if attends is None else torch.where(attends, output, 0)


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    *batch, queries, keys = _scores_shape(query, key)
    count = (queries + BLOCK - 1) // BLOCK
    # The last block is filled with copies of the last query, which are dropped at the end.
    positions = torch.arange(count * BLOCK, device=query.device).clamp(max=queries - 1)

    def blocks(tensor: Tensor) -> Tensor:
        return tensor.index_select(-2, positions).unflatten(-2, (count, BLOCK)).movedim(-3, 0)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=query.device)

    sliced = {"query": blocks(query), "positions": positions.view(count, BLOCK)}
    whole = {"key": key.contiguous(), "value": value.contiguous()}
    if mask is not None and mask.dim() > 1 and mask.shape[-2] != 1:
        # Slicing copies the mask, but spares each block a gradient as large as all of it.
        if mask.requires_grad:
            sliced["mask"] = blocks(mask)
        else:
            whole["full_mask"] = mask
    elif mask is not None:
        whole["mask"] = mask
    if dropout:
        sliced["query_draws"] = draw(count, *batch, BLOCK, 1)
        whole["key_draws"] = draw(*batch, 1, keys)

    def step(_: Tensors, slices: Tensors, invariants: Tensors) -> tuple[Tensors, Tensors]:
        given = dict(zip((*sliced, *whole), (*slices, *invariants), strict=True))
        if "full_mask" in given:
            given["mask"] = given["full_mask"].index_select(-2, given["positions"])
        weights, attends = _weights(
            given["query"], given["key"], given.get("mask"), given["positions"] if causal else None
        )
        if dropout:
            weights = weights * _kept(given["query_draws"], given["key_draws"], dropout)
        return [], [_average(weights, given["value"], attends)]

    _, (outputs,) = loop(step, [], [*sliced.values()], [*whole.values()], count, recompute=True)
    real_rows = torch.arange(queries, device=query.device)
    output = outputs.movedim(0, -3).flatten(-3, -2).index_select(-2, real_rows)
    return output / (1 - dropout) if 0 < dropout < 1 else output


def _kept(query_draws: Tensor, key_draws: Tensor, dropout: float) -> Tensor:
    """A dropout mask hashed from one draw a query and one a key, so it need not be stored."""
    bits = query_draws ^ key_draws
    for multiplier in (0x7FEB352D, 0x2C1B3C6D):
        bits = bits * multiplier
        bits = bits ^ ((bits >> 15) & 0x1FFFF)
    return ((bits * 0x297A2D39) >> 8) >= round((dropout - 0.5) * 2**24)
