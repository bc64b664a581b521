"""The checks that PyTorch's kernels make of their arguments, and its shape functions do not.

A call that fails one is left to the kernel, which raises its own error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradgrad._backend.lower.arrays import Array
from gradgrad._backend.lower.rules import Result, overloads


def _one_dtype(result: Result, *arguments: Any) -> bool:
    return all(a.dtype == result.dtype for a in arguments if isinstance(a, Array))


def _product_and_bias(result: Result, bias: Array, *rest: Any) -> bool:
    sizes = zip(bias.shape[::-1], result.shape[::-1], strict=False)
    broadcasts = bias.rank <= len(result.shape) and all(own in (1, whole) for own, whole in sizes)
    return broadcasts and _one_dtype(result, bias, *rest)


def _addition(result: Result, _: Any, __: Any, alpha: Any) -> bool:
    return type(alpha) is not bool and (result.dtype.is_floating_point or type(alpha) is not float)


def _subtraction(result: Result, x: Any, y: Any, alpha: Any) -> bool:
    booleans = (a.dtype == torch.bool if isinstance(a, Array) else type(a) is bool for a in (x, y))
    return not any(booleans) and _addition(result, x, y, alpha)


def _index_add(result: Result, x: Array, dim: int, index: Array, values: Array, _: Any) -> bool:
    axis = x.axis(dim)
    return values.shape == (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _index_select(result: Result, table: Array, dim: int, index: Array) -> bool:
    return index.rank <= 1


def _convolution(result: Result, *arguments: Any) -> bool:
    strides: Sequence[int] = arguments[3]
    is_transposed, output_padding = arguments[6:8]
    # Either may give one number for all the axes.
    pairs = zip([*strides] * len(output_padding), [*output_padding] * len(strides), strict=True)
    return not is_transposed or all(extra < stride for stride, extra in pairs)


def _in_range(result: Result, *arguments: Any) -> bool:
    """A kernel refuses a finite number that would be infinite in its dtype."""
    largest = torch.finfo(result.dtype).max if result.dtype.is_floating_point else torch.inf
    return not any(largest < abs(a) < torch.inf for a in arguments if isinstance(a, float))


_BY_NAMES: dict[str, Callable[..., bool]] = {
    "mm bmm mv dot": _one_dtype,
    "addmm baddbmm": _product_and_bias,
    "add": _addition,
    "sub rsub": _subtraction,
    "index_add": _index_add,
    "index_select": _index_select,
    "convolution": _convolution,
    "masked_fill full full_like new_full fill.Scalar constant_pad_nd": _in_range,
    "clamp clamp_min clamp_max hardtanh threshold": _in_range,
}

# Each takes what the operator's rule takes.
IS_VALID = {name: check for names, check in _BY_NAMES.items() for name in overloads(names)}
