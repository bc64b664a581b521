"""How a write to a view reaches the tensor that it is a view of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten


class ViewOp(NamedTuple):
    """Result number `index` (`None` for the only one) of `op(base, *args, **kwargs)`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: int | None = None  # Which result, of an operator that gives several.


Apply = Callable[..., Any]

_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}
SAME = {aten.detach.default, aten.alias.default, aten._fw_primal.default, aten._make_dual.default}
_OWN_INVERSE = {aten.t.default, aten.transpose.int}
_UNDONE_BY = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    aten._conj.default: aten._conj.default,
    aten._neg_view.default: aten._neg_view.default,
}
_SCATTERS = {
    aten.select.int: aten.select_scatter.default,
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


def scattered(apply: Apply, base: Any, view: ViewOp, new: Any) -> Any:
    """`base`, with `new` in the place that `view` shows. `apply(op, *args)` records a node."""
    op, args, sizes = view.op, view.args, list(base.layout.sizes)
    if op in SAME:
        return new
    if op in _RESHAPES:
        return apply(aten.reshape.default, new, sizes)
    if op in _OWN_INVERSE:
        return apply(op, new, *args)
    if op in _UNDONE_BY:
        return apply(_UNDONE_BY[op], new)
    if op in _SCATTERS:
        return apply(_SCATTERS[op], base, new, *args)
    if op is aten.view.dtype:
        return apply(op, new, base.layout.dtype)
    if op is aten.permute.default:
        axes = [axis % len(sizes) for axis in args[0]]
        return apply(op, new, [axes.index(axis) for axis in range(len(sizes))])
    if op is aten.unbind.int:
        return apply(aten.select_scatter.default, base, new, args[0] if args else 0, view.part)
    # Any other view: see where it takes each element from.
    count = 1
    for size in sizes:
        count = count * size
    places = apply(aten.arange.default, count, dtype=torch.int64, device=base.layout.device)
    places = shown(apply, apply(aten.reshape.default, places, sizes), view)
    flat = apply(aten.index_put.default, apply(aten.reshape.default, base, [count]), [places], new)
    return apply(aten.reshape.default, flat, sizes)


def shown(apply: Apply, base: Any, view: ViewOp) -> Any:
    """What `view` shows of `base`."""
    if view.op in SAME:
        return base
    if view.op is aten.view.default:
        return apply(aten.reshape.default, base, *view.args)
    result = apply(view.op, base, *view.args, **view.kwargs)
    return result if view.part is None else result[view.part]
