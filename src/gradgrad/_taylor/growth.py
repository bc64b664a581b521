"""How fast a tensor and its derivatives can grow with the inputs.

Most rules multiply an argument's derivatives together before they meet the function's own. That is
the cheapest order, but the product may overflow where a saturated function would then have made it
small, as in `1 / (1 + exp(50 x))`. So each node gets a degree of growth: 0 for what is bounded, 1
for what grows like the inputs, and `FAST` for all else. After `FAST`, rules take a safer order.
"""

from collections.abc import Sequence

from torch.autograd.graph import Node

from gradgrad._taylor import elementwise, linear
from gradgrad._taylor.step import FAST, node_kinds
from gradgrad._torch.nodes import Saved, kind_of

PRODUCTS = frozenset(node_kinds("Mm Addmm Bmm Baddbmm Mv Convolution"))
MULTILINEAR = linear.KINDS | PRODUCTS | {*node_kinds("Mul Mul:1 Div:1 Dot")}
_BOUNDED = frozenset(node_kinds("Tanh Sigmoid Sin Cos Erf Erfc Atan Softmax SafeSoftmax"))
_LIKE_THE_ARGUMENT = linear.KINDS | {
    *node_kinds(f"{elementwise.PIECEWISE_LINEAR} Softplus Silu Gelu Elu Elu:1 Mish LogSigmoid")
}


def growth_of(node: Node, arguments: Sequence[int | None]) -> int:
    """`arguments` has the growth of each argument, or None for one that does not vary."""
    kind, degrees = kind_of(node), [degree for degree in arguments if degree is not None]
    if (fastest := max(degrees)) == FAST or kind in _LIKE_THE_ARGUMENT:
        return fastest
    if kind in _BOUNDED:
        return 0
    if kind in MULTILINEAR or (kind == "DivBackward0" and arguments[1] is None):
        return min(sum(degrees), FAST)
    if kind == "PowBackward0" and getattr(Saved(node), "exponent", None) in (2, 3, 4):
        return FAST if fastest else 0
    return FAST
