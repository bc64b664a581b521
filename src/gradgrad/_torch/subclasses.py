"""Tensor subclasses, as a dispatch mode has to treat them."""

from types import FrameType

import torch
from torch import Tensor

from gradgrad._torch.dispatch import has_memory
from gradgrad._torch.interception import without_function_modes


def for_constructor(alias: Tensor, caller: FrameType | None) -> Tensor:
    """`alias`, as the class that `caller` is constructing, if it is a subclass's `__new__`.

    `Tensor.__new__(cls, x)` takes an alias of `x`, and refuses one that a mode has handed back as
    a plain tensor.
    """
    if caller is None or caller.f_code.co_name != "__new__" or not caller.f_code.co_argcount:
        return alias
    kind = caller.f_locals.get(caller.f_code.co_varnames[0])
    if not (isinstance(kind, type) and issubclass(kind, Tensor)) or type(alias) is not Tensor:
        return alias
    return torch.Tensor._make_subclass(kind, alias)


def plain(tensor: Tensor) -> Tensor:
    """The values of `tensor`, out of reach of any methods that its class overrides."""
    if type(tensor) in (Tensor, torch.nn.Parameter) or not has_memory(tensor):
        return tensor
    with without_function_modes():
        return Tensor.detach(tensor)
