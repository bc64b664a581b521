"""The operators of a body at which Taylor mode could differ from reverse mode."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._taylor import elementwise, linear
from gradgrad._taylor.growth import MULTILINEAR
from gradgrad._taylor.step import RULES, node_kinds
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.nodes import Edges, Saved, kind_of
from gradgrad._torch.standins import without_dispatch_modes

# A finite value may have an infinite slope. Reverse mode confines that to the columns that it
# touches, but Taylor mode would multiply it by the zeros of every other direction.
_STEEP = {*node_kinds(f"Sqrt Std LinalgVectorNorm {elementwise.CURVED}")} - {
    *node_kinds("""
        Addcmul Asinh Atan Celu Celu:1 Elu Elu:1 Lerp Lerp:1 LogSigmoid Logaddexp Mish Tan
    """)
}
_EXPONENTIALS = frozenset(node_kinds("Exp Exp2 Expm1"))
_HYPERBOLIC = frozenset(node_kinds("Sinh Cosh"))
_KEEP_THE_SIGN = frozenset(
    node_kinds(f"{linear.RESHAPES} Alias Clone Expand Select Slice Sum Sum:1 Mean Mean:1")
    + node_kinds("Reciprocal")
)
_NEVER_NEGATIVE = frozenset(node_kinds("Abs Exp Exp2 Relu Sigmoid Softplus"))
_FLAT_IN_PIECES = frozenset(
    node_kinds(f"{elementwise.PIECEWISE_LINEAR} {elementwise.STEPWISE} PreluKernel")
)


def is_tame(node: Node) -> bool:
    """Whether Taylor mode has a rule for `node`, whose slopes are finite wherever its value is."""
    if (kind := kind_of(node)) == "PowBackward0":
        return type(exponent := Saved(node).exponent) in (int, float) and exponent % 1 == 0
    return kind in RULES and kind not in _STEEP


def may_overflow(nodes: Sequence[tuple[Node, Edges]]) -> bool:
    """Whether an exponential leads to a function that may saturate. `nodes` are in running order.

    The derivatives of `exp(50 x)` overflow before its value does, at ordinary `x`. Reverse mode
    never forms them if a later function is flat there, while Taylor mode multiplies them by 0.
    """
    large: set[Node | None] = set()
    for node, edges in nodes:
        kind, fed = kind_of(node), [parent in large for parent, _ in edges]
        if any(fed) and not (kind in MULTILINEAR or (kind == "DivBackward0" and not fed[1])):
            return True
        if any(fed) or kind in _HYPERBOLIC or (kind in _EXPONENTIALS and _sign(edges[0][0]) >= 0):
            large.add(node)
    return False


def _sign(node: Node | None) -> int:
    """1 if no entry of the node's result is negative, -1 if none is positive, and 0 if unknown."""
    if node is None:
        return 0
    kind, edges = kind_of(node), node.next_functions
    if kind in _KEEP_THE_SIGN or kind == "NegBackward0":
        return _sign(edges[0][0]) * (1 if kind in _KEEP_THE_SIGN else -1)
    if kind == "PowBackward0":
        return int(type(exponent := Saved(node).exponent) in (int, float) and exponent % 2 == 0)
    if kind == "MulBackward0" and edges[0] == edges[1]:
        return 1
    if kind in ("MulBackward0", "DivBackward0") and edges[0][0] is not None:
        other = _sign(edges[1][0]) if edges[1][0] else _sign_of_number(Saved(node).other)
        return other and other * _sign(edges[0][0])
    return int(kind in _NEVER_NEGATIVE)


def _sign_of_number(factor: Tensor) -> int:
    """A Python number is saved as a plain tensor. Any other stands in for changing values."""
    with without_function_modes(), without_dispatch_modes():
        if type(factor) not in (Tensor, int, float):
            return 0
        return 1 if factor > 0 else -1


def may_give_zeros(node: Node, order: int) -> bool:
    """Whether a derivative of `node` up to `order + 1` is zero throughout.

    Reverse mode sends zeros back from there, and the weights that they reach get a gradient of
    zeros. Taylor mode leaves such a term out, so those weights may get None.
    """
    if (kind := kind_of(node)) == "PowBackward0":
        return bool(0 <= Saved(node).exponent <= order)
    return kind in _FLAT_IN_PIECES
