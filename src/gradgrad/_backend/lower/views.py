"""Tensors as index maps over ops. Reshapes, transposes, slices and broadcasts move no data.

A tensor's axis is a run of factors, outermost first, so `(batch, length, width)` flattened for a
product still knows which part is the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradgrad._ir.graph import Size
from gradgrad._ir.primitives import STILL, AxisStep, Op, Read, Unsupported
from gradgrad._ir.sizes import canonical, product, quotient


class Factor(NamedTuple):
    extent: Size
    step: AxisStep

    def split(self, outer: Size, inner: Size) -> tuple["Factor", "Factor"]:
        along, by = self.step
        stride = STILL if along is None else AxisStep(along, canonical(by * inner))
        return Factor(outer, stride), Factor(inner, self.step)


Dim = tuple[Factor, ...]


def broadcast_dim(extent: Size) -> Dim:
    return () if extent == 1 else (Factor(extent, STILL),)


def extent_of(dim: Dim) -> Size:
    return dim[0].extent if len(dim) == 1 else product(factor.extent for factor in dim)


class View(NamedTuple):
    base: Op
    dims: tuple[Dim, ...]
    starts: tuple[Size, ...]
    time: Dim = ()  # inside a loop: the axis, hidden from the rules, along which steps differ

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(extent_of, self.dims))

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def with_dims(self, dims: Sequence[Dim]) -> "View":
        """With time, and then each axis, as in `dims`."""
        time, *rest = dims
        timed = any(factor.step != STILL for factor in time)
        return self._replace(dims=tuple(rest), time=time if timed else ())

    def through(self, operand: Read) -> "View":
        """What the base reads from `operand` to make the elements of this view."""
        dims = (self.time, *self.dims)
        own = tuple(factor.step for dim in dims for factor in dim)
        read = operand.through(Read(self.base, own, self.starts))
        steps = iter(read.steps)
        moved = [tuple(Factor(factor.extent, next(steps)) for factor in dim) for dim in dims]
        return View(read.base, (), read.starts).with_dims(moved)

    def permute(self, order: Sequence[int]) -> "View":
        return self._replace(dims=tuple(self.dims[axis] for axis in order))

    def insert(self, axis: int, extent: Size = 1) -> "View":
        return self._replace(dims=(*self.dims[:axis], broadcast_dim(extent), *self.dims[axis:]))

    def expand(self, shape: Sequence[Size]) -> "View":
        dims = ((),) * (len(shape) - len(self.dims)) + self.dims
        pairs = list(zip(dims, shape, strict=True))
        if any(dim and extent_of(dim) != extent for dim, extent in pairs):
            raise Unsupported
        return self._replace(dims=tuple(dim or broadcast_dim(extent) for dim, extent in pairs))

    def reshape(self, shape: Sequence[Size]) -> "View":
        rest = list(_merged([factor for dim in self.dims for factor in dim]))
        dims = []
        for wanted in shape:
            dim = []
            while wanted != 1:
                if not rest:
                    raise Unsupported
                factor = rest.pop(0)
                if (left := quotient(wanted, factor.extent)) is None:
                    if (inner := quotient(factor.extent, wanted)) is None:
                        raise Unsupported
                    factor, remainder = factor.split(wanted, inner)
                    rest.insert(0, remainder)
                    left = 1
                dim.append(factor)
                wanted = left
            dims.append(tuple(dim))
        if rest:
            raise Unsupported
        return self._replace(dims=tuple(dims))

    def narrow(self, axis: int, start: Size, length: Size, stride: int = 1) -> "View":
        """A slice of an axis that has at most one factor."""
        dim, starts = self.dims[axis], list(self.starts)
        if dim:
            ((_, (along, by)),) = dim
            if along is not None:
                starts[along] = canonical(starts[along] + start * by)
                by = canonical(by * stride)
            dim = () if length == 1 else (Factor(length, AxisStep(along, by)),)
        dims = (*self.dims[:axis], dim, *self.dims[axis + 1 :])
        return self._replace(dims=dims, starts=tuple(starts))

    def windows(self, axis: int, *runs: tuple[Size, int]) -> "View":
        """An axis of at most one factor as several, each `(length, stride)`. They may overlap.

        A run with a negative stride starts at its far end.
        """
        view, dims = self, []
        for length, stride in runs:
            start = canonical((length - 1) * max(-stride, 0))
            run = view.narrow(axis, start, length, stride)
            dims.append(run.dims[axis])
            view = view._replace(starts=run.starts)
        return view._replace(dims=(*self.dims[:axis], *dims, *self.dims[axis + 1 :]))


def view_of(op: Op, shape: Sequence[Size], order: Sequence[int] | None = None) -> View:
    """All of `op`, whose axes are those of `shape` in `order`, less any of length 1."""
    axes = [axis for axis in order or range(len(shape)) if shape[axis] != 1]
    dims = tuple(
        () if extent == 1 else (Factor(extent, AxisStep(axes.index(axis))),)
        for axis, extent in enumerate(shape)
    )
    return View(op, dims, (0,) * len(axes))


def _merged(factors: Sequence[Factor]) -> Dim:
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1].step == factor.split(1, factor.extent)[0].step:
            factor = Factor(canonical(merged.pop().extent * factor.extent), factor.step)
        merged.append(factor)
    return tuple(merged)


def aligned(dims: Sequence[Dim]) -> list[tuple[Factor, ...]]:
    """The same axis of several tensors, cut into common factors: a tuple for each factor."""
    if all(len(dim) == 1 and dim[0].extent == dims[0][0].extent for dim in dims):
        return [tuple(dim[0] for dim in dims)]
    rests = [list(_merged(dim)) for dim in dims]
    columns = []
    while all(rests):
        heads = [rest.pop(0) for rest in rests]
        for candidate in heads:
            inners = [quotient(head.extent, candidate.extent) for head in heads]
            if None not in inners:
                break
        else:
            raise Unsupported
        for i, inner in enumerate(inners):
            if inner is not None and inner != 1:
                heads[i], remainder = heads[i].split(candidate.extent, inner)
                rests[i].insert(0, remainder)
        columns.append(tuple(heads))
    if any(rests):
        raise Unsupported
    return columns
