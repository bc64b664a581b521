"""What a TorchScript function or method is made of."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

SCRIPT_TYPES = (torch.ScriptMethod, torch.ScriptFunction)

# The position of the flag without which these norms are plain affine maps.
_TRAINING_FLAG = {"batch_norm": 5, "instance_norm": 5}


class ByGraph:
    """A script as the key of a cache. Names would not do: modules from two files may share them."""

    def __init__(self, script: Any) -> None:
        self._script, self._graph = script, script.graph

    def __hash__(self) -> int:
        return id(self._graph)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByGraph) and other._graph is self._graph

    def take_script(self) -> Any:
        """The key then lets go of it, so that the cache keeps no weights alive."""
        return vars(self).pop("_script")


def script_name(script: Any) -> str:
    owner = getattr(script, "owner", None)
    return script.name if owner is None else owner._type().name()


def script_operators(script: Any, *, in_any_mode: bool = False) -> frozenset[str]:
    """The names of the ATen operators that `script` calls, but for norms in eval mode."""
    names, may_train = _operators(ByGraph(script))
    if may_train and (in_any_mode or _may_train(getattr(script, "owner", None))):
        return names | {"batch_norm"}
    return names


@lru_cache(1024)
def _operators(key: ByGraph) -> tuple[frozenset[str], bool]:
    """Also tells whether a batch norm follows its module's mode."""
    found, may_train = set(), False
    for node in _nodes(key.take_script().inlined_graph):
        name = node.kind().removeprefix("aten::")
        flag = node.inputsAt(_TRAINING_FLAG[name]).toIValue() if name in _TRAINING_FLAG else True
        if flag is None and name == "batch_norm":
            may_train = True
        elif flag is not False:
            found.add(name)
    return frozenset(found), may_train


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _may_train(module: Any) -> bool:
    """Whether a batch norm under `module` may use its batch's statistics."""
    if module is None or not module.hasattr("training") or module.getattr("training"):
        return True
    if module.hasattr("running_mean") and module.getattr("running_mean") is None:
        return True
    return any(_may_train(child) for _, child in torch._C.ModuleDict(module).items())
