"""When autograd recorded something, and whether it will compute it again."""

import torch
from torch.autograd.graph import Node


def clock() -> int:
    """A count that rises with each node that autograd records on this thread."""
    return torch._C._autograd._get_sequence_nr()


def recorded_at(node: Node) -> int:
    return node._sequence_nr()


def current_checkpoint() -> object | None:
    """A token for the innermost `torch.utils.checkpoint` that is running, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    return hooks[0]
