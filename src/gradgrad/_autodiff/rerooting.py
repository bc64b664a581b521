"""The refusal of a function that cuts its argument off and differentiates a new leaf instead."""

import weakref
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from gradgrad._effects.calls import DIFFERENTIATES, detached_by, is_users_call, name_of, values_read
from gradgrad._effects.walk import leaf_of, nodes_below, upstream
from gradgrad._ir.location import Location, user_location
from gradgrad._torch.dispatch import operands
from gradgrad._torch.functorch import inside_custom_function, shares_memory
from gradgrad._torch.pytree import tensors_in
from gradgrad.errors import DerivativeError

Result = TypeVar("Result")

_SETS_FLAG = frozenset({Tensor.requires_grad_, Tensor.requires_grad.__set__})  # type: ignore[attr-defined]


class RefuseRerooting(TorchFunctionMode):
    """Inside this block, the user's code may not make a new leaf of what depends on `arguments`.

    The arguments require grad. Only the user's own cuts count: `stop_gradient` says that a
    constant is meant, and the `forward` of a custom Function answers for its own derivative.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._roots: set[Node] = set()
        self._leaves: list[Tensor] = []
        self._innocent: dict[int, Tensor] = {}
        for x in arguments:
            self.watch(x)
        # From a tensor that was cut off, or computed from one, to the tensor before the cut.
        self._cut: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        # Inside `run`: the new leaves, which are refused unless only backward hooks use them.
        self._suspects: list[tuple[Tensor, Location]] | None = None
        self._hooked: set[Node] = set()

    def run(self, call: Callable[[], Result]) -> Result:
        """`call()` inside this block, where an equilibrium layer may make a leaf for its hook."""
        self._suspects = []
        try:
            with self:
                result = call()
        finally:
            # This outranks a later error, such as `torch.func`'s own against making a leaf.
            if self._suspects and not self._hooked:
                raise _refusal(self._suspects[0][1])
        self._refuse_reaching(result)
        return result

    def watch(self, argument: Tensor) -> None:
        if argument.grad_fn is None:
            self._leaves.append(argument)
            self._innocent[id(argument)] = argument
        else:
            self._roots.add(argument.grad_fn)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._suspects and func in DIFFERENTIATES:
            self._refuse_reaching(args[0])
        name, x = name_of(func), args[0] if args and isinstance(args[0], Tensor) else None
        if x is not None and self._suspects and func is Tensor.register_hook and x.grad_fn:
            self._hooked.add(x.grad_fn)
            return func(x, _standing_in(args[1], self._reached(x, through_hooks=True)))
        if x is not None and func in _SETS_FLAG and _turns_on(args, kwargs):
            if x.requires_grad:
                # PyTorch refuses `x.requires_grad = True` on what is not a leaf, even if it holds.
                return x if func is Tensor.requires_grad_ else None
            if is_users_call() and not inside_custom_function():
                self._refuse(self._origin(x), x)
            self._innocent[id(x)] = x
        origin = self._follow(x, values_read(name, args, kwargs)) if self._cut else None
        detached = detached_by(name, args, kwargs)
        if detached is not None or not torch.is_grad_enabled():
            cut = next((y for y in values_read(name, args, kwargs) if y.requires_grad), None)
            if cut is not None and is_users_call() and not inside_custom_function():
                origin = cut.clone() if name == "detach_" else cut  # That call erases its history.
        result = func(*args, **kwargs)
        if origin is not None and func not in DIFFERENTIATES:
            for y in operands([x if name == "__setitem__" else result]):
                if detached is not None and y.requires_grad:
                    self._refuse(origin, y)
                if not y.requires_grad and (y.is_floating_point() or y.is_complex()):
                    self._cut[id(y)] = weakref.ref(y), origin
        return result

    def _follow(self, x: Tensor | None, read: Sequence[Tensor]) -> Tensor | None:
        """The origin of the first of `read` that was cut off. `x` is the call's first argument."""
        if x is not None and x.requires_grad and x.is_leaf and id(x) not in self._innocent:
            # No mode sees `Variable(x.data, requires_grad=True)` or `nn.Parameter(x.detach())`.
            self._innocent[id(x)] = x
            for _, origin in list(self._cut.values()):
                if origin is not x and shares_memory(x, origin):
                    self._refuse(origin, x)
        return next((origin for origin in map(self._origin, read) if origin is not None), None)

    def _origin(self, x: Tensor) -> Tensor | None:
        cut = self._cut.get(id(x))
        return cut[1] if cut is not None and cut[0]() is x and not x.requires_grad else None

    def _refuse(self, origin: Tensor | None, leaf: Tensor) -> None:
        if origin is not None and self._depends_on_arguments(origin):
            if self._suspects is None:
                raise _refusal(user_location())
            self._suspects.append((leaf, user_location()))

    def _refuse_reaching(self, outputs: Any) -> None:
        if self._suspects and (location := self._reached(outputs)):
            raise _refusal(location)

    def _reached(self, outputs: Any, *, through_hooks: bool = False) -> Location | None:
        """Where a new leaf was made that `outputs` depend on with no hook in between.

        With `through_hooks`, a hook on `outputs` themselves does not count.
        """
        tensors = tensors_in(outputs)
        last = {y.grad_fn for y in tensors if y.grad_fn is not None}
        nodes = upstream(last, self._hooked - last if through_hooks else self._hooked)
        leaves = {id(leaf_of(parent)) for _, edges in nodes for parent, _ in edges}
        leaves.update(map(id, tensors))
        return next((place for leaf, place in self._suspects or () if id(leaf) in leaves), None)

    def _depends_on_arguments(self, x: Tensor) -> bool:
        leaves = set(map(id, self._leaves))
        nodes = nodes_below([x.grad_fn])
        return (x.grad_fn is None and id(x) in leaves) or any(
            node in self._roots or id(leaf_of(node)) in leaves for node in nodes
        )


def _refusal(location: Location) -> DerivativeError:
    return DerivativeError(
        f"{location} re-roots the argument that is being differentiated: it detaches it and makes "
        "a new leaf, which hides the derivative from the caller. Remove "
        "`.detach().requires_grad_()`, since the argument already requires grad, or take the inner "
        "derivative with `gg.grad`. If a constant is meant, use `gg.stop_gradient` in place of "
        "`.detach()`."
    )


def _standing_in(hook: Callable[[Tensor], Any], leaf: Location | None) -> Callable[[Tensor], Any]:
    """`hook`, which has to supply the derivative that a new leaf beneath it hides."""
    if leaf is None:
        return hook

    # The wrapper takes the hook's module, which tells whether it has a guard already.
    @wraps(hook, updated=())
    def checked(gradient: Tensor) -> Any:
        if (result := hook(gradient)) is None or result is gradient:
            raise _refusal(leaf)
        return result

    return checked


def _turns_on(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return args[1] if args[1:] else kwargs.get("requires_grad", True)
