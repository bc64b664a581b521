"""The level below autograd: what a kernel reads, which node runs it, and what memory it meets."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.names import private

# These return views although their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")

running_node = private("torch._C", "_current_autograd_node")


@cache
def kernel_name(kernel: Any) -> str:
    return kernel._schema.name.partition("::")[2]


@cache
def only_views(kernel: Any) -> bool:
    """Whether `kernel` reads and writes no values."""
    return (
        kernel.is_view
        or torch.Tag.inplace_view in kernel.tags
        or kernel_name(kernel) in _UNDECLARED_VIEWS
    )


def operands(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among a kernel's arguments or results. It is quicker than a pytree."""
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += operands(argument)
    return found


def memory_id(tensor: Tensor) -> int:
    """The same for tensors that share memory, even if they hold no data."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Whether it is one of forward mode's zeros, which a kernel called from a mode cannot read."""
    return tensor._is_zerotensor()


def has_memory(tensor: Tensor) -> bool:
    """Whether `tensor` is a plain strided view of a storage."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or is_symbolic_zero(tensor))
        and not tensor._python_dispatch  # type: ignore[attr-defined]
    )


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))
