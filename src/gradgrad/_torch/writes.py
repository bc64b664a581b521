"""Catching writes to tensors that existed before a block of code began."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradgrad._torch.pytree import tensors_in

aten = torch.ops.aten

# Its schema does not say that it updates the running statistics.
_BATCH_NORM = aten.native_batch_norm.default


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    if op is _BATCH_NORM and args[5]:
        yield from tensors_in(args[3:5])
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tensors_in(
                    args[index] if index < len(args) else kwargs.get(argument.name)
                )


class OuterWrites(TorchDispatchMode):
    """Calls `refuse(operator name)` before any write to memory that the block did not allocate."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse
        self._own: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(_memory(tensor) not in self._own for tensor in _written(op, args, kwargs)):
            self._refuse(op.overloadpacket.__name__)
        result = op(*args, **kwargs)
        # A traced view has a storage of its own, so go by the schema.
        is_view = op.is_view and op is not aten.lift_fresh.default
        if is_view and _memory(args[0]) not in self._own:
            self._own.difference_update(map(_memory, tensors_in(result)))
        elif not op._schema.is_mutable:
            self._own.update(map(_memory, tensors_in(result)))
        return result
