"""The four functions that all of `torch.func`'s transforms are made of."""

from collections.abc import Callable
from typing import Any

from torch._functorch import apis, eager_transforms, vmap
from torch.utils._pytree import tree_unflatten

# The module in which each is looked up as it is called, and its name there.
PLACES = {
    "grad": (eager_transforms, "grad_and_value_impl"),
    "vjp": (eager_transforms, "_vjp_with_argnums"),
    "jvp": (eager_transforms, "_jvp_with_argnums"),
    "vmap": (apis, "vmap_impl"),
}
_FOUND: list[Any] = [getattr(owner, name, None) for owner, name in PLACES.values()]
GRAD, VJP, JVP, VMAP = _FOUND


def batched_leaves(
    f: Any, in_dims: Any, args: tuple[Any, ...]
) -> tuple[list[int | None], list[Any], Callable[[list[Any]], Any]]:
    """The mapped axis of each leaf of `args`, the leaves, and how to rebuild `args` from them."""
    _, axes, leaves, spec = vmap._process_batched_inputs(in_dims, args, f)
    return axes, leaves, lambda others: tree_unflatten(others, spec)
