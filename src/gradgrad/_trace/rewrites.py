"""Operators that are traced as something else, because of what they hide or assume.

Each takes the tracer and the operator's arguments, and may return `NotImplemented` to have the
operator traced as it is.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgrad._torch.kernels import factorises_the_transpose
from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._torch.symbolic import expression
from gradgrad._trace.refusal import Untraceable

if TYPE_CHECKING:
    from gradgrad._trace.tracer import Tracer

aten = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda rewrite: REWRITES.update(dict.fromkeys(ops, rewrite))


@_rewrites(aten.lift_fresh.default)
def _literal(tracer: "Tracer", tensor: Tensor) -> Tensor:
    return tracer.adopt(tensor) if type(tensor) is Tensor else tensor


@_rewrites(aten._has_same_storage_numel.default)
def _same_storage(tracer: "Tracer", a: Tensor, b: Tensor) -> bool:
    return True


@_rewrites(aten.is_same_size.default)
def _same_size(tracer: "Tracer", a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape)


@_rewrites(aten._new_zeros_with_same_feature_meta.default)
def _zeros_for_tangent(
    tracer: "Tracer", tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0
) -> Any:
    shape = [*tangent.shape[:self_num_batch_dims], *primal.shape]
    return tracer.run(aten.new_zeros.default, (primal, shape), {})


@_rewrites(aten.select.int)
def _first_batch_size(tracer: "Tracer", x: Tensor, axis: int, index: Any) -> Any:
    """Recurrent layers read the number of packed sequences from `batch_sizes[0]`."""
    if not hasattr(x, "sequences") or type(index) is not int or index != 0:
        return NotImplemented
    with without_dispatch_modes():
        first = torch.tensor(int(x.sequences), device=x.device)
    return tracer.adopt(first)


@_rewrites(aten._reshape_alias.default)
def _reshape_alias(tracer: "Tracer", x: Tensor, shape: Any, strides: Any) -> Any:
    return tracer.run(aten.view.default, (x, shape), {})


@_rewrites(aten.new_empty_strided.default)
def _new_empty(tracer: "Tracer", x: Tensor, shape: Any, strides: Any, **options: Any) -> Any:
    return tracer.run(aten.new_empty.default, (x, shape), options)


@_rewrites(aten.as_strided.default)
def _as_strided(tracer: "Tracer", x: Tensor, *geometry: Any) -> Any:
    cell = tracer.cell(x)
    if cell.views or not x.is_contiguous():
        tracer.refuse(Untraceable("calls as_strided on a view", "Clone the tensor first."))
    # The strides count elements of a row-major copy, whatever the back end makes of `x`.
    packed = tracer.tape.apply(aten.clone.default, tracer.read(x), memory_format=_ROW_MAJOR)
    return tracer.tensors(tracer.tape.apply(aten.as_strided.default, packed, *geometry))


_ROW_MAJOR = torch.contiguous_format


@_rewrites(aten.copy_.default)
def _copy(tracer: "Tracer", target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor) or tracer.is_constant(source):
        return NotImplemented
    tracer.check_writes([target], [target, source])
    apply, new = tracer.tape.apply, tracer.read(source)
    if (source.dtype, source.device) != (target.dtype, target.device):
        new = apply(aten._to_copy.default, new, dtype=target.dtype, device=target.device)
    if new.layout.shape != tracer.read(target).layout.shape:
        new = apply(aten.expand.default, new, list(target.shape))
    tracer.write(target, new)
    return target


@_rewrites(aten.native_dropout.default)
def _dropout(tracer: "Tracer", x: Tensor, p: float, train: bool | None) -> Any:
    """As noise and a product, the draw can be repeated on other data."""
    if train is False:
        return NotImplemented
    noise = tracer.run(aten.bernoulli.p, (x, 1 - p), {})
    scaled = tracer.run(aten.mul.Tensor, (noise, 1 / (1 - p) if p < 1 else 0.0), {})
    kept = tracer.run(aten.ne.Scalar, (noise, 0), {})
    return tracer.run(aten.mul.Tensor, (x, scaled), {}), kept


@_rewrites(aten._linalg_slogdet.default)
def _slogdet(tracer: "Tracer", x: Tensor) -> Any:
    """The kernel factorises the transpose of a contiguous matrix, and autograd relies on that.

    A back end may lay the matrix out otherwise, so the graph says which one is factorised.
    """
    if x.dtype not in (torch.float32, torch.float64) or x.dim() < 2 or x.shape[-1] != x.shape[-2]:
        return NotImplemented
    apply, matrix = tracer.tape.apply, tracer.read(x)
    if x.is_contiguous() and factorises_the_transpose():
        matrix = apply(aten.transpose.int, matrix, -2, -1)
    lu, pivots, _ = apply(aten.linalg_lu_factor_ex.default, matrix)
    rows = apply(aten.arange.start, 1, x.shape[-1] + 1, dtype=torch.int32, device=x.device)
    diagonal = apply(aten.diagonal.default, lu, 0, -2, -1)
    signs = apply(aten.sign.default, diagonal)
    kept = apply(aten.eq.Tensor, pivots, rows)
    signs = apply(aten.where.self, kept, signs, apply(aten.neg.default, signs))
    logarithms = apply(aten.log.default, apply(aten.abs.default, diagonal))
    sign, total = apply(aten.prod.dim_int, signs, -1), apply(aten.sum.dim_IntList, logarithms, [-1])
    return tuple(map(tracer.tensors, (sign, total, lu, pivots)))


def _batch_norm(op: Any) -> Callable[..., Any]:
    """The schema does not say that training updates the running statistics."""

    def rewrite(tracer: "Tracer", x: Tensor, *args: Any) -> Any:
        weight, bias, mean, variance, training, momentum, eps = args
        if not training or mean is None:
            return NotImplemented
        result = tracer.run(op, (x, weight, bias, None, None, True, momentum, eps), {})
        apply, batch = tracer.tape.apply, tracer.read(x)
        if x.dtype != mean.dtype:
            batch = apply(aten._to_copy.default, batch, dtype=mean.dtype)
        seen = apply(aten.var_mean.correction, batch, [0, *range(2, x.dim())], correction=1)
        for running, new in zip((variance, mean), seen, strict=True):
            tracer.write(running, apply(aten.lerp.Scalar, tracer.read(running), new, momentum))
        return result

    return rewrite


for _op in (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm):
    REWRITES[_op.default] = _batch_norm(_op.default)


def _positions(tracer: "Tracer", indices: list[Any]) -> list[Any] | None:
    """`indices` with each mask as integers, or `None` if there is no mask."""
    if not any(index is not None and index.dtype == torch.bool for index in indices):
        return None
    positions: list[Any] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
            continue
        # Whatever one mask selects has one length.
        key = aten.nonzero, tracer.read(index).value
        if key not in tracer.remembered:
            found = tracer.run(aten.nonzero.default, (index,), {})
            tracer.remembered[key] = tracer.run(aten.unbind.int, (found, 1), {})
        positions += tracer.remembered[key]
    return positions


def _fits(x: Tensor, indices: list[Any]) -> bool:
    axis = 0
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            if not index.dim() or x.shape[axis : axis + index.dim()] != index.shape:
                return False
            axis += index.dim() - 1
        axis += 1
    return True


@_rewrites(aten.index.Tensor)
def _index(tracer: "Tracer", x: Tensor, indices: list[Any]) -> Any:
    if not _fits(x, indices):
        tracer.refuse(Untraceable("indexes with a mask of another shape"))
    positions = _positions(tracer, indices)
    if positions is None:
        return NotImplemented
    selected = tracer.run(aten.index.Tensor, (x, positions), {})
    if len(indices) == 1:
        key = aten.index, tracer.read(indices[0]).value, tracer.read(selected).value
        tracer.remembered[key] = tracer.read(x)
    return selected


def _put_back(
    tracer: "Tracer", x: Tensor, indices: list[Any], new: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = y[mask]` as a `where`, which has no size that depends on data. Else `None`."""
    if len(indices) != 1:
        return None
    apply, mask, old = tracer.tape.apply, tracer.read(indices[0]), tracer.read(x)
    whole = tracer.remembered.get((aten.index, mask.value, tracer.read(new).value))
    if whole is None or whole.layout.dtype != x.dtype:
        return None
    settled = tracer.shapes.sizes.settled
    if len({tuple(expression(settled(n)) for n in ref.layout.sizes) for ref in (whole, old)}) > 1:
        return None
    for _ in range(x.dim() - indices[0].dim()):
        mask = apply(aten.unsqueeze.default, mask, -1)
    if mask.layout.device != x.device:
        mask = apply(aten._to_copy.default, mask, device=x.device)
    return apply(
        aten.where.self, mask, apply(aten.add.Tensor, old, whole) if accumulate else whole, old
    )


