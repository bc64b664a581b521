"""Finds the weighted squares that a loss is the sum of, from its autograd graph.

The walk starts at the loss with a coefficient of one. A linear operator's backward pass takes the
coefficients of its result to those of its arguments. The walk ends at each square, whose base,
times the root of its coefficients, is a residual. Whatever no weight leads to is a constant.

It reads no data, so it serves for real tensors and for the stand-ins of a trace alike.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from gradgrad._autodiff.roots import is_added_term
from gradgrad._effects.walk import upstream
from gradgrad._optim.weights import real_parts
from gradgrad._torch.engine import call_node
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.nodes import Saved, kind_of, results_of
from gradgrad._trace.tracer import current_tracer

Edge = tuple[Any, int]  # A node, and which of its results.


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


_RESHAPES = _kinds(
    "Alias Clone Permute ReshapeAlias Squeeze T Transpose UnsafeView Unsqueeze View Expand"
)
_LINEAR = _RESHAPES | _kinds(
    """Add AsStrided Cat Conj CopyBackwards CopySlices Cumsum Diagonal Flip Gather Index IndexAdd
    IndexPut IndexSelect MaskedFill MaskedSelect Mean Neg Repeat Roll Rsub ScatterAdd Select Slice
    Split SplitWithSizes Stack Sub Sum ToCopy Trace Unbind ViewAsReal Where"""
)
# These are linear if one of their two factors is constant.
_PRODUCTS = _kinds("Mul Dot Vdot Mv Mm Bmm")
_SCALINGS = _kinds("Mul Div Neg")
_MEAN = 1  # PyTorch's code for this reduction.


class NotSquares(Exception):
    """The term of the loss that `term` makes is no sum of squares, because of `reason`."""

    def __init__(self, term: Node, reason: str) -> None:
        self.term, self.reason = term, reason


class _Square(NamedTuple):
    base: Tensor
    coefficient: Tensor


def weighted_squares(losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Real residuals whose squares add up to all entries of `losses`, but for a constant."""
    with without_function_modes():
        with torch.no_grad():
            squares = list(_Coefficients(losses, parameters).squares())
        with torch.enable_grad():
            return [
                part * coefficient.sqrt()
                for base, coefficient in squares
                for part in real_parts(base)
            ]


def _kind(node: Node) -> str:
    return re.sub(r"Backward\d+$", "", kind_of(node))


def _shape(edge: Edge) -> list[int]:
    return results_of(edge[0])[edge[1]].shape


