"""Noticing what a call writes to, above autograd and below it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._effects.watchers import DispatchWatcher
from gradgrad._torch.dispatch import kernel_name, memory_id, operands
from gradgrad._torch.schemas import schema, schema_arguments

_AUGMENTED = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITING_DUNDERS = {"__set__", "__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}
# These update running statistics, or renormalise a table, on the side.
_WRITE_ON_THE_SIDE = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
# After one of these, other code can write to the tensor with no torch call.
_LEND_MEMORY = ("numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__setstate__")
# Most kernels of batch norm update these in training, although their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_TRAINING_FLAGS = ("training", "use_input_stats")
_ONLY_READ_STATISTICS = ("_backward", "_functional", "_no_training", "_no_update")


def is_in_place(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    return name in _WRITING_DUNDERS or (name.endswith("_") and not name.endswith("__"))


def may_write(name: str) -> bool:
    """Whether the torch function of this name can lead to a change in any of its arguments."""
    return is_in_place(name) or name.endswith(_WRITE_ON_THE_SIDE) or name in _LEND_MEMORY


@cache
def _changed_names(kernel: Any) -> tuple[list[str], list[str]]:
    about = schema(kernel)
    updates = not kernel_name(kernel).endswith(_ONLY_READ_STATISTICS)
    statistics = [name for name in about.names if updates and name in _STATISTICS]
    return [name for name in about.written if name not in _STATISTICS], statistics


def changed_by(
    kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that this call writes its results to, and the running statistics it updates."""
    results, statistics = _changed_names(kernel)
    if not (results or statistics):
        return [], []
    given = dict(zip(schema(kernel).names, schema_arguments(kernel, args, kwargs), strict=True))
    if not all(given.get(flag, True) for flag in _TRAINING_FLAGS):
        statistics = []
    return operands(map(given.get, results)), operands(map(given.get, statistics))


def outer_writes(refuse: Callable[[str], None]) -> DispatchWatcher:
    """Calls `refuse(operator name)` before any write to memory that the block did not allocate."""
    own: set[int] = set()

    def before(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outer = any(memory_id(x) not in own for x in operands(changed_by(op, args, kwargs)))
        if outer and torch.Tag.inplace_view not in op.tags:
            refuse(op.overloadpacket.__name__)

    def after(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        made = map(memory_id, operands([result]))
        # A traced view has a storage of its own, so go by the schema.
        is_view = op.is_view and op is not torch.ops.aten.lift_fresh.default
        if is_view and memory_id(args[0]) not in own:
            own.difference_update(made)
        elif not schema(op).written:
            own.update(made)

    return DispatchWatcher(before, after)
