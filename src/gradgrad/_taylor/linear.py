"""Linear operators, which act on each channel as they did on the value.

Axes are counted from the end, so that a leading axis of directions goes unnoticed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._taylor.jets import Jet, add
from gradgrad._taylor.step import RULES, JetNode, node_kinds, rule

aten = torch.ops.aten


def from_end(dim: int, rank: int) -> int:
    return dim if dim < 0 else dim - rank


def reduced_axes(dims: Sequence[int] | int | None, rank: int) -> list[int]:
    """The axes of a reduction, from the end. No axes means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [from_end(dim, rank) for dim in dims or range(rank)] if rank else []


def summed(step: JetNode, tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum over `axes`, kept or dropped as in the step's result."""
    return (
        tensor.sum([*axes], keepdim=len(step.shape) == len(step.input_shape())) if axes else tensor
    )


class _SavedArguments:
    """A linear operator's saved arguments, with the help that its rule needs for one channel."""

    def __init__(self, step: JetNode) -> None:
        self.step, self.saved = step, step.saved
        self.lead: tuple[int, ...] = ()
        self.rank = len(step.input_shape(next(i for i, jet in enumerate(step.inputs) if jet)))

    def axis(self, name: str = "dim") -> int:
        """A saved axis of the argument."""
        return from_end(getattr(self.saved, name), self.rank)

    def axes(self, name: str = "dim") -> list[int]:
        return reduced_axes(getattr(self.saved, name), self.rank)

    @property
    def result_axis(self) -> int:
        return from_end(self.saved.dim, len(self.step.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the channel's result."""
        return (*self.lead, *self.step.shape)

    def index(self) -> Tensor:
        """The saved index of a gather or scatter, repeated for each direction."""
        return self.saved.index.expand(*self.lead, *self.saved.index.shape)


def _indexed(call: _SavedArguments, t: Tensor) -> Tensor:
    indices = list(call.saved.indices)
    if not call.lead:
        return aten.index(t, indices)
    # Advanced indices may move their axes to the front, but never past a trailing one.
    return aten.index(t.movedim(0, -1), indices).movedim(-1, 0)


def _index_put(call: _SavedArguments, t: Tensor, values: Tensor) -> Tensor:
    indices, accumulate = list(call.saved.indices), call.saved.accumulate
    if not call.lead:
        return aten.index_put(t, indices, values, accumulate)
    return aten.index_put(t.movedim(0, -1), indices, values.movedim(0, -1), accumulate).movedim(
        -1, 0
    )


def _extreme(call: _SavedArguments, t: Tensor) -> Tensor:
    """Ties share the derivative equally, as in PyTorch's backward."""
    x, axes = call.saved.self, call.axes()
    best = call.saved.result.reshape(
        [1 if a - call.rank in axes else n for a, n in enumerate(x.shape)]
    )
    chosen = (x == best).to(t.dtype)
    return summed(call.step, t * (chosen / chosen.sum(axes, keepdim=True)), axes)


def _chosen(call: _SavedArguments, t: Tensor) -> Tensor:
    axis, indices = call.axis(), call.saved.indices
    indices = indices if indices.dim() == call.rank else indices.unsqueeze(axis)
    return t.gather(axis, indices.expand(*call.lead, *indices.shape)).reshape(call.shape)


def _mean(call: _SavedArguments, t: Tensor, axes: Sequence[int]) -> Tensor:
    return t.mean([*axes], keepdim=len(call.step.shape) == call.rank)


def _permuted(call: _SavedArguments, t: Tensor) -> Tensor:
    return t.permute([0] * len(call.lead) + call.axes("dims"))


def _repeated(call: _SavedArguments, t: Tensor) -> Tensor:
    new_axes = (1,) * (len(call.step.shape) - call.rank)
    lifted = t.reshape(*call.lead, *new_axes, *call.step.input_shape())
    return lifted.repeat(*(1,) * len(call.lead), *call.saved.repeats)


# Each takes the channel of every argument that can be differentiated, in its full shape.
_MAPS: dict[str, Callable[..., Any]] = {
    "T T:1": lambda c, t: t.transpose(-1, -2) if c.rank == 2 else t,
    "Transpose Transpose:1": lambda c, t: t.transpose(c.axis("dim0"), c.axis("dim1")),
    "Permute": _permuted,
    "Select": lambda c, t: t.select(c.axis(), c.saved.index),
    "Slice": lambda c, t: aten.slice(t, c.axis(), c.saved.start, c.saved.end, c.saved.step),
    "SelectBackward": lambda c, t: aten.select_backward(t, c.shape, c.result_axis, c.saved.index),
    "SliceBackward": lambda c, t: aten.slice_backward(
        t, c.shape, c.axis(), c.saved.start, c.saved.end, c.saved.step
    ),
    "Unbind": lambda c, t: t.unbind(c.axis()),
    "Split UnsafeSplit": lambda c, t: t.split(c.saved.split_size, c.axis()),
    "SplitWithSizes UnsafeSplitWithSizes": lambda c, t: t.split(c.saved.split_sizes, c.axis()),
    "Sum": lambda c, t: t.sum(reduced_axes(None, c.rank)),
    "Sum:1": lambda c, t: summed(c.step, t, c.axes()),
    "Mean": lambda c, t: _mean(c, t, reduced_axes(None, c.rank)),
    "Mean:1": lambda c, t: _mean(c, t, c.axes()),
    "Amax Amin": _extreme,
    "Max Min Sort Sort:1 Topk Kthvalue Median:1 Cummax Cummin": _chosen,
    "Cumsum": lambda c, t: t.cumsum(c.axis()),
    "Flip": lambda c, t: t.flip(c.axes("dims")) if c.saved.dims else t,
    "Roll": lambda c, t: (
        t.roll(c.saved.shifts, c.axes("dims"))
        if c.saved.dims
        else t.flatten(len(c.lead)).roll(c.saved.shifts, -1).reshape(c.shape)
    ),
    "Repeat": _repeated,
    "Tril": lambda c, t: t.tril(c.saved.diagonal),
    "Triu": lambda c, t: t.triu(c.saved.diagonal),
    "Diagonal": lambda c, t: t.diagonal(c.saved.offset, c.axis("dim1"), c.axis("dim2")),
    "Trace": lambda c, t: t.diagonal(0, -2, -1).sum(-1),
    "ConstantPadNd": lambda c, t: aten.constant_pad_nd(t, c.saved.pad),
    "Unfold": lambda c, t: t.unfold(c.axis("dimension"), c.saved.size, c.saved.step),
    "Index UnsafeIndex": _indexed,
    "IndexSelect": lambda c, t: t.index_select(c.axis(), c.saved.index),
    "Gather": lambda c, t: t.gather(c.axis(), c.index()),
}

# The same for operators that write their second argument into their first.
_WRITES: dict[str, Callable[..., Tensor]] = {
    "IndexPut IndexPutImpl": _index_put,
    "IndexAdd": lambda c, t, u: t.index_add(c.result_axis, c.saved.index, u, alpha=c.saved.alpha),
    "Scatter": lambda c, t, u: t.scatter(c.result_axis, c.index(), u),
    "ScatterAdd": lambda c, t, u: t.scatter_add(c.result_axis, c.index(), u),
    "SelectScatter": lambda c, t, u: t.select_scatter(u, c.result_axis, c.saved.index),
    "SliceScatter": lambda c, t, u: t.slice_scatter(
        u, c.result_axis, c.saved.start, c.saved.end, c.saved.step
    ),
}


def _mapping(apply: Callable[..., Any]) -> Callable[[JetNode], Any]:
    def each_channel(step: JetNode) -> Any:
        call = _SavedArguments(step)
        if call.rank == 0:  # A number has no axis to count from the end.
            return NotImplemented
        jets: list[Jet] = [{} for _ in step.results]
        for c, t in step.full().items():
            call.lead = step.lead(c, t)
            result = apply(call, t)
            for jet, part in zip(
                jets, [result] if isinstance(result, Tensor) else result, strict=True
            ):
                jet[c] = part
        return jets

    return each_channel


def _writing(apply: Callable[..., Tensor]) -> Callable[[JetNode], Any]:
    def each_channel(step: JetNode) -> Any:
        if not step.inputs[1] or not step.shape or not step.input_shape(1):
            return NotImplemented
        call, target, source, jet = _SavedArguments(step), step.full(0), step.full(1), {}
        for c in target | source:
            present = source[c] if c in source else target[c]
            call.lead = step.lead(c, present)
            t = target[c] if c in target else present.new_zeros(call.shape)
            u = source[c] if c in source else t.new_zeros(*call.lead, *step.input_shape(1))
            jet[c] = apply(call, t, u)
        return jet

    return each_channel


for _table, _make in ((_MAPS, _mapping), (_WRITES, _writing)):
    for _names, _apply in _table.items():
        RULES.update(dict.fromkeys(node_kinds(_names), _make(_apply)))

RESHAPES = "View UnsafeView ReshapeAlias Unsqueeze Unsqueeze:1 Squeeze Squeeze:1 Squeeze:2"

KINDS = frozenset(
    node_kinds(" ".join([*_MAPS, *_WRITES, RESHAPES]))
    + node_kinds("Alias Clone Expand ToCopy Neg Add Add:1 Sub Sub:1 Rsub Rsub:1")
    + node_kinds("Where MaskedFill Cat Stack")
    + ["CopyBackwards"]
)


@rule(RESHAPES)
def _reshape(step: JetNode) -> Jet:
    return {c: t.reshape((*step.lead(c, t), *step.shape)) for c, t in step.full().items()}


@rule("Alias Clone Expand")
def _same(step: JetNode) -> Jet:
    return step.broadcast()


@rule("ToCopy")
def _moved(step: JetNode) -> Jet:
    return {c: t.to(step.results[0].device) for c, t in step.broadcast().items()}


def _overwritten(step: JetNode) -> Jet:
    return {c: t.to(step.results[0].device) for c, t in step.broadcast(1).items()}


RULES["CopyBackwards"] = _overwritten


@rule("Neg")
def _negated(step: JetNode) -> Jet:
    return add((-1, step.inputs[0]))


@rule("Add:1 Sub:1")
def _shifted(step: JetNode) -> Jet:
    return step.broadcast()


@rule("Add")
def _added(step: JetNode) -> Jet:
    return add((1, step.broadcast(0)), (step.saved.alpha, step.broadcast(1)))


@rule("Sub")
def _subtracted(step: JetNode) -> Jet:
    return add((1, step.broadcast(0)), (-step.saved.alpha, step.broadcast(1)))


@rule("Rsub Rsub:1")
def _subtracted_from(step: JetNode) -> Jet:
    others = [(1.0, step.broadcast(1))] if step.inputs[1:] else []
    return add((-step.saved.alpha, step.broadcast(0)), *others)


@rule("Where")
def _where(step: JetNode) -> Jet:
    a, b, condition = step.broadcast(0), step.broadcast(1), step.saved.condition
    return {c: torch.where(condition, a.get(c, 0.0), b.get(c, 0.0)) for c in a | b}


@rule("MaskedFill")
def _masked(step: JetNode) -> Jet:
    return {c: torch.where(step.saved.mask, 0.0, t) for c, t in step.broadcast().items()}


@rule("Cat")
def _concatenated(step: JetNode) -> Any:
    if all(parent is not None for parent, _ in step.edges):
        shapes: list[Any] = [step.input_shape(index) for index in range(len(step.inputs))]
    else:  # Only the backward pass knows the size of a piece that needs no gradient.
        shapes = [None if piece is None else piece.shape for piece in step.pull_ones()]
    if any(shape is None for shape in shapes):
        return NotImplemented
    # PyTorch skips an empty vector among tensors of any rank.
    kept = [index for index, shape in enumerate(shapes) if len(shape) == len(step.shape)]
    return _joined(step, torch.cat, {index: shapes[index] for index in kept})


@rule("Stack")
def _stacked(step: JetNode) -> Jet:
    shape = list(step.shape)
    del shape[step.saved.dim]
    return _joined(step, torch.stack, dict.fromkeys(range(len(step.inputs)), shape))


def _joined(step: JetNode, join: Callable[..., Tensor], shapes: dict[int, Sequence[int]]) -> Jet:
    axis, dtype = from_end(step.saved.dim, len(step.shape)), step.results[0].dtype
    parts = {index: step.full(index) for index in shapes}
    jet = {}
    for c, present in {c: t for part in parts.values() for c, t in part.items()}.items():
        lead, zero = step.lead(c, present), present.new_zeros((), dtype=dtype)
        pieces = [p[c] if c in p else zero.expand((*lead, *shapes[i])) for i, p in parts.items()]
        jet[c] = join(pieces, axis)
    return jet
