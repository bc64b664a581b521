"""Follows the columns of derivatives along a tape, to find the sums of them that are used.

Only linear operators that leave the rows alone have a rule. Any other uses all that it reads.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgrad._ir.graph import Node, Size, Value, map_values
from gradgrad._rewrite.forms import UNKNOWN, ZERO, LinearForm, Sum, number
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.schemas import schema_arguments
from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._trace.tape import Tape

FLOATS = (torch.float32, torch.float64)
_MOST_FORMS = 1 << 14  # Of one tensor.


class _Lost(Exception):
    """The rule cannot follow the columns through this call."""


class Columns(NamedTuple):
    """`forms` broadcasts to `shape`. Its derivatives have their rows on the first `rows` axes."""

    forms: Any
    shape: tuple[Size, ...]
    rows: int = 0

    def spread(self, axes: Iterable[int]) -> Any:
        """The forms, with each of `axes` at its full length."""
        lengths = list(self.forms.shape)
        for axis in axes:
            if not self.shape or axis % len(self.shape) < self.rows:
                raise _Lost
            lengths[axis] = self.shape[axis]
        if not all(type(length) is int for length in lengths) or prod(lengths) > _MOST_FORMS:
            raise _Lost
        return np.broadcast_to(self.forms, lengths)


def _filled(form: LinearForm, shape: tuple[Size, ...]) -> Columns:
    return Columns(np.full((1,) * len(shape), form, dtype=object), shape)


class Follower:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._done = tape, 0
        self._known: dict[Value, Columns] = {}
        self._variable: set[Value] = set()
        self._exposed: set[Value] = set()
        self._used: set[Sum] = set()

    def declare(self, value: Value, forms: Sequence[LinearForm], rows: int) -> None:
        """`value` has these columns, after its axes of rows."""
        self._catch_up()
        array = np.array(forms, dtype=object).reshape((1,) * rows + value.shape[rows:])
        self._known[value] = Columns(array, value.shape, rows)

    def vary(self, value: Value) -> None:
        """`value` may be differentiated by, so it is no constant even if it holds one."""
        self._variable.add(value)

    def expose(self, value: Value) -> None:
        """`value` is used in a way that the tape does not show."""
        self._exposed.add(value)

    def constants(self, value: Value, rows: int) -> list[LinearForm]:
        """For each column, its constant if it has the same in all rows, or else `UNKNOWN`."""
        self._catch_up()
        forms = self._columns(value).spread(range(rows, len(value.shape)))
        if any(length != 1 for length in forms.shape[:rows]):
            return [UNKNOWN] * prod(forms.shape[rows:])
        return [UNKNOWN if form.constant is None else form for form in forms.flat]

    def used(self) -> set[Sum]:
        self._catch_up()
        self._use(self._exposed)
        return self._used

    def _use(self, values: Iterable[Value]) -> None:
        for value in filter(self._known.__contains__, values):
            for form in self._known[value].forms.flat:
                self._used |= form.sums()

    def _columns(self, value: Value) -> Columns:
        tensor = self._tape.constants.get(value)
        if value not in self._known and tensor is not None and tensor.numel() <= _MOST_FORMS:
            with without_function_modes(), without_dispatch_modes():
                forms = [*map(number, tensor.detach().flatten().tolist())]
            array = np.array(forms, dtype=object).reshape(value.shape)
            self._known[value] = Columns(array, value.shape)
        found = self._known.get(value) or _filled(UNKNOWN, value.shape)
        if value in self._variable:
            forms = [form if form.constant is None else UNKNOWN for form in found.forms.flat]
            return found._replace(forms=np.array(forms, dtype=object).reshape(found.forms.shape))
        return found

    def _catch_up(self) -> None:
        nodes, self._done = self._tape.nodes[self._done :], len(self._tape.nodes)
        for node in nodes:
            is_aten = getattr(node.op, "namespace", None) == "aten"
            name = node.op.__name__.removesuffix(".default") if is_aten else ""
            if name in _FILLS:
                self._fill(node, _FILLS[name])
            elif not self._known.keys().isdisjoint(reads := node.reads()):
                try:
                    self._follow(node, _RULES.get(name))
                except _Lost:
                    self._use(reads)

    def _fill(self, node: Node, pick: Callable[..., Any]) -> None:
        form = number(pick(*schema_arguments(node.op, node.args, node.kwargs)))
        if (value := node.results[0]) and value.dtype in FLOATS:
            self._known[value] = _filled(form, value.shape)

    def _follow(self, node: Node, rule: Callable[..., Any] | None) -> None:
        results = [value for value in node.results if value]
        if rule is None or not results or any(value.dtype not in FLOATS for value in results):
            raise _Lost
        known = [value for value in node.reads() if value in self._known]
        rows = {self._known[value].rows for value in known} - {0}
        # A form is exact, and does not show what a narrower dtype has rounded away.
        if len(rows) > 1 or len({value.dtype for value in (*known, *results)} & {*FLOATS}) > 1:
            raise _Lost
        arguments = map_values(self._columns, schema_arguments(node.op, node.args, node.kwargs))
        found = rule(results[0].shape, *arguments)
        arrays = [np.asarray(a, dtype=object) for a in (found if type(found) is list else [found])]
        # After `0 * derivative`, reverse mode still gives the field's weights zeros, and not None.
        if _fields(self._known[value].forms for value in known) - _fields(arrays):
            raise _Lost
        for value, forms in zip(results, arrays, strict=True):
            assert forms.ndim == len(value.shape)
            self._known[value] = Columns(forms, value.shape, max(rows, default=0))


def _fields(arrays: Iterable[Any]) -> set[int]:
    sums = (terms for forms in arrays for form in forms.flat for terms in form.sums())
    return {derivative.field for terms in sums for derivative, _ in terms}


def _aligned(shape: tuple[Size, ...], operand: Any) -> Any:
    """The forms of a tensor or number, in the rank of `shape`."""
    if type(operand) is not Columns:
        return _filled(number(operand), shape).forms
    added = len(shape) - len(operand.shape)
    if added and operand.rows:
        raise _Lost  # Its rows would meet another axis.
    return operand.forms.reshape((1,) * added + operand.forms.shape)


def _sum(sign: int, shape: tuple[Size, ...], x: Any, y: Any, alpha: Any) -> Any:
    return _aligned(shape, x) + _aligned(shape, y) * (number(sign) * number(alpha))


def _reshape(shape: tuple[Size, ...], x: Columns, *_: Any) -> Any:
    if x.forms.size == 1 and not x.rows:
        return x.forms.reshape((1,) * len(shape))
    pairs = enumerate(zip(shape, x.shape, strict=False))
    kept = next((axis for axis, (a, b) in pairs if a != b), min(len(shape), len(x.shape)))
    if kept < x.rows or not all(type(length) is int for length in shape[kept:]):
        raise _Lost
    forms = x.spread(range(kept, len(x.shape)))
    return forms.reshape((*forms.shape[:kept], *shape[kept:]))


def _place(x: Columns, dim: int, *where: Any) -> tuple[Any, ...]:
    """An entry or a slice along `dim`, as an index of the forms."""
    if not all(part is None or type(part) is int for part in where):
        raise _Lost
    return *[slice(None)] * (dim % len(x.shape)), slice(*where) if where[1:] else where[0], ...


def _part(shape: tuple[Size, ...], x: Columns, dim: int, *where: Any) -> Any:
    if where[1:] and shape == x.shape:
        return x.forms
    return x.spread([dim])[_place(x, dim, *where)]


def _put(shape: tuple[Size, ...], x: Columns, new: Columns, dim: int, *where: Any) -> Any:
    if where[1:] and shape == new.shape:
        return new.forms
    forms = x.spread([dim])
    if dim % len(shape) < new.rows:
        raise _Lost
    lengths = list(new.forms.shape)
    lengths[dim % len(shape) : dim % len(shape) + (len(where) > 1)] = [1]
    forms = np.broadcast_to(forms, np.broadcast_shapes(forms.shape, lengths)).copy()
    forms[_place(x, dim, *where)] = new.forms
    return forms


def _among_zeros(shape: tuple[Size, ...], new: Columns, _: Any, *where: Any) -> Any:
    return _put(shape, _filled(ZERO, shape), new, *where)


def _split(shape: tuple[Size, ...], x: Columns, sizes: Any, dim: int) -> list[Any]:
    forms = x.spread([dim])
    if not all(type(size) is int and size for size in (sizes if type(sizes) is list else [sizes])):
        raise _Lost
    ends = np.cumsum(sizes[:-1]) if type(sizes) is list else range(sizes, forms.shape[dim], sizes)
    return np.split(forms, [*map(int, ends)], dim)


def _unbind(shape: tuple[Size, ...], x: Columns, dim: int) -> list[Any]:
    return [_part(shape, x, dim, index) for index in range(x.spread([dim]).shape[dim])]


def _cat(shape: tuple[Size, ...], parts: Sequence[Columns], dim: int) -> Any:
    if any(len(part.shape) != len(shape) for part in parts):
        raise _Lost
    pieces = [np.moveaxis(part.spread([dim]), dim, 0) for part in parts]
    others = np.broadcast_shapes(*(piece.shape[1:] for piece in pieces))
    whole = np.concatenate([np.broadcast_to(piece, (len(piece), *others)) for piece in pieces])
    return np.moveaxis(whole, 0, dim)


def _stack(shape: tuple[Size, ...], parts: Sequence[Columns], dim: int) -> Any:
    if any(dim % len(shape) < part.rows for part in parts):
        raise _Lost
    return np.stack(np.broadcast_arrays(*(part.forms for part in parts)), dim)


def _total(shape: tuple[Size, ...], x: Columns, dims: Any, keepdim: Any, _: Any) -> Any:
    axes = tuple(dims or range(len(x.shape)))
    if (forms := x.spread(axes)).size == 0:
        raise _Lost
    return np.add.reduce(forms, axes, keepdims=keepdim)


def _mean(shape: tuple[Size, ...], x: Columns, dims: Any, *options: Any) -> Any:
    total = _total(shape, x, dims, *options)
    return total / number(prod(x.shape[axis] for axis in dims or range(len(x.shape))))


def _permuted(x: Columns, order: Sequence[int]) -> Any:
    if [axis % len(order) for axis in order[: x.rows]] != [*range(x.rows)]:
        raise _Lost
    return x.forms.transpose(order)


def _transposed(shape: tuple[Size, ...], x: Columns, first: int, second: int) -> Any:
    order = [*range(len(shape))]
    if order:
        order[first], order[second] = order[second], order[first]
    return _permuted(x, order)


def _diagonal(shape: tuple[Size, ...], x: Columns, offset: Any, first: int, second: int) -> Any:
    if type(offset) is not int:
        raise _Lost
    return x.spread([first, second]).diagonal(offset, first, second)


def _listed(x: Columns, indices: Sequence[Columns | None]) -> tuple[int, list[int]]:
    """The axis and entries of an index such as `[..., [0, 2]]`."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or len(given[0][1].shape) != 1:
        raise _Lost
    axis, index = given[0]
    entries, length = [form.constant for form in index.spread([0])], x.spread([axis]).shape[axis]
    if not all(entry is not None and -length <= entry < length for entry in entries):
        raise _Lost
    return axis, [*map(int, entries)]


