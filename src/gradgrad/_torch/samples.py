"""The layouts of an operator's results, read off PyTorch's real kernel on small tensors of zeros.

A fake kernel takes milliseconds, and a real one microseconds. Where sizes are symbolic, a prime
stands for each symbol, and the sizes of the results are factored back into symbols. An answer
counts only if other primes give it again. It serves only operators that never ask
which of two sizes is the larger, so that an answer for two primes is the answer for every size.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_MOST_ELEMENTS = 1 << 20

# These take every size as it comes. So does each elementwise operator.
_FOR_ANY_SIZE = """
    view _unsafe_view _reshape_alias permute t transpose unsqueeze squeeze expand alias detach clone
    _to_copy copy mm bmm addmm baddbmm mv dot sum mean amax amin linalg_vector_norm cat stack flip
    zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty zeros ones full
    index index_select gather index_add index_put scatter_add tanh_backward sigmoid_backward
    silu_backward softplus_backward gelu_backward threshold_backward gelu softplus mse_loss
    mse_loss_backward _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
"""
# These compare indices with the length of one axis. Each has the places of that axis and its shape.
_ALONG_A_FIXED_AXIS = {
    **dict.fromkeys(("select", "slice", "unbind"), (1, 0)),
    **dict.fromkeys(("split", "split_with_sizes", "select_scatter", "slice_scatter"), (2, 0)),
    **dict.fromkeys(("select_backward", "slice_backward"), (2, 1)),
}


class Monomial(NamedTuple):
    """A size that is a whole number times some symbols."""

    factor: int
    symbols: tuple[sympy.Symbol, ...]  # In order, and repeated for a power.


class SampledLayout(NamedTuple):
    """A tensor. Each of its sizes and strides is an `int` or a `Monomial`."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


class NoSample(Exception):
    """This call needs the fake kernel."""


@lru_cache(4096)
def monomial(size: sympy.Expr) -> Monomial:
    factor, rest = size.as_coeff_Mul()
    powers = rest.as_powers_dict().items()
    if not (factor.is_Integer and all(s.is_Symbol and k.is_Integer and k > 0 for s, k in powers)):
        raise NoSample
    return Monomial(int(factor), tuple(sorted((s for s, k in powers for _ in range(k)), key=str)))


@cache
def can_be_sampled(op: Any) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    name = op.overloadpacket.__name__
    is_listed = name in _FOR_ANY_SIZE.split() or name in _ALONG_A_FIXED_AXIS
    return is_listed or torch.Tag.pointwise in op.tags


def sampled(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)` on the CPU, with a `SampledLayout` for each tensor."""
    sizes = list(_sizes_in((args, *kwargs.values())))
    symbols = list(
        dict.fromkeys(s for size in sizes if type(size) is Monomial for s in size.symbols)
    )
    if not symbols:
        return _run(op, args, kwargs, {})
    if (places := _ALONG_A_FIXED_AXIS.get(op.overloadpacket.__name__)) is not None:
        _check_fixed_axis(args, kwargs, *places)
    factors = {size.factor if type(size) is Monomial else size for size in sizes} - {0}
    primes = [p for p in _PRIMES if all(factor % p for factor in factors)]
    # A fixed size that the operator makes may hold one of the primes, so a third try can decide.
    answers = []
    for start in range(0, len(primes) - len(symbols) + 1, len(symbols))[:3]:
        answer = _run(op, args, kwargs, dict(zip(symbols, primes[start:], strict=False)))
        if answer in answers:
            return answer
        answers.append(answer)
    raise NoSample


def _check_fixed_axis(args: Any, kwargs: dict[str, Any], axis_at: int, shape_at: int) -> None:
    axis = args[axis_at] if axis_at < len(args) else kwargs.get("dim", 0)
    shape = args[shape_at].sizes if type(args[shape_at]) is SampledLayout else args[shape_at]
    indices = [x for x in args[shape_at + 1 :] if type(x) is not SampledLayout]
    if not (type(axis) is int and -len(shape) <= axis < len(shape)):
        raise NoSample
    if Monomial in map(type, _sizes_in((shape[axis], indices))):
        raise NoSample


def _sizes_in(item: Any) -> Iterator[Any]:
    kind = type(item)
    if kind is int or kind is Monomial:
        yield item
    elif kind is SampledLayout:
        yield from item.sizes
        yield from item.strides
    elif kind is list or kind is tuple:
        for part in item:
            yield from _sizes_in(part)


def _run(op: Any, args: Any, kwargs: dict[str, Any], primes: dict[sympy.Symbol, int]) -> Any:
    is_view = op.is_view or op is torch.ops.aten._unsafe_view.default

    def real(item: Any) -> Any:
        kind = type(item)
        if kind is Monomial:
            return item.factor * prod(map(primes.__getitem__, item.symbols))
        if kind is SampledLayout:
            return _zeros(real(item.sizes), real(item.strides), item.dtype, is_view)
        return [real(part) for part in item] if kind is list or kind is tuple else item

    given = real(args)
    if not is_view and _most_elements(op, given) > _MOST_ELEMENTS:
        raise NoSample
    try:
        result = op(*given, **{name: real(item) for name, item in kwargs.items()})
    except Exception:  # Perhaps only on zeros, on the CPU, or unless two symbols are equal.
        raise NoSample from None
    return _described(result, (lambda n: _factored(n, primes)) if primes else int)


def _zeros(sizes: list[int], strides: list[int], dtype: torch.dtype, is_unread: bool) -> Tensor:
    if min(sizes, default=1) < 1:
        raise NoSample
    if is_unread:
        return torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if span > _MOST_ELEMENTS:
        raise NoSample
    return torch.zeros(span, dtype=dtype, device="cpu").as_strided(sizes, strides)


def _most_elements(op: Any, args: list[Any]) -> int:
    """A bound on the size of the result, which may be much larger than any argument."""
    shapes: list[Any] = [x.shape for x in args if isinstance(x, Tensor)]
    shapes += [x for x in args if type(x) is list and x and type(x[0]) is int]
    if op.overloadpacket.__name__ in ("index", "index_select"):
        indices = args[-1] if type(args[-1]) is list else args[-1:]
        entries = prod(x.numel() for x in indices if x is not None)
        return entries * prod(shapes[0]) // min(shapes[0], default=1)
    rank = max(map(len, shapes), default=0)
    return prod(max(abs(s[-i]) for s in shapes if len(s) >= i) for i in range(1, rank + 1))


def _described(result: Any, size: Callable[[int], Any]) -> Any:
    if isinstance(result, Tensor):
        if result.layout is not torch.strided or result.is_conj() or not result.numel():
            raise NoSample
        sizes, strides = tuple(map(size, result.shape)), tuple(map(size, result.stride()))
        return SampledLayout(sizes, strides, result.dtype)
    if type(result) not in (list, tuple):
        raise NoSample
    return type(result)(_described(part, size) for part in result)


def _factored(number: int, primes: dict[sympy.Symbol, int]) -> int | Monomial:
    symbols = []
    for symbol, prime in primes.items():
        while number and number % prime == 0:
            symbols.append(symbol)
            number //= prime
    return Monomial(number, tuple(symbols)) if symbols else number
