"""Follow the rows of a batch along an autograd graph, to find the nodes that may mix them.

Only shapes are read, so this works on tensors without data.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from torch.autograd.graph import GradientEdge, Node

from gradgrad._effects.walk import upstream
from gradgrad._taylor import elementwise, linear
from gradgrad._taylor.step import node_kinds
from gradgrad._torch.nodes import NotSaved, Saved, kind_of, results_of, traced_size


class RowLayout(NamedTuple):
    """Entry `i` along `axis` depends on row `i // run % rows` of the batch alone."""

    axis: int
    run: int = 1


LOST = RowLayout(-1, 0)  # The tensor depends on the batch, in a way that is not known.


class Doubt(NamedTuple):
    node: Node
    known: bool  # The operator is known to act across rows here, rather than being unknown.


class _Use(NamedTuple):
    """One argument of a node, which depends on the batch."""

    node: Node
    position: int
    layout: RowLayout
    shape: Sequence[Any]
    result_shape: Sequence[Any]
    rows: int

    @property
    def saved(self) -> Saved:
        return Saved(self.node)

    def axes(self, dims: Sequence[int] | int | None) -> list[int]:
        return [axis + len(self.shape) for axis in linear.reduced_axes(dims, len(self.shape))]

    def moved(self, axis: int) -> RowLayout:
        return RowLayout(axis, self.layout.run)


def follow_rows(
    root: GradientEdge, axis: int, last: GradientEdge
) -> tuple[RowLayout | None, list[Doubt]]:
    """Where the rows on `axis` of `root` lie in `last` (None: nowhere), and what may mix them."""
    shape = results_of(root.node)[root.output_nr].shape
    rows = traced_size(shape[axis]) or 0
    layouts: dict[Any, RowLayout] = {(root.node, root.output_nr): RowLayout(axis) if rows else LOST}
    doubts = []
    shapes: dict[Any, Sequence[Any]] = {(root.node, root.output_nr): shape}
    for node, edges in upstream([last.node], {root.node}):
        varying = [index for index, edge in enumerate(edges) if edge in layouts]
        if not varying:
            continue
        results = results_of(node)
        shape = results[0].shape
        uses = [_Use(node, i, layouts[edges[i]], shapes[edges[i]], shape, rows) for i in varying]
        layout, known = _through(uses)
        if layout is None:
            doubts.append(Doubt(node, known))
            layout = _guess(uses[0])
        for place, result in enumerate(results):
            layouts[node, place], shapes[node, place] = layout, result.shape if place else shape
    return layouts.get((last.node, last.output_nr)), doubts


def _through(uses: list[_Use]) -> tuple[RowLayout | None, bool]:
    """The layout of a node's result, and whether the node is understood."""
    rule, found = _RULES.get(kind_of(uses[0].node)), None
    for use in uses:
        if rule is None or use.layout is LOST:
            return None, False
        try:
            layout = rule(use)
        except NotSaved:
            return None, False
        if layout is None or found not in (None, layout):
            return None, True
        found = layout
    return found, True


def _guess(use: _Use) -> RowLayout:
    """Past a doubt, following the rows serves only to name the likeliest culprit."""
    axis = use.layout.axis
    return use.layout if 0 <= axis < len(use.result_shape) and _keeps_length(use) else LOST


def _keeps_length(use: _Use) -> bool:
    axis = use.layout.axis
    return traced_size(use.shape[axis]) == traced_size(use.result_shape[axis])


def _broadcast(use: _Use) -> RowLayout:
    added = len(use.result_shape) - len(use.shape)
    return use.moved(use.layout.axis + added) if added else use.layout


