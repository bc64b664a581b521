"""Makes primitives from views. It never makes the same op twice, nor one over an idle axis."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import sympy
import torch

from gradgrad._backend.lower.views import Factor, View, aligned, broadcast_dim, view_of
from gradgrad._ir.graph import Node, Size, Value
from gradgrad._ir.primitives import (
    STILL,
    AxisStep,
    Call,
    Gather,
    Given,
    Join,
    Map,
    Number,
    Op,
    Read,
    Reduce,
    Scatter,
    Unsupported,
)
from gradgrad._ir.sizes import Estimate, canonical, product

FLOATS = (torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_COMMUTATIVE = ("add", "mul")
_FOLDED: dict[str, Callable[..., float]] = {
    "add": lambda *terms: sum(terms),
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}

Column = tuple[Factor, ...]  # one axis of a space, as each operand sees it
SomeOp = TypeVar("SomeOp", bound=Op)


class Limits(NamedTuple):
    """What a target takes on."""

    device: torch.device
    widest_product: int  # The most elements that the smallest matrix of a product may have.


def source_of(value: Value, call: Call | None = None) -> Given:
    stored = (canonical(value.shape[axis]) for axis in value.order or range(len(value.shape)))
    shape = tuple(extent for extent in stored if extent != 1)
    return Given(shape=shape, dtype=value.dtype, value=value, call=call)


def source_view(source: Given) -> View:
    return view_of(source, tuple(map(canonical, source.value.shape)), source.value.order)


class Builder:
    def __init__(self, estimate: Estimate, limits: Limits) -> None:
        self.estimate, self.limits = estimate, limits
        self.length: Size = 1  # of the loop whose body is being lowered
        self.carries = False  # Whether a step of that loop depends on the one before.
        self.nonnegative: set[sympy.Expr] = set()  # what the ops assume of the sizes
        self.constants: dict[Op, torch.Tensor] = {}
        self._made: dict[Any, Any] = {}

    def assume_nonnegative(self, size: Size) -> None:
        if self.estimate(size := canonical(size)) < 0:
            raise Unsupported
        if not isinstance(size, int):
            self.nonnegative.add(size)

    def number(self, value: Any, dtype: torch.dtype) -> View:
        if isinstance(value, sympy.Basic) and not value.free_symbols:
            value = int(value) if value.is_Integer else float(value)
        key = (repr(value), dtype)
        if key not in self._made:
            self._made[key] = View(self._number(value, dtype), (), ())
        return self._made[key]

    def _number(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, sympy.Basic):
            result = Value((), dtype, torch.device("cpu"))
            node = Node(torch.scalar_tensor, (value,), {"dtype": dtype, "device": "cpu"}, (result,))
            return self.call(node, {}).results[0]
        try:
            rounded = torch.tensor(value, dtype=dtype, device="cpu").item()
        except (RuntimeError, TypeError, OverflowError, ValueError) as error:
            raise Unsupported from error
        number = Number(shape=(), dtype=dtype, value=rounded)
        return self._made.setdefault((Number, repr(rounded), dtype), number)

    def table(self, make: Callable[..., torch.Tensor], *arguments: Any) -> View:
        """The constant `make(*arguments)`."""
        if (key := (make, *arguments)) not in self._made:
            tensor = make(*arguments).to(self.limits.device)
            source = source_of(Value(tuple(tensor.shape), tensor.dtype, tensor.device))
            self.constants[source], self._made[key] = tensor, source_view(source)
        return self._made[key]

    def call(self, node: Node, operands: dict[Value, View], after: Call | None = None) -> Call:
        """Leave `node` to PyTorch."""
        call = Call(shape=(), dtype=torch.bool, node=node, operands=operands, after=after)
        call.results = [source_of(value, call) if value else None for value in node.results]
        return call

    def map(self, function: str, views: Sequence[View], dtype: torch.dtype) -> View:
        views = _broadcast(views)
        if (simpler := self._simplified(function, views, dtype)) is not None:
            return simpler
        if function in _COMMUTATIVE:
            views.sort(key=lambda view: view.base.rank)
        dims = self._columns(views)
        kept = _in_memory_order([c for dim in dims[1:] for c in dim if _moves(c)])
        kept = [c for c in dims[0] if _moves(c)] + kept
        op = self._op(Map, views, kept, [], dtype=dtype, function=function)
        return _result(op, dims, kept)

    def _simplified(self, function: str, views: list[View], dtype: torch.dtype) -> View | None:
        numbers = [view.base.value if isinstance(view.base, Number) else None for view in views]
        if None not in numbers and function in _FOLDED and dtype in FLOATS:
            return self.number(_FOLDED[function](*numbers), dtype).expand(views[0].shape)
        if len(views) != 2:
            return None
        if function in _IDENTITY and numbers[1] == _IDENTITY[function]:
            return views[0]
        if function in _COMMUTATIVE and numbers[0] == _IDENTITY[function]:
            return views[1]
        return None

    def reduce(
        self, function: str, views: Sequence[View], axes: Collection[int], over_time: bool = False
    ) -> View:
        """One view, or the product of two, combined over `axes`, which keep a length of 1."""
        views = _broadcast(views)
        dtype = views[0].dtype
        dims = self._columns(views)
        chosen = {axis + 1 for axis in axes} | ({0} if over_time else set())
        summed = [column for i in sorted(chosen) for column in dims[i]]
        repeats = product(column[0].extent for column in summed if not _moves(column))
        summed = [column for column in summed if _moves(column)]
        dims = [[] if i in chosen else dim for i, dim in enumerate(dims)]
        if summed:
            kept = [column for dim in dims for column in dim if _moves(column)]
            op = self._op(Reduce, views, kept, summed, dtype=dtype, function=function)
            result = _result(self._nested_sums_merged(op), dims, kept)
        else:
            own = [
                view.with_dims([tuple(column[i] for column in dim) for dim in dims])
                for i, view in enumerate(views)
            ]
            result = own[0] if len(own) == 1 else self.map("mul", own, dtype)
        if function == "add":
            result = self.map("mul", [result, self.number(repeats, dtype)], dtype)
        return result

    def _nested_sums_merged(self, outer: Reduce) -> Reduce:
        """A sum of products over their batch is one longer product, with no array between."""
        read, inner = outer.reads[0], outer.reads[0].base
        if not (isinstance(inner, Reduce) and inner.function == outer.function == "add"):
            return outer
        if outer.is_product or not read.is_whole(outer.space):
            return outer
        rest = tuple(map(AxisStep, range(len(inner.shape), len(inner.space))))
        access = Read(inner, read.steps + rest, read.starts)
        reads = tuple(operand.through(access) for operand in inner.reads)
        if not all(
            r.moves(axis) for r in reads for axis in range(len(outer.shape), len(outer.space))
        ):
            return outer
        summed = outer.summed + inner.summed
        return self._once(Reduce, shape=outer.shape, dtype=outer.dtype, reads=reads, summed=summed)

    def join(self, views: Sequence[View], axis: int) -> View:
        is_joined = len(views) == 1 and len(views[0].dims[axis]) <= 1
        return views[0] if is_joined else self._join(views, axis)

    def copy(self, view: View) -> View:
        """`view`, stored in the order of its axes."""
        axes = [axis for axis, dim in enumerate(view.dims) if dim]
        return self._join([view], axes[0]) if axes else view

    def _join(self, views: Sequence[View], axis: int) -> View:
        stretches = [view.dims[axis] for view in views]
        total = canonical(sum(view.shape[axis] for view in views))
        dims = self._columns(
            [view._replace(dims=(*view.dims[:axis], (), *view.dims[axis + 1 :])) for view in views]
        )
        joined = (Factor(total, STILL),) * len(views)
        dims[axis + 1] = [joined]
        kept = [column for dim in dims for column in dim if column is joined or _moves(column)]
        reads = tuple(
            read._replace(steps=read.steps + tuple(factor.step for factor in stretch))
            for read, stretch in zip(_reads(views, kept), stretches, strict=True)
        )
        op = self._once(
            Join,
            shape=_extents(kept),
            dtype=views[0].dtype,
            reads=reads,
            axis=_position(joined, kept),
            parts=tuple(tuple(factor.extent for factor in stretch) for stretch in stretches),
        )
        return _result(op, dims, kept)

    def one_factor(self, view: View, axis: int) -> View:
        """`view`, copied if need be so that `axis` is a single run."""
        return self.join([view], axis)

    def narrow(self, view: View, axis: int, start: Size, length: Size, stride: int = 1) -> View:
        if start == 0 and length == view.shape[axis]:
            return view
        self.assume_nonnegative(start)
        self.assume_nonnegative(length - 1)  # A view cannot be empty.
        self.assume_nonnegative(view.shape[axis] - start - (length - 1) * stride - 1)
        return _past_join(self.one_factor(view, axis).narrow(axis, start, length, stride))

    def gather(self, table: View, index: View) -> View:
        """`table[index]`."""
        table = self.one_factor(table, 0)
        if not table.dims[0] or table.dims[0][0].step == STILL or index.time:
            raise Unsupported
        if table.time and self.carries:
            raise Unsupported
        ((entries, entry),) = table.dims[0]
        rank, index = len(index.dims), self._stored(index)
        index = index._replace(dims=index.dims + ((),) * (len(table.dims) - 1))
        views = _broadcast([table._replace(dims=((),) * rank + table.dims[1:]), index])
        dims = self._columns(views)
        kept = [column for dim in dims for column in dim if _moves(column)]
        op = self._op(Gather, views, kept, [], dtype=table.dtype, entry=entry, entries=entries)
        return _result(op, dims, kept)

    def scatter(self, values: View, index: View, entries: Size) -> View:
        """`entries` rows of zeros, with `values[i]` added to row `index[i]`."""
        rank, values, index = len(index.dims), self._stored(values), self._stored(index)
        index = index._replace(dims=index.dims + ((),) * (len(values.dims) - rank))
        views = _broadcast([values, index])
        dims = self._columns(views)
        summed = [column for dim in dims[1 : rank + 1] for column in dim]
        if entries == 1 or index.time or any(c[1].step == STILL for c in summed):
            raise Unsupported
        if values.time and self.carries:
            raise Unsupported
        kept = [column for dim in (dims[0], *dims[rank + 1 :]) for column in dim]
        op = self._once(
            Scatter,
            shape=(entries, *_extents(kept)),
            dtype=values.dtype,
            reads=_reads(views, kept + summed),
            summed=_extents(summed),
        )
        rows = (Factor(entries, STILL),)
        return _result(op, [dims[0], [rows], *dims[rank + 1 :]], [rows, *kept])

    def _stored(self, view: View) -> View:
        """Only fused loops take a number as it is. Other kernels read it from memory."""
        if not isinstance(view.base, Number):
            return view
        number = View(view.base, (), ())
        return view._replace(base=self._op(Map, [number], [], [], dtype=view.dtype, function="add"))

    def _columns(self, views: Sequence[View]) -> list[list[Column]]:
        """For time, and then for each axis, its common factors."""
        timed = any(view.time for view in views)
        time = aligned([view.time or broadcast_dim(self.length) for view in views]) if timed else []
        return [time, *map(aligned, zip(*(view.dims for view in views), strict=True))]

    def _op(
        self,
        kind: type[SomeOp],
        views: Sequence[View],
        kept: list[Column],
        summed: list[Column],
        **fields: Any,
    ) -> SomeOp:
        reads = _reads(views, kept + summed)
        return self._once(
            kind, shape=_extents(kept), summed=_extents(summed), reads=reads, **fields
        )

    def _once(self, kind: type[SomeOp], **fields: Any) -> SomeOp:
        key = (kind, *fields.values())
        if key not in self._made:
            self._made[key] = kind(**fields)
        return self._made[key]


def _broadcast(views: Sequence[View]) -> list[View]:
    shapes = [view.shape for view in views]
    shape = [*max(shapes, key=len)]
    for own in shapes:
        for axis, extent in enumerate(own, len(shape) - len(own)):
            if extent != 1:
                shape[axis] = extent
    return [
        v if list(own) == shape else v.expand(shape) for v, own in zip(views, shapes, strict=True)
    ]


def _moves(column: Column) -> bool:
    return any(factor.step.along is not None for factor in column)


def _extents(columns: Sequence[Column]) -> tuple[Size, ...]:
    return tuple(column[0].extent for column in columns)


def _reads(views: Sequence[View], columns: Sequence[Column]) -> tuple[Read, ...]:
    return tuple(
        Read(view.base, tuple(column[i].step for column in columns), view.starts)
        for i, view in enumerate(views)
    )


def _position(column: Column, columns: Sequence[Column]) -> int | None:
    return next((i for i, other in enumerate(columns) if other is column), None)


def _in_memory_order(columns: list[Column]) -> list[Column]:
    """Ordered as the first operand that has them all is stored, so that transposes stay free."""
    for i in range(len(columns[0]) if columns else 0):
        if all(column[i].step != STILL for column in columns):
            return sorted(columns, key=lambda column: column[i].step.along or 0)
    return columns


def _result(op: Op, dims: Sequence[Sequence[Column]], kept: Sequence[Column]) -> View:
    own = [tuple(Factor(c[0].extent, AxisStep(_position(c, kept))) for c in dim) for dim in dims]
    return View(op, (), (0,) * len(op.shape)).with_dims(own)


def _past_join(view: View) -> View:
    """A view that lies within one part of a join, as a view of that part."""
    join = view.base
    if not isinstance(join, Join):
        return view
    factors = [factor for dim in (view.time, *view.dims) for factor in dim]
    span = sum((f.extent - 1) * f.step.by for f in factors if f.step.along == join.axis)
    offset = view.starts[join.axis]
    for read, part in zip(join.reads, join.parts, strict=True):
        room = canonical(product(part) - offset - span)
        if (
            len(part) <= 1
            and isinstance(offset, int)
            and isinstance(room, int)
            and offset >= 0 < room
        ):
            steps = list(read.steps[: len(join.shape)])
            steps[join.axis] = read.steps[-1] if part else STILL
            starts = (*view.starts[: join.axis], offset, *view.starts[join.axis + 1 :])
            return view._replace(starts=starts).through(read._replace(steps=tuple(steps)))
        offset = canonical(offset - product(part))
    return view
