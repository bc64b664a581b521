"""The tensors that PyTorch holds for a plan, and the Python source that makes and views them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradgrad._backend.codegen.storage import laid_out
from gradgrad._backend.lower.builder import source_view
from gradgrad._backend.lower.views import View
from gradgrad._backend.source import Code, Source
from gradgrad._ir.graph import Size, Value
from gradgrad._ir.primitives import Given, Number, Op, Read
from gradgrad._ir.sizes import product

_SMALL = 4096


class UnexpectedInput(Exception):
    """A tensor or an index is not what native code was made for."""


def dense(
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    order: tuple[int, ...] | None,
    device: torch.device | None = None,
) -> torch.Tensor:
    """`tensor` with its numbers side by side in memory, so that native code may read them.

    Without `device` it must be on the CPU, which is quicker to ask.
    """
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.layout is not torch.strided:
        raise UnexpectedInput
    if not (tensor.is_cpu if device is None else tensor.device == device):
        raise UnexpectedInput
    tensor = tensor.permute(order) if order else tensor
    if is_dense(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    # A lazily negated tensor, or one of lazy zeros, does not hold its values.
    return tensor.is_contiguous() and bool(tensor.data_ptr()) and not tensor.is_neg()


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(*order).contiguous().permute(back)


class Held(NamedTuple):
    """An op as a tensor: the order in which its axes are stored, and the view that it shows."""

    layout: tuple[int, ...]
    view: View | None = None
    order: Sequence[int] = ()


def held_for(view: View, value: Value) -> Held:
    """How to store an op so that `view` of it is laid out as PyTorch would lay out `value`."""
    order = value.order or range(len(view.dims))
    factors = [factor for axis in order for factor in view.dims[axis]]
    read = Read(view.base, tuple(factor.step for factor in factors), view.starts)
    layout = read.covered(range(len(factors)), [factor.extent for factor in factors])
    axes = tuple(range(len(view.base.shape)))
    return (
        Held(layout, view, order)
        if layout is not None and sorted(layout) == list(axes)
        else Held(axes)
    )


class Tensors:
    def __init__(self, source: Source, held: dict[Op, Held], device: torch.device) -> None:
        self.source, self.held, self.device = source, held, device
        self.names: dict[Op, Code] = {}
        # Inputs that need no check in a call whose variable `are_dense` is true.
        self.vouched: set[Op] = set()
        self._dense: dict[Op, Code] = {}

    def name(self, op: Op) -> Code:
        return self.names.setdefault(op, Code(f"t{len(self.names)}"))

    def memory(self, op: Op) -> Code:
        """A tensor whose memory starts with `op`, in its layout. The first call makes it."""
        if op not in self._dense:
            source = self.source
            if isinstance(op, Given):
                self._dense[op], value = Code(f"d{len(self._dense)}"), op.value
                device = None if value.device.type == "cpu" else value.device
                made = source.call(
                    dense, (self.name(op), value.shape, value.dtype, value.order, device), {}
                )
                if op in self.vouched:
                    made = Code(f"{self.name(op)} if are_dense else {made}")
            else:
                self._dense[op], (_, view, order) = self.name(op), self.held[op]
                shape = view.shape if view else op.shape
                _, strides = laid_out(shape, order if view else range(len(shape)), 1)
                made = self._empty(shape, strides, op.dtype)
            source.lines.append(f"{self._dense[op]} = {made}")
        return self._dense[op]

    def _empty(self, shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype) -> Code:
        options: dict[str, Any] = {"dtype": dtype, "device": self.device}
        count = product(shape)
        if self.device.type == "cpu" and isinstance(count, int) and count <= _SMALL:
            # PyTorch takes longer to read these arguments than to make the tensor.
            model = torch.empty_strided(shape, strides, **options).zero_()
            return self.source.call(torch.empty_like, [model], {})
        return self.source.call(torch.empty_strided, (shape, strides), options)

    def release(self, op: Op) -> None:
        names = {self.names.get(op), self._dense.get(op)}
        self.source.lines += [
            f"del {name}" for name in sorted(filter(None, names)) if name[0] != "g"
        ]

    def shown(self, view: View, value: Value, in_order: bool) -> Code:
        """`view` as a tensor; with `in_order`, dense in the order that the trace gave `value`."""
        op, source = view.base, self.source
        order = tuple(value.order or range(len(view.dims)))
        is_moved = isinstance(op, Given) and op.value.device != value.device
        if (
            isinstance(op, Given)
            and not is_moved
            and view == source_view(op)
            and op.value.order == value.order
        ):
            return self.name(op)
        if op in self.held and (view, order) == (self.held[op].view, tuple(self.held[op].order)):
            return self.name(op)
        if isinstance(op, Number) or is_moved:
            number = op.value if isinstance(op, Number) else Code(f"{self.name(op)}.item()")
            options = {"dtype": op.dtype, "device": value.device}
            made = source.call(torch.full, ((), number), options)
            text = Code(f"{made}.expand({source.text(view.shape)})")
        else:
            text = self._strided(view)
        if not in_order:
            return text
        return (
            source.call(_in_order, (text, order), {})
            if value.order
            else Code(f"{text}.contiguous()")
        )

    def _strided(self, view: View) -> Code:
        op, text = view.base, self.source.text
        layout = self.held[op].layout if op in self.held else range(len(op.shape))
        _, own = laid_out(op.shape, layout, 1)
        factors = [factor for dim in view.dims for factor in dim]
        strides: list[Size] = [
            0 if along is None else own[along] * by for _, (along, by) in factors
        ]
        offset = sum(start * stride for start, stride in zip(view.starts, own, strict=True))
        memory, extents = self.memory(op), [factor.extent for factor in factors]
        arguments = f"{text(extents)}, {text(strides)}, {memory}.storage_offset() + {text(offset)}"
        reshaped = "" if tuple(extents) == view.shape else f".reshape({text(view.shape)})"
        return Code(f"{memory}.as_strided({arguments}){reshaped}")