def _reshaped(use: _Use) -> RowLayout | None:
    before, after = (
        [traced_size(size) or 0 for size in shape] for shape in (use.shape, use.result_shape)
    )
    if not (all(before) and all(after)):
        return None
    stride = use.layout.run * prod(before[use.layout.axis + 1 :])
    for axis in range(len(after)):
        inner = prod(after[axis + 1 :])
        if stride % inner == 0 and inner * after[axis] % (stride * use.rows) == 0:
            return RowLayout(axis, stride // inner)
    return None


def _along(dims: Callable[[_Use], Any]) -> Callable[[_Use], RowLayout | None]:
    """An operator that acts along some axes of its arguments, and keeps or drops them."""

    def rule(use: _Use) -> RowLayout | None:
        axes, axis = use.axes(dims(use)), use.layout.axis
        if axis in axes:
            return None
        dropped = len(use.result_shape) < len(use.shape)
        return use.moved(axis - sum(other < axis for other in axes) if dropped else axis)

    return rule


def _sliced(use: _Use) -> RowLayout | None:
    return (
        use.layout if use.layout.axis not in use.axes(use.saved.dim) or _keeps_length(use) else None
    )


def _inserted(use: _Use) -> RowLayout:
    return use.moved(use.layout.axis + (use.saved.dim % len(use.result_shape) <= use.layout.axis))


def _swapped(use: _Use, first: int, second: int) -> RowLayout:
    a, b = use.axes([first, second])
    return use.moved({a: b, b: a}.get(use.layout.axis, use.layout.axis))


def _multiplied(left: int) -> Callable[[_Use], RowLayout | None]:
    def rule(use: _Use) -> RowLayout | None:
        if use.position < left:
            return _broadcast(use)
        contracted = len(use.shape) - (1 if use.position == left else 2)
        return None if use.layout.axis == max(contracted, 0) else use.layout

    return rule


def _batched(use: _Use) -> RowLayout | None:
    """An operator on each sample of its first argument, which has the samples on its first axis."""
    return use.layout if use.position == 0 and use.layout.axis == 0 else None


def _on_matrices(use: _Use) -> RowLayout | None:
    return use.layout if use.layout.axis < len(use.shape) - 2 else None


def _indexed(use: _Use) -> RowLayout | None:
    used = [axis for axis, index in enumerate(use.saved.indices) if index is not None]
    adjacent = used == list(range(used[0], used[-1] + 1))
    return use.layout if adjacent and use.layout.axis < used[0] else None


_RULES_BY_NAMES: dict[str, Callable[[_Use], RowLayout | None]] = {
    " ".join((elementwise.EXPANDED, elementwise.CURVED, elementwise.PIECEWISE_LINEAR)): _broadcast,
    elementwise.STEPWISE: _broadcast,
    "Add Add:1 Sub Sub:1 Rsub Rsub:1 Mul Mul:1 Div Div:1 Neg Where MaskedFill": _broadcast,
    "Alias Clone Expand ToCopy Tril Triu TanhBackward SigmoidBackward PreluKernel": _broadcast,
    "Repeat": _broadcast,  # Whole copies of an axis keep its layout true.
    linear.RESHAPES: _reshaped,
    "T T:1": lambda use: _swapped(use, 0, -1),
    "Transpose Transpose:1": lambda use: _swapped(use, use.saved.dim0, use.saved.dim1),
    "Permute": lambda use: use.moved(use.axes(use.saved.dims).index(use.layout.axis)),
    "Mm Bmm Mv": _multiplied(0),
    "Addmm Baddbmm Addmv": _multiplied(1),
    "Sum Mean Prod Max:1 Min:1 Dot": lambda use: None,
    """
    Sum:1 Mean:1 Prod:1 Amax Amin Max Min Median:1 Var Std VarMean StdMean LinalgVectorNorm
    Softmax SafeSoftmax LogSoftmax SoftmaxBackwardData LogSoftmaxBackwardData Cumsum Cumprod
    Logsumexp Logcumsumexp Sort Sort:1 Topk Glu Select Unbind Split UnsafeSplit SplitWithSizes
    UnsafeSplitWithSizes Cat IndexSelect IndexAdd Gather Scatter ScatterAdd LinalgCross
    """: _along(lambda use: use.saved.dim),
    "Flip Roll": _along(lambda use: use.saved.dims),
    "ConstantPadNd": _along(lambda use: range(-len(use.saved.pad) // 2, 0)),
    "Slice SliceBackward": _sliced,
    "Stack SelectBackward": _inserted,
    "Index": _indexed,
    """
    Convolution NativeGroupNorm AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D
    MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D ReflectionPad1D
    ReflectionPad2D ReplicationPad1D ReplicationPad2D UpsampleNearest1D UpsampleNearest2D
    UpsampleLinear1D UpsampleBilinear2D
    """: _batched,
    "NativeBatchNorm CudnnBatchNorm": lambda use: None if use.saved.training else _batched(use),
    "LinalgSlogdet LinalgDet LinalgInvEx LinalgCholeskyEx": _on_matrices,
}

_RULES = {kind: rule for names, rule in _RULES_BY_NAMES.items() for kind in node_kinds(names)}
