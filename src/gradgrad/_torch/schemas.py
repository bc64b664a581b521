"""What an ATen operator's schema says about its arguments and effects."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten

# In-place operators whose functional form is not found by dropping the underscore.
_FUNCTIONAL = {aten.bernoulli_.float: aten.bernoulli.p}


class Schema(NamedTuple):
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    written: tuple[str, ...]  # The arguments that the operator writes to.
    returned: tuple[str | None, ...]  # For each result, the argument that it is or is a view of.
    random: bool
    shape_depends_on_data: bool
    reads_data: bool  # It gives a Python value that depends on data.


@cache
def schema(op: Any) -> Schema:
    arguments = op._schema.arguments
    aliased = [a for a in arguments if a.alias_info is not None]

    def source(result: Any) -> str | None:
        if result.alias_info is None:
            return None
        same = (a for a in aliased if a.alias_info.before_set == result.alias_info.before_set)
        return next(same, aliased[0]).name

    return Schema(
        tuple(a.name for a in arguments),
        tuple(a.default_value for a in arguments),
        tuple(a.name for a in aliased if a.alias_info.is_write),
        tuple(map(source, op._schema.returns)),
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.dynamic_output_shape in op.tags,
        torch.Tag.data_dependent_output in op.tags,
    )


def schema_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument, in order, with the defaults filled in."""
    about, given = schema(op), len(args)
    return [*args, *map(kwargs.get, about.names[given:], about.defaults[given:])]


def outs(op: Any) -> list[str]:
    """The names of the `out=` arguments."""
    return [a.name for a in op._schema.arguments if a.is_out]


@cache
def functional(op: Any) -> Any:
    """The operator that returns what `op` writes, or `None`."""
    if op in _FUNCTIONAL:
        return _FUNCTIONAL[op]
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    wanted = [str(a.type) for a in op._schema.arguments if not a.is_out]
    for spelling in (f"{name}_functional", name):
        packet = getattr(getattr(torch.ops, op.namespace), spelling, None)
        for overload in packet.overloads() if packet else ():
            other = getattr(packet, overload)
            types = [str(a.type) for a in other._schema.arguments]
            if types == wanted and not other._schema.is_mutable:
                return other
    return None


def is_composite(op: Any) -> bool:
    """Whether autograd would have broken `op` into others, had it not been switched off."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
