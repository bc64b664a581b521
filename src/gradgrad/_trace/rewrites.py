"""Operators that are recorded as something else, because of what they hide or assume.

Each takes the recorder and the operator's arguments, and may return `NotImplemented` to have the
operator recorded as it is.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._torch.symbolic import expression
from gradgrad._trace.refusal import Untraceable

if TYPE_CHECKING:
    from gradgrad._trace.recorder import Recorder

aten = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda rewrite: REWRITES.update(dict.fromkeys(ops, rewrite))


@_rewrites(aten.lift_fresh.default)
def _literal(recorder: "Recorder", tensor: Tensor) -> Tensor:
    return recorder.adopt(tensor) if type(tensor) is Tensor else tensor


@_rewrites(aten._has_same_storage_numel.default)
def _same_storage(recorder: "Recorder", a: Tensor, b: Tensor) -> bool:
    return True


@_rewrites(aten.is_same_size.default)
def _same_size(recorder: "Recorder", a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape)


@_rewrites(aten._new_zeros_with_same_feature_meta.default)
def _zeros_for_tangent(
    recorder: "Recorder", tangent: Tensor, primal: Tensor, *, self_num_batch_dims: int = 0
) -> Any:
    shape = [*tangent.shape[:self_num_batch_dims], *primal.shape]
    return recorder.run(aten.new_zeros.default, (primal, shape), {})


@_rewrites(aten.select.int)
def _first_batch_size(recorder: "Recorder", x: Tensor, axis: int, index: Any) -> Any:
    """Recurrent layers read the number of packed sequences from `batch_sizes[0]`."""
    if not hasattr(x, "sequences") or type(index) is not int or index != 0:
        return NotImplemented
    with without_dispatch_modes():
        first = torch.tensor(int(x.sequences), device=x.device)
    return recorder.adopt(first)


@_rewrites(aten._reshape_alias.default)
def _reshape_alias(recorder: "Recorder", x: Tensor, shape: Any, strides: Any) -> Any:
    return recorder.run(aten.view.default, (x, shape), {})


@_rewrites(aten.new_empty_strided.default)
def _new_empty(recorder: "Recorder", x: Tensor, shape: Any, strides: Any, **options: Any) -> Any:
    return recorder.run(aten.new_empty.default, (x, shape), options)


@_rewrites(aten.as_strided.default)
def _as_strided(recorder: "Recorder", x: Tensor, *geometry: Any) -> Any:
    cell = recorder.cell(x)
    if cell.views or not x.is_contiguous():
        recorder.refuse(Untraceable("calls as_strided on a view", "Clone the tensor first."))
    # The strides count elements of a row-major copy, whatever the back end makes of `x`.
    packed = recorder.tape.apply(aten.clone.default, recorder.read(x), memory_format=_ROW_MAJOR)
    return recorder.tensors(recorder.tape.apply(aten.as_strided.default, packed, *geometry))


_ROW_MAJOR = torch.contiguous_format


@_rewrites(aten.copy_.default)
def _copy(recorder: "Recorder", target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor) or recorder.is_constant(source):
        return NotImplemented
    recorder.check_writes([target], [target, source])
    apply, new = recorder.tape.apply, recorder.read(source)
    if (source.dtype, source.device) != (target.dtype, target.device):
        new = apply(aten._to_copy.default, new, dtype=target.dtype, device=target.device)
    if new.layout.shape != recorder.read(target).layout.shape:
        new = apply(aten.expand.default, new, list(target.shape))
    recorder.write(target, new)
    return target


@_rewrites(aten.native_dropout.default)
def _dropout(recorder: "Recorder", x: Tensor, p: float, train: bool | None) -> Any:
    """As noise and a product, the draw can be repeated on other data."""
    if train is False:
        return NotImplemented
    noise = recorder.run(aten.bernoulli.p, (x, 1 - p), {})
    scaled = recorder.run(aten.mul.Tensor, (noise, 1 / (1 - p) if p < 1 else 0.0), {})
    kept = recorder.run(aten.ne.Scalar, (noise, 0), {})
    return recorder.run(aten.mul.Tensor, (x, scaled), {}), kept


def _batch_norm(op: Any) -> Callable[..., Any]:
    """The schema does not say that training updates the running statistics."""

    def rewrite(recorder: "Recorder", x: Tensor, *args: Any) -> Any:
        weight, bias, mean, variance, training, momentum, eps = args
        if not training or mean is None:
            return NotImplemented
        result = recorder.run(op, (x, weight, bias, None, None, True, momentum, eps), {})
        apply, batch = recorder.tape.apply, recorder.read(x)
        if x.dtype != mean.dtype:
            batch = apply(aten._to_copy.default, batch, dtype=mean.dtype)
        seen = apply(aten.var_mean.correction, batch, [0, *range(2, x.dim())], correction=1)
        for running, new in zip((variance, mean), seen, strict=True):
            recorder.write(running, apply(aten.lerp.Scalar, recorder.read(running), new, momentum))
        return result

    return rewrite


for _op in (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm):
    REWRITES[_op.default] = _batch_norm(_op.default)


def _positions(recorder: "Recorder", indices: list[Any]) -> list[Any] | None:
    """`indices` with each mask as integers, or `None` if there is no mask."""
    if not any(index is not None and index.dtype == torch.bool for index in indices):
        return None
    positions: list[Any] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
            continue
        # Whatever one mask selects has one length.
        key = aten.nonzero, recorder.read(index).value
        if key not in recorder.remembered:
            found = recorder.run(aten.nonzero.default, (index,), {})
            recorder.remembered[key] = recorder.run(aten.unbind.int, (found, 1), {})
        positions += recorder.remembered[key]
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
def _index(recorder: "Recorder", x: Tensor, indices: list[Any]) -> Any:
    if not _fits(x, indices):
        recorder.refuse(Untraceable("indexes with a mask of another shape"))
    positions = _positions(recorder, indices)
    if positions is None:
        return NotImplemented
    selected = recorder.run(aten.index.Tensor, (x, positions), {})
    if len(indices) == 1:
        key = aten.index, recorder.read(indices[0]).value, recorder.read(selected).value
        recorder.remembered[key] = recorder.read(x)
    return selected


def _put_back(
    recorder: "Recorder", x: Tensor, indices: list[Any], new: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = y[mask]` as a `where`, which has no size that depends on data. Else `None`."""
    if len(indices) != 1:
        return None
    apply, mask, old = recorder.tape.apply, recorder.read(indices[0]), recorder.read(x)
    whole = recorder.remembered.get((aten.index, mask.value, recorder.read(new).value))
    if whole is None or whole.layout.dtype != x.dtype:
        return None
    settled = recorder.shapes.sizes.settled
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
def _new_zeros(recorder: "Recorder", x: Tensor, shape: Any, **options: Any) -> Any:
    """Autograd starts many a gradient so, and that should not keep `x` in the graph."""
    given = {name: option for name, option in options.items() if option is not None}
    options = {"dtype": x.dtype, "device": x.device, **given}
    if recorder.is_constant(x):
        return NotImplemented
    return recorder.tensors(recorder.tape.apply(aten.zeros.default, list(shape), **options))


def _index_put(op: Any) -> Callable[..., Any]:
    def rewrite(
        recorder: "Recorder", x: Tensor, indices: list[Any], new: Tensor, *rest: Any
    ) -> Any:
        if (merged := _put_back(recorder, x, indices, new, *rest[:1])) is not None:
            if op is aten.index_put.default:
                return recorder.tensors(merged)
            recorder.check_writes([x], [x, new])
            recorder.write(x, merged)
            return x
        single = all(type(size) is int for size in new.shape) and math.prod(new.shape) == 1
        positions = None if single or not _fits(x, indices) else _positions(recorder, indices)
        if positions is None and op is not aten._index_put_impl_.default:
            return NotImplemented
        put = aten.index_put.default if op is aten.index_put.default else aten.index_put_.default
        return recorder.run(put, (x, positions or indices, new, *rest[:1]), {})

    return rewrite


for _op in (aten.index_put, aten.index_put_, aten._index_put_impl_):
    REWRITES[_op.default] = _index_put(_op.default)
