"""PyTorch's pytrees, which know the containers that users and other libraries have registered."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import (
    SUPPORTED_NODES,
    TreeSpec,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "TreeSpec",
    "key_paths",
    "map_tensors",
    "split_tensors",
    "tensors_in",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]


# PyTorch's own walk takes ten times as long, so the commonest nodes and leaves are handled here.
_ATOMS = frozenset({int, float, bool, str, type(None)})


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _add_tensors((tree,), found)
    return found


def _add_tensors(items: Iterable[Any], found: list[Tensor]) -> None:
    for item in items:
        kind = type(item)
        if kind is tuple or kind is list or kind is dict:
            _add_tensors(item.values() if kind is dict else item, found)
        elif isinstance(item, Tensor):
            found.append(item)
        elif kind not in _ATOMS:
            found += [leaf for leaf in tree_leaves(item) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree`, with each tensor replaced by `change(tensor)` and other leaves kept."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_tensors(change, item) for item in tree])
    if kind is dict:
        return {key: map_tensors(change, item) for key, item in tree.items()}
    if isinstance(tree, Tensor):
        return change(tree)
    return tree if kind in _ATOMS else tree_map_only(Tensor, change, tree)


def split_tensors(tree: Any) -> tuple[list[Tensor], Callable[[Any], Any]]:
    """The tensors of `tree`, and a function that rebuilds it around others in their places."""
    if isinstance(tree, Tensor):
        return [tree], lambda replacements: next(iter(replacements))
    if type(tree) is tuple and not tree:
        return [], lambda replacements: ()
    leaves, spec = tree_flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    # The closure must not keep the original tensors, and so their graphs, alive.
    others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
    count = len(leaves)

    def rebuild(replacements: Any) -> Any:
        rest = iter(replacements)
        return tree_unflatten(
            [others[i] if i in others else next(rest) for i in range(count)], spec
        )

    return tensors, rebuild


def key_paths(tree: Any) -> list[str]:
    """How to index `tree` to reach each of its leaves, such as `['h'][0]`."""
    return [keystr(path) for path, _ in tree_flatten_with_path(tree)[0]]


def is_registered(kind: type) -> bool:
    """Whether pytrees look inside objects of this class."""
    return kind in SUPPORTED_NODES
