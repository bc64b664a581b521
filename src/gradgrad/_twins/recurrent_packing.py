"""Packed sequences as padded ones with a mask.

While tracing, `batch_sizes` holds no data. It then carries the attribute `sequences`, the size of
the batch, and, if it was packed in the same trace, `live`: the mask of real steps.
"""

from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._torch.functorch import tracing
from gradgrad._torch.kernels import assume, pack_padded, pad_packed


class Packing:
    """Where each packed row lies in a padded `(time, batch, ...)` array."""

    def __init__(self, batch_sizes: Tensor, batch: int, data: Tensor) -> None:
        known = getattr(batch_sizes, "live", None)
        if known is not None:
            self.live, self._places = known.to(data.device), (known,)
            return
        # Indexing by the mask would give a size that depends on data, and `data` has one already.
        sizes = batch_sizes.to(data.device)
        self.live = torch.arange(batch, device=data.device) < sizes[:, None]
        ends = sizes.cumsum(0)
        row = torch.arange(data.shape[0], device=data.device)
        time = torch.searchsorted(ends, row, right=True)
        self._places = time, row - (ends - sizes)[time]  # type: ignore[assignment]

    def pad(self, data: Tensor, filler: float = 0.0) -> Tensor:
        return _filled((*self.live.shape, *data.shape[1:]), filler, data).index_put(
            self._places, data
        )

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self._places]


def _filled(shape: tuple[int, ...], filler: float, like: Tensor) -> Tensor:
    # `new_full` would keep the packed rows in a graph that has no other use for them.
    return torch.full(shape, filler, dtype=like.dtype, device=like.device)


def _is_readable(tensor: Tensor) -> bool:
    if not tracing():
        return True
    from gradgrad._trace.tracer import current_tracer

    tracer = current_tracer()
    return tracer is not None and tracer.is_constant(tensor)


@twin_of(pack_padded)
def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    if input.dim() < 2 or input.numel() == 0 or lengths.dim() != 1 or not lengths.is_cpu:
        return NotImplemented
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded.shape[:2]
    if lengths.shape[0] != batch:
        return NotImplemented
    ordered = (lengths > 0).all() & (lengths[:-1] >= lengths[1:]).all()
    if _is_readable(lengths):
        if not ordered or int(lengths[0]) > steps:
            return NotImplemented
        live = torch.arange(int(lengths[0]), device="cpu")[:, None] < lengths
        return padded[: live.shape[0]][live], live.sum(1)

    torch.ops.aten._assert_async.msg(
        ordered & (lengths[0] <= steps),
        "pack_padded_sequence needs lengths from 1 to the padded length, in decreasing order "
        "unless enforce_sorted=False",
    )
    live = torch.arange(steps, device="cpu")[:, None] < lengths
    data, batch_sizes = padded[live], live.sum(1)[live[:, 0]]
    for holds in (batch_sizes.shape[0] >= 1, batch_sizes.shape[0] <= steps, data.shape[0] >= 1):
        assume(holds)
    batch_sizes.sequences, batch_sizes.live = batch, live  # type: ignore[attr-defined]
    return data, batch_sizes


@twin_of(pad_packed)
def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> Any:
    if batch_sizes.dim() != 1 or data.dim() == 0 or total_length < batch_sizes.shape[0]:
        return NotImplemented
    packing = Packing(batch_sizes, int(batch_sizes[0]), data)
    padded = packing.pad(data, padding_value)
    # One more step of filler stands for all that lie beyond the padded array.
    steps = padded.shape[0]
    padded = torch.cat([padded, _filled((1, *padded.shape[1:]), padding_value, data)])
    padded = padded.index_select(0, torch.arange(total_length, device=data.device).clamp(max=steps))
    return padded.transpose(0, 1) if batch_first else padded, packing.live.sum(0).cpu()