class _Coefficients:
    def __init__(self, losses: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        attached = [loss for loss in losses if loss.requires_grad]
        roots = [get_gradient_edge(loss) for loss in attached]
        self._order = [node for node, _ in upstream([root.node for root in roots], ())]
        self._varying: set[Node | None] = {get_gradient_edge(p).node for p in parameters}
        for node in self._order:
            if any(self._edges(node)):
                self._varying.add(node)
        self._coefficients: dict[Node, dict[int, Tensor]] = {}
        # For each node, the last one on the way to it that gives a single number.
        self._terms: dict[Node, Node] = {}
        for loss, root in zip(attached, roots, strict=True):
            if root.node in self._varying:
                self._add((root.node, root.output_nr), torch.ones_like(loss), root.node)

    def _edges(self, node: Node) -> list[Edge | None]:
        """One for each argument, which is `None` if no weight leads to it."""
        return [edge if edge[0] in self._varying else None for edge in node.next_functions]

    def _add(self, edge: Edge, coefficient: Tensor, term: Node) -> None:
        node, index = edge
        result = results_of(node)[index]
        if not node.next_functions:
            raise NotSquares(term, "is linear in a weight")
        if coefficient.is_complex() and not result.dtype.is_complex:
            coefficient = coefficient.real
        coefficient = coefficient.sum_to_size(result.shape).to(result.device, result.dtype)
        known = self._coefficients.setdefault(node, {})
        known[index] = known[index] + coefficient if index in known else coefficient
        self._terms.setdefault(node, node if prod(result.shape) == 1 else term)

    def squares(self) -> Iterator[_Square]:
        for node in reversed(self._order):
            if (known := self._coefficients.pop(node, None)) is None:
                continue
            kind, edges, term = _kind(node), self._edges(node), self._terms[node]
            if self._is_linear(node):
                found = call_node(node, *map(known.get, range(len(results_of(node)))))
                for edge, coefficient in zip(edges, found, strict=True):
                    if edge is not None and coefficient is not None and not is_added_term(edge[0]):
                        self._add(edge, coefficient, term)
                continue
            if kind not in _SQUARES or (square := _SQUARES[kind](self, node, known[0])) is None:
                raise NotSquares(term, f"has {_described(node)}")
            base, coefficient = square
            coefficient = coefficient.real if coefficient.is_complex() else coefficient
            if current_tracer() is None and (coefficient < 0).any():
                raise NotSquares(term, "has a square with a negative weight")
            yield from self._unrooted(base, coefficient, term)

    def _is_linear(self, node: Node) -> bool:
        kind, edges = _kind(node), self._edges(node)
        if kind in _PRODUCTS:
            return sum(edge is not None for edge in edges) == 1
        if kind == "Div":
            return not any(edges[1:]) and getattr(Saved(node), "rounding_mode", None) is None
        return kind in _LINEAR or _exponent(node) == 1

    def _scaling(self, edge: Edge, kinds: frozenset[str] = _SCALINGS) -> tuple[Edge, Tensor | int]:
        """The edge that this one is a constant multiple of, entry by entry, and that multiple."""
        factor: Tensor | int = 1
        while _kind(node := edge[0]) in kinds and self._is_linear(node):
            result = results_of(node)[0]
            if result.dtype.is_complex or (
                _kind(node) == "MaskedFill" and any(self._edges(node)[1:])
            ):
                break
            one = torch.ones(result.shape, dtype=result.dtype, device=result.device)
            pairs = zip(self._edges(node), call_node(node, one), strict=True)
            edge, slope = next((inner, slope) for inner, slope in pairs if inner)
            factor = factor * slope
        return edge, factor

    def _unrooted(self, base: Tensor, coefficient: Tensor, term: Node) -> Iterator[_Square]:
        """The square of a norm stands for its entries. As one residual it would teach little."""
        # The twin of a complex `abs` masks its zeros.
        edge, factor = self._scaling(get_gradient_edge(base)[:2], _SCALINGS | {"MaskedFill"})
        node, kind, saved = edge[0], _kind(edge[0]), Saved(edge[0])
        is_norm = kind == "LinalgVectorNorm" and saved.ord == 2
        is_root = kind == "Sqrt" or _exponent(node) == 0.5
        if not (is_norm or is_root or kind == "Abs"):
            yield _Square(base, coefficient)
            return
        coefficient = (coefficient.expand(base.shape) * factor**2).sum_to_size(_shape(edge))
        if is_root:
            self._add(node.next_functions[0], coefficient, term)
        else:
            inner = saved.self
            if is_norm and not saved.keepdim:
                for axis in sorted(axis % max(inner.dim(), 1) for axis in saved.dim or ()):
                    coefficient = coefficient.unsqueeze(axis) if inner.dim() else coefficient
            yield from self._unrooted(inner, coefficient, term)

    def power(self, node: Node, coefficient: Tensor) -> _Square | None:
        is_real_square = _exponent(node) == 2 and not Saved(node).self.is_complex()
        return _Square(Saved(node).self, coefficient) if is_real_square else None

    def mse_loss(self, node: Node, coefficient: Tensor) -> _Square:
        saved = Saved(node)
        with torch.enable_grad():
            base = saved.self - saved.target
        count = max(base.numel(), 1) if saved.reduction == _MEAN else 1
        return _Square(base, coefficient / count)

    def product(self, node: Node, coefficient: Tensor) -> _Square | None:
        """Such as `r * r`, `w * r * r`, `z * z.conj()`, `r @ r` and `r.T @ r`."""
        kind, saved = _kind(node), Saved(node)
        left, right = saved.self, getattr(saved, _SECOND_FACTOR[kind])
        edges: list[Edge] = list(node.next_functions)
        conjugates = int(kind == "Vdot")
        if kind != "Mul":
            if coefficient.numel() != 1:
                return None
            edges, coefficient = [*map(_before_reshapes, edges)], coefficient.reshape(())
        for place, (parent, _) in enumerate(edges):
            if _kind(parent) == "Conj":
                edges[place], conjugates = parent.next_functions[0], conjugates + 1
        (first, a), (second, b) = map(self._scaling, edges)
        if conjugates % 2 != left.is_complex() or not _are_alike(first, second):
            return None
        if kind != "Mul":
            with torch.enable_grad():
                left, right = left.reshape(_shape(edges[0])), right.reshape(_shape(edges[1]))
        # Autograd's graph does not show the constants in `(u - y) * (u - z)`.
        compares = first != second and current_tracer() is None
        mirrored = right.conj() if kind != "Vdot" else right
        if compares and not torch.allclose(left * b, mirrored * a, 1e-6, 0):
            return None
        if isinstance(a, int):
            return _Square(left, coefficient * b)
        if isinstance(b, int):
            return _Square(right, coefficient * a)
        return _Square(left, coefficient * b / a.where(a != 0, 1))


_SECOND_FACTOR = {
    "Mul": "other",
    "Dot": "tensor",
    "Vdot": "other",
    "Mv": "vec",
    "Mm": "mat2",
    "Bmm": "mat2",
}
_SQUARES: dict[str, Callable[[_Coefficients, Node, Tensor], _Square | None]] = {
    "Pow": _Coefficients.power,
    "MseLoss": _Coefficients.mse_loss,
    **dict.fromkeys(_PRODUCTS, _Coefficients.product),
}


def _exponent(node: Node) -> float | None:
    return Saved(node).exponent if kind_of(node) == "PowBackward0" else None


def _before_reshapes(edge: Edge) -> Edge:
    """A vector keeps the order of its entries when it gains, loses or swaps axes of length 1."""
    while _kind(edge[0]) in _RESHAPES:
        inner = edge[0].next_functions[0]
        if max(_shape(inner), default=1) != prod(_shape(edge)):
            break
        edge = inner
    return edge


def _are_alike(first: Edge, second: Edge) -> bool:
    """Whether two edges are one, or come from one by the same operators."""
    if first == second or first[0] is None or second[0] is None:
        return first == second
    edges = first[0].next_functions, second[0].next_functions
    same_operator = type(first[0]) is type(second[0]) and first[1] == second[1]
    return same_operator and len(edges[0]) == len(edges[1]) > 0 and all(map(_are_alike, *edges))


def _described(node: Node) -> str:
    kind = _kind(node) or type(node).__name__.removesuffix("Backward")
    if kind in _PRODUCTS | {"Addmm"}:
        return "a product of two different values that depend on the weights"
    if (exponent := _exponent(node)) is not None:
        return "a complex square" if exponent == 2 else f"a power of {exponent}"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    return f"{name} where a square should be"