def _index(shape: tuple[Size, ...], x: Columns, indices: Any) -> Any:
    axis, entries = _listed(x, indices)
    return x.spread([axis]).take(entries, axis)


def _index_put(shape: tuple[Size, ...], x: Columns, indices: Any, new: Columns, adds: bool) -> Any:
    axis, entries = _listed(x, indices)
    if not adds or len(new.shape) != len(shape) or new.shape[axis] != len(entries):
        raise _Lost
    forms = x.forms
    for position, entry in enumerate(entries):
        column = new._replace(forms=_part(shape, new, axis, position))
        forms = forms + _among_zeros(shape, column, None, axis, entry)
    return forms


def _by_names(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: rule for names, rule in table.items() for name in names.split()}


# From the arguments to the number in every entry. They read no tensor's data.
_FILLS = _by_names({
    "zeros zeros_like new_zeros": lambda *_: 0,
    "ones ones_like new_ones": lambda *_: 1,
    "scalar_tensor": lambda value, *_: value,
    "full full_like fill.Scalar": lambda _, value, *__: value,
    "new_full": lambda _, __, value, *___: value,
})  # fmt: skip

# From the first result's shape, and the arguments, to the forms of the result or a list of them.
_RULES = _by_names({
    "add.Tensor add.Scalar": partial(_sum, 1),
    "sub.Tensor sub.Scalar": partial(_sum, -1),
    "rsub.Tensor rsub.Scalar": lambda shape, x, y, alpha: _sum(-1, shape, y, x, alpha),
    "neg": lambda shape, x: x.forms * number(-1),
    "mul.Tensor mul.Scalar": lambda shape, x, y: _aligned(shape, x) * _aligned(shape, y),
    "div.Tensor div.Scalar": lambda shape, x, y: _aligned(shape, x) / _aligned(shape, y),
    "clone expand": lambda shape, x, *_: _aligned(shape, x),
    "reshape unsqueeze squeeze squeeze.dim squeeze.dims": _reshape,
    "select.int slice.Tensor": _part,
    "select_scatter slice_scatter": _put,
    "select_backward slice_backward": _among_zeros,
    "split.Tensor split_with_sizes": _split,
    "unbind.int": _unbind,
    "cat": _cat,
    "stack": _stack,
    "sum.dim_IntList": _total,
    "mean.dim": _mean,
    "permute": lambda shape, x, order: _permuted(x, order),
    "transpose.int": _transposed,
    "diagonal": _diagonal,
    "index.Tensor": _index,
    "index_put": _index_put,
})  # fmt: skip
