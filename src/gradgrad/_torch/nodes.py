"""What the nodes of an autograd graph know about the operators that made them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

Edges = tuple[tuple[Node | None, int], ...]

_UNSIGNED = 1 << 64


class Metadata(Protocol):
    shape: list[int]
    dtype: torch.dtype
    device: torch.device


class NotSaved(AttributeError):
    """This release of PyTorch does not keep that argument under that name."""


class Saved:
    """The arguments and results that a node kept, as attributes named as in the ATen schema."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        try:
            value = getattr(self._node, "_saved_" + name)
        except AttributeError:
            raise NotSaved(name) from None
        if type(value) is int:
            return _signed(value)
        return tuple(map(_signed, value)) if type(value) is tuple else value


def _signed(value: Any) -> Any:
    # PyTorch hands out negative integers as if they were unsigned.
    return value - _UNSIGNED if type(value) is int and value >= _UNSIGNED // 2 else value


def results_of(node: Node) -> list[Metadata]:
    """The shape, dtype and device of each differentiable result of the node's operator."""
    return node._input_metadata


def differentiable_places(node: Node) -> list[int]:
    """The positions, among `results_of(node)`, of the results that can take a gradient."""
    results = results_of(node)
    return [p for p, r in enumerate(results) if r.shape or not results[1:] or _is_real(node, p)]


def _is_real(node: Node, place: int) -> bool:
    # The stand-in for a result without a gradient reads like a number. Only the engine can tell.
    edge, result = GradientEdge(node, place), results_of(node)[place]
    try:
        seed = torch.zeros((), dtype=result.dtype, device=result.device)
        torch.autograd.grad([edge], [edge], [seed], retain_graph=True)
    except RuntimeError:
        return False
    return True


def kind_of(node: Node) -> str:
    """The name that tables of rules use. A user's Function has none, whatever it is called."""
    return "" if isinstance(node, BackwardCFunction) else type(node).__name__


# The nodes whose derivatives divide by a root that they have saved, and its name in each.
_SAVED_ROOTS = {
    **dict.fromkeys(("LinalgVectorNorm", "Norm", "Std", "EuclideanDist"), "_raw_saved_result"),
    "StdMean": "_raw_saved_result0",
}


def edit_saved_result(node: Node, edit: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """If `node` has saved a root, such as a norm, it reads `edit(root)` from now on."""
    if (name := _SAVED_ROOTS.get(kind_of(node).partition("Backward")[0])) is not None:
        # It fails if the graph is freed, or if a checkpoint's hooks have taken the tensor.
        with suppress(RuntimeError):
            getattr(node, name).register_hooks(torch.Tensor.detach, edit)


def past_views(node: Node) -> Node:
    """The node that computed the result of a composite operator, which may end with a reshape."""
    while kind_of(node) == "ViewBackward0" and (parent := node.next_functions[0][0]) is not None:
        node = parent
    return node


def traced_size(size: Any) -> int | None:
    """The value of a size in this call, without making a trace depend on it. None if unknown."""
    if type(size) is int:
        return size
    hint = size.node.hint
    return None if hint is None else int(hint)


# The saved-tensor hooks by which `torch.utils.checkpoint` drops what a node would keep.
CheckpointHooks: type | None = getattr(torch.utils.checkpoint, "_checkpoint_hook", None)
