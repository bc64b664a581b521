"""`stop_gradient`."""

from typing import TypeVar

from gradgrad._torch.pytree import map_tensors

Tree = TypeVar("Tree")


def stop_gradient(tree: Tree) -> Tree:
    """The same values, as constants in every mode and at every order.

    `tree` is a tensor or a pytree. Leaves that are not tensors pass through.
    """
    return map_tensors(lambda tensor: tensor.detach(), tree)
