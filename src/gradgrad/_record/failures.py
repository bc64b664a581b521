"""How a call can fail on its data, read from the operators that a probe finds in it.

People catch these errors: they try a Cholesky factor to test a matrix, and skip a batch with a bad
label. So such a call must fail before their code goes on, and not at a later read.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradgrad._effects.calls import name_of
from gradgrad._ir.graph import Loop, Node, Size, Value

_FACTORISATIONS = """_linalg_check_errors _linalg_eigh _linalg_svd linalg_eig _linalg_eigvals
linalg_lstsq linalg_pinv cholesky cholesky_inverse _assert_async"""
_RAISING = frozenset(_FACTORISATIONS.split())
# These take a tensor, an axis, and positions along that axis.
_ALONG_AN_AXIS = """index_select index_add index_copy index_reduce gather scatter scatter_add
scatter_reduce"""
_INDEXED = frozenset(_ALONG_AN_AXIS.split())
_INDICES = (torch.int32, torch.int64)
_SAME_VALUES = ("clone", "_to_copy", "_unsafe_view")


def _name(node: Node) -> str:
    return name_of(getattr(node.op, "overloadpacket", node.op))


def raises(node: Node) -> bool:
    """Whether only running `node` can tell if it fails."""
    if isinstance(node.op, Loop):
        return any(map(raises, node.op.body.nodes))
    return _name(node) in _RAISING or bool(node.kwargs.get("check_errors"))


def may_fail(node: Node) -> bool:
    return raises(node) or any(value.dtype in _INDICES for value in node.reads())


def index_bounds(nodes: Sequence[Node], inputs: Sequence[Value]) -> list[tuple[int, Size, Size]]:
    """`(i, low, high)` for each use of `inputs[i]` as indices that have to lie in that range."""
    places = {value: place for place, value in enumerate(inputs) if value.device.type == "cpu"}
    found = []
    for node in nodes:
        read = node.reads()
        if len(read) == 1 and (getattr(node.op, "is_view", False) or _name(node) in _SAME_VALUES):
            if read[0] in places and not read[0].dtype.is_floating_point:
                places.update(dict.fromkeys(filter(None, node.results), places[read[0]]))
        else:
            found += [(places[x], low, high) for x, low, high in _indices(node) if x in places]
    return [*dict.fromkeys(found)]


def _indices(node: Node) -> Iterator[tuple[Any, Size, Size]]:
    name, args = _name(node), node.args
    if name in _INDEXED and args[0].shape:
        yield args[2], 0, args[0].shape[args[1]]
    elif name in ("embedding", "_embedding_bag"):
        yield args[1], 0, args[0].shape[0]
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = args[0].shape[min(1, len(args[0].shape) - 1)]
        # A label that is to be ignored usually lies below the others, or far above them.
        if args[4] < 0:
            yield args[1], args[4], classes
    elif name in ("index", "index_put") and all(x is None or x.dtype in _INDICES for x in args[1]):
        yield from ((x, -n, n) for x, n in zip(args[1], args[0].shape, strict=False))
