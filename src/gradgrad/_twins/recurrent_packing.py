"""Packed sequences as padded ones with a mask, in operations whose shapes do not depend on data."""

import torch
from torch import Tensor


class Packing:
    """Where each of the `rows` packed rows lies in a padded `(time, batch, features)` array."""

    def __init__(self, batch_sizes: Tensor, batch: int, rows: int) -> None:
        ends = batch_sizes.cumsum(0)
        starts = ends - batch_sizes
        sequences = torch.arange(batch, device=batch_sizes.device)
        live = sequences < batch_sizes[:, None]
        self.live = live[..., None]
        self._row_at = torch.where(live, starts[:, None] + sequences, 0)
        row = torch.arange(rows, device=batch_sizes.device)
        self._time = torch.searchsorted(ends, row, right=True)
        self._sequence = row - starts[self._time]

    def pad(self, data: Tensor) -> Tensor:
        return torch.where(self.live, data[self._row_at], 0)

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self._time, self._sequence]
