"""The Python numbers that a program can take as inputs, since a 0-d tensor does as well."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradgrad._record.layouts import Form

# The dtype and device of the tensor that may stand for a number.
Scalar: TypeAlias = tuple[torch.dtype, torch.device] | None


def _scaled(func: Any, x: Any, y: Any, *, alpha: Any = None, **options: Any) -> Any:
    return func(x, y if alpha is None else y * alpha, **options)


def _compound(func: Any, x: Any, y: Any, z: Any, *, value: Any) -> Any:
    return func(x, y * value, z)


def _softplus(func: Any, input: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    linear = input * beta > threshold
    # The branch that is not taken must stay finite, or its derivative is NaN.
    smooth = torch.where(linear, 0.0, input * beta).exp().log1p() / beta
    return torch.where(linear, input, smooth)


def _leaky_relu(func: Any, input: Tensor, negative_slope: Any, inplace: bool = False) -> Tensor:
    result = torch.where(input > 0, input, input * negative_slope)
    return input.copy_(result) if inplace else result


def _as_it_is(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


_PLAIN = (
    "mul rmul imul multiply div rdiv idiv truediv rtruediv itruediv divide true_divide "
    "radd iadd isub pow rpow ipow lt le gt ge eq ne where masked_fill lerp "
    "clamp clip clamp_min clamp_max"
)
# By the function's name without underscores: how to call it with tensors for its numbers.
WITH_TENSORS: dict[str, Any] = {
    **dict.fromkeys(_PLAIN.split(), _as_it_is),
    **dict.fromkeys(("add", "sub", "subtract", "rsub"), _scaled),
    **dict.fromkeys(("addcmul", "addcdiv"), _compound),
    "softplus": _softplus,
    "leaky_relu": _leaky_relu,
}


def scalar_for(forms: Sequence[Form]) -> Scalar:
    """The tensor that leaves the result's dtype as a Python number would."""
    if any(form.dtype.is_complex for form in forms):
        return None
    floating = [form for form in forms if form.dtype.is_floating_point]
    # Tensors with axes decide the dtype, if there are any.
    deciding = [form for form in floating if form.axes] or floating
    if not deciding:
        return None
    dtype = reduce(torch.promote_types, (form.dtype for form in deciding))
    return (dtype, deciding[0].device) if dtype.itemsize >= 4 else None
