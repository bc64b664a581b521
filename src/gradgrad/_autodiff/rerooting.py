"""The refusal of a function that cuts its argument off and differentiates a new leaf instead."""

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from gradgrad._ir.location import is_user_file, user_location
from gradgrad._torch.functorch import inside_custom_function, shares_memory
from gradgrad.errors import DerivativeError

_CUTS = frozenset({Tensor.detach, torch.detach, Tensor.data.__get__, torch.tensor})  # type: ignore[attr-defined]
_SETS_FLAG = frozenset({Tensor.requires_grad_, Tensor.requires_grad.__set__})  # type: ignore[attr-defined]
_RELAYS = frozenset({"__torch_function__", "handle_torch_function"})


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
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        x = args[0]
        if func in _SETS_FLAG and (args[1] if args[1:] else kwargs.get("requires_grad", True)):
            if x.requires_grad:
                # PyTorch refuses `x.requires_grad = True` on what is not a leaf, even if it holds.
                return x if func is Tensor.requires_grad_ else None
            if _called_by_user():
                self._refuse(self._origin(x))
            self._innocent[id(x)] = x
        origin = self._follow(func, args) if self._cut else None
        if (func in _CUTS or not torch.is_grad_enabled()) and x.requires_grad and _called_by_user():
            origin = x
        result = func(*args, **kwargs)
        if origin is not None and isinstance(result, Tensor) and _reads_values(func):
            if func is torch.tensor and result.requires_grad:
                self._refuse(origin)
            if not result.requires_grad:
                self._cut[id(result)] = weakref.ref(result), origin
        return result

    def _follow(self, func: Callable[..., Any], args: tuple[Any, ...]) -> Tensor | None:
        """The origin of the first argument that was cut off, if `func` passes its values on."""
        x = args[0]
        if x.requires_grad and x.is_leaf and id(x) not in self._innocent:
            # No mode sees `Variable(x.data, requires_grad=True)` or `nn.Parameter(x.detach())`.
            self._innocent[id(x)] = x
            for _, origin in list(self._cut.values()):
                if origin is not x and shares_memory(x, origin):
                    self._refuse(origin)
        sources = args[:1] if _takes_form_from_second(func) else args
        origins = (self._origin(x) for x in sources if isinstance(x, Tensor))
        return next((origin for origin in origins if origin is not None), None)

    def _origin(self, x: Tensor) -> Tensor | None:
        cut = self._cut.get(id(x))
        return cut[1] if cut is not None and cut[0]() is x and not x.requires_grad else None

    def _refuse(self, origin: Tensor | None) -> None:
        if origin is not None and self._depends_on_arguments(origin):
            raise DerivativeError(
                f"{user_location()} re-roots the argument that is being differentiated: it "
                "detaches it and makes a new leaf, which hides the derivative from the caller. "
                "Remove `.detach().requires_grad_()`, since the argument already requires grad, or "
                "take the inner derivative with `gg.grad`. If a constant is meant, use "
                "`gg.stop_gradient` in place of `.detach()`."
            )

    def _depends_on_arguments(self, x: Tensor) -> bool:
        if x.grad_fn is None:
            return any(x is leaf for leaf in self._leaves)
        seen: set[Node] = {x.grad_fn}
        waiting = [x.grad_fn]
        while waiting:
            node = waiting.pop()
            if node in self._roots or any(
                getattr(node, "variable", None) is leaf for leaf in self._leaves
            ):
                return True
            parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= parents
            waiting += parents
        return False


def _reads_values(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return not name.endswith("_like") and not name.startswith("new")


def _takes_form_from_second(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "to" or name.endswith("_as")


def _called_by_user() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in _RELAYS:
        frame = frame.f_back
    return (
        frame is not None
        and is_user_file(frame.f_code.co_filename)
        and not inside_custom_function()
    )
