"""Telling by its value that a number or an array was computed from one that left PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

_FUNCTIONS = """
    clone exp expm1 log log1p log10 sqrt square reciprocal sin cos tan tanh sinh cosh atan erf
    lgamma sigmoid
"""


def images(tensor: Tensor) -> Tensor:
    """The common functions of `tensor`, flattened, a row for each."""
    x = tensor.detach().flatten()[:16].double().cpu()
    return torch.stack([getattr(torch, name)(x) for name in _FUNCTIONS.split()])


def is_among(value: Any, known: Tensor) -> bool:
    """Whether `value` is a row of `known` or its negative, and not by chance."""
    if isinstance(value, Tensor):
        x = value.detach().flatten()[:16].double().cpu()
        tolerance = 4 * torch.finfo(torch.float32).eps
    elif math.isfinite(value) and float(f"{value:.6g}") != value:  # Round numbers match by chance.
        x, tolerance = torch.tensor([value], dtype=torch.float64, device="cpu"), 1e-14
    else:
        return False
    if x.shape != known.shape[1:] or bool((x == x.round()).all()):
        return False
    return bool(((known.abs() - x.abs()).abs() <= tolerance * x.abs()).all(1).any())
