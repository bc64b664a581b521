"""Parameters, read and written as one vector."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from gradgrad._ir.location import user_location
from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.lists import concatenated, copy_each


class Weights:
    """The vector is real. A complex weight has two entries in it, its real and imaginary part."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        _check(parameters)
        self.parameters = list(parameters)
        self.sizes = [p.numel() * (1 + p.is_complex()) for p in parameters]
        self.count = sum(self.sizes)
        self.device = parameters[0].device
        self.dtype = reduce(torch.promote_types, (p.dtype.to_real() for p in parameters))
        self.epsilon = max(torch.finfo(p.dtype).eps for p in parameters)
        # Curvature squares the condition number, which float32 cannot hold. MPS has no float64.
        self.wide = torch.float32 if self.device.type == "mps" else torch.float64
        self._is_real = not any(p.is_complex() for p in parameters)
        self._buffer = torch.empty(self.count, dtype=self.dtype, device=self.device)
        self._pieces = self._shaped(self._buffer)

    def _shaped(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector` for the real parameters, and copies for the complex ones."""
        return [
            torch.complex(*piece.view(*p.shape, 2).unbind(-1))
            if p.is_complex()
            else piece.view(p.shape)
            for piece, p in zip(vector.split(self.sizes), self.parameters, strict=True)
        ]

    def split(self, vector: Tensor) -> list[Tensor]:
        """A tensor for each parameter, of its shape and dtype."""
        return [x.to(p.dtype) for x, p in zip(self._shaped(vector), self.parameters, strict=True)]

    def read(self) -> Tensor:
        with torch.no_grad():
            return self.joined(self.parameters)

    def write(self, vector: Tensor) -> None:
        self._buffer.copy_(vector)
        with torch.no_grad():
            copy_each(self.parameters, self._pieces if self._is_real else self.split(vector))

    def joined(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """One vector from a tensor for each parameter. `None` stands for zeros."""
        dense = [
            torch.zeros_like(piece) if t is None else t.to_dense() if t.is_sparse else t
            for t, piece in zip(tensors, self._pieces, strict=True)
        ]
        vector = concatenated(dense if self._is_real else [*map(as_real, dense)])
        # A gradient takes on the subclass of the tensors that it passed through.
        plain = type(vector) is Tensor and not vector.requires_grad
        return vector if plain else vector.as_subclass(Tensor).detach()


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor gains a last axis, with its real and imaginary parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_parts(tensor: Tensor) -> list[Tensor]:
    return list(as_real(tensor).unbind(-1)) if tensor.is_complex() else [tensor]


def trained(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each of `parameters` that is not frozen, once."""
    found = list({id(p): p for p in parameters if p.requires_grad}.values())
    if not found:
        raise ValueError(
            f"{user_location()}: every parameter is frozen. Call requires_grad_() on those that "
            "should train."
        )
    return found


def _check(parameters: Sequence[Tensor]) -> None:
    for p in parameters:
        if not isinstance(p, Tensor):
            raise TypeError(
                f"{user_location()}: params must hold tensors, not {type(p).__name__}. "
                "Pass model.parameters()."
            )
        if p.dtype.to_real() not in (torch.float32, torch.float64):
            raise TypeError(
                f"{user_location()}: a parameter is {p.dtype}, and second-order methods need "
                "single or double precision. Call model.double()."
            )
        if not has_memory(p):
            raise TypeError(
                f"{user_location()}: a parameter is sharded, sparse or without data, and "
                "second-order methods need whole, dense weights. Use an unsharded model, or "
                "torch.optim.Adam."
            )
    if len(devices := {str(p.device) for p in parameters}) > 1:
        raise ValueError(
            f"{user_location()}: the parameters lie on {' and '.join(sorted(devices))}. "
            "Move them to one device with model.to(device)."
        )