@_rewrites(aten.new_zeros.default)
def _new_zeros(tracer: "Tracer", x: Tensor, shape: Any, **options: Any) -> Any:
    """Autograd starts many a gradient so, and that should not keep `x` in the graph."""
    given = {name: option for name, option in options.items() if option is not None}
    options = {"dtype": x.dtype, "device": x.device, **given}
    if tracer.is_constant(x):
        return NotImplemented
    return tracer.tensors(tracer.tape.apply(aten.zeros.default, list(shape), **options))


def _index_put(op: Any) -> Callable[..., Any]:
    def rewrite(tracer: "Tracer", x: Tensor, indices: list[Any], new: Tensor, *rest: Any) -> Any:
        if (merged := _put_back(tracer, x, indices, new, *rest[:1])) is not None:
            if op is aten.index_put.default:
                return tracer.tensors(merged)
            tracer.check_writes([x], [x, new])
            tracer.write(x, merged)
            return x
        single = all(type(size) is int for size in new.shape) and math.prod(new.shape) == 1
        positions = None if single or not _fits(x, indices) else _positions(tracer, indices)
        if positions is None and op is not aten._index_put_impl_.default:
            return NotImplemented
        put = aten.index_put.default if op is aten.index_put.default else aten.index_put_.default
        return tracer.run(put, (x, positions or indices, new, *rest[:1]), {})

    return rewrite


for _op in (aten.index_put, aten.index_put_, aten._index_put_impl_):
    REWRITES[_op.default] = _index_put(_op.default)
