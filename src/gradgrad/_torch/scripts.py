"""What a TorchScript function or method is made of."""

from collections.abc import Iterator
from typing import Any

import torch

SCRIPT_TYPES = (torch.ScriptMethod, torch.ScriptFunction)

# The position of the flag without which these norms are plain affine maps.
_TRAINING_FLAG = {"batch_norm": 5, "instance_norm": 5}


def script_name(script: Any) -> str:
    owner = getattr(script, "owner", None)
    return script.name if owner is None else owner._type().name()


def script_operators(script: Any, *, in_any_mode: bool = False) -> set[str]:
    """The names of the ATen operators that `script` calls, but for norms in eval mode."""
    found = set()
    for node in _nodes(script.inlined_graph):
        name = node.kind().removeprefix("aten::")
        if name in _TRAINING_FLAG:
            flag = node.inputsAt(_TRAINING_FLAG[name]).toIValue()
            if flag is None and name == "batch_norm" and not in_any_mode:
                flag = _may_train(getattr(script, "owner", None))
            if flag is False:
                continue
        found.add(name)
    return found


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
