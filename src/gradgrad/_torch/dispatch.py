"""The level below autograd: what a kernel writes, which node runs it, and version counters."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradgrad._torch.names import private

# These return views although their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
_STATISTICS = ("running_mean", "running_var")

running_node = private("torch._C", "_current_autograd_node")


class KernelMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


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


@cache
def _changed_arguments(kernel: Any) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(kernel._schema.arguments)
        if argument.name in _STATISTICS or (argument.alias_info and argument.alias_info.is_write)
    ]


def changed_by(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that this call writes its results to, and the running statistics it updates."""
    results: list[Tensor] = []
    statistics: list[Tensor] = []
    for position, name in _changed_arguments(kernel):
        value = args[position] if position < len(args) else kwargs.get(name)
        values = value if isinstance(value, list | tuple) else [value]
        (statistics if name in _STATISTICS else results).extend(
            tensor for tensor in values if isinstance(tensor, Tensor)
        )
    return results, statistics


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


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))
