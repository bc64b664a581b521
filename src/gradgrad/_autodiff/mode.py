"""`higher_order()`: the mode that swaps operators for their twins.

The function mode entered last sees a call first. So `with other_mode, higher_order():` shows
`other_mode` what the twins are made of, and never the operators that they replace.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

from gradgrad._autodiff.blocks import Block
from gradgrad._autodiff.composites import hides_twins, opened
from gradgrad._autodiff.graph_errors import ErrorTranslation
from gradgrad._autodiff.patches import patched
from gradgrad._autodiff.registry import ADAPTED, ALWAYS, BY_ATEN_NAME, FORWARD_ONLY, KINKED, TWINS
from gradgrad._autodiff.reverse import is_pushing_forward
from gradgrad._autodiff.roots import SQUARES, age_roots, follow, may_meet_a_root
from gradgrad._autodiff.roots import thread as _following
from gradgrad._autodiff.scope import one_block, scope
from gradgrad._torch.capture import (
    are_graph_values,
    constant_to_dynamo,
    is_jit_tracing,
    only_inlined_by_dynamo,
)
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import (
    ATEN_TYPES,
    aten_name,
    carries_tangents,
    function_mode_count,
    function_modes,
    in_dispatch_mode,
    in_forward_mode,
    without_innermost_mode,
)


class _Expanding(threading.local):
    """The twins that are running. Inside one, its operator's name means PyTorch's own."""

    def __init__(self) -> None:
        self.bodies: set[int] = set()


_expanding = _Expanding()
_MAY_HIDE_TWINS = ATEN_TYPES | {FunctionType}


class TwinMode(TorchFunctionMode):
    @only_inlined_by_dynamo
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            place = _place_in_graph(func) if are_graph_values((*args, *kwargs.values())) else None
            return func(*args, **kwargs) if place is None else _in_graph(place, *args, **kwargs)
        if func in SQUARES or (_following.roots and may_meet_a_root(func, args, kwargs)):
            if not _is_captured(types):
                return follow(self._call, func, args, kwargs)
        elif func not in TWINS and type(func) not in _MAY_HIDE_TWINS:
            return func(*args, **kwargs)
        return func(*args, **kwargs) if _is_captured(types) else self._call(func, args, kwargs)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = func
        if type(func) in ATEN_TYPES and func not in TWINS:
            op = BY_ATEN_NAME.get(aten_name(func) or "", func)
        result = NotImplemented
        if op in TWINS and _needs_twin(op, args, kwargs):
            with self:
                result = expand(TWINS[op], args, kwargs)
        if result is NotImplemented and type(func) is FunctionType and hides_twins(func):
            with self:
                result = expand(opened(func), args, kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result


def _is_captured(types: Any) -> bool:
    """Whether a tool is writing the call down to be stored, and is owed the operator itself.

    Inside a transform or one of gradgrad's operators, it stores a derivative, which needs twins.
    """
    if is_jit_tracing() or is_exporting():
        return scope.call is None and not (transforms_active() or in_forward_mode())
    return Proxy in types


# Dynamo cannot trace the twins' Python. So it writes one call of `_in_graph` into its graph, and
# the twin is chosen when that runs, or when the back end traces it.
_called_in_graphs: list[Any] = []


@constant_to_dynamo
def _place_in_graph(func: Any) -> int | None:
    op = BY_ATEN_NAME.get(aten_name(func) or "", func)
    if not (func in TWINS or op in TWINS or (type(func) is FunctionType and hides_twins(func))):
        return None
    torch.compiler.allow_in_graph(_in_graph)
    if func not in _called_in_graphs:
        _called_in_graphs.append(func)
    return _called_in_graphs.index(func)


def _in_graph(place: int, /, *args: Any, **kwargs: Any) -> Any:
    with higher_order():
        return _called_in_graphs[place](*args, **kwargs)


def expand(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a twin, unless the call comes from inside that twin or writes to `out=`."""
    running = _expanding.bodies
    if id(body) in running:
        return NotImplemented
    if "out" in kwargs:
        if kwargs["out"] is not None:
            return NotImplemented
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    try:
        running.add(id(body))
        return body(*args, **kwargs)
    finally:
        running.discard(id(body))


def is_expanding(body: Callable[..., Any]) -> bool:
    return id(body) in _expanding.bodies


def _needs_twin(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op in ADAPTED:
        return transforms_active()
    if op in FORWARD_ONLY:
        return carries_tangents() or (op in KINKED and is_pushing_forward())
    return op in ALWAYS or may_be_differentiated((*args, *kwargs.values()))


def may_be_differentiated(arguments: Iterable[Any], *, in_twin: bool = False) -> bool:
    if torch.is_grad_enabled() and _any_requires_grad(arguments):
        return True
    # Another mode may follow tensors that do not require grad. A twin runs with this mode on.
    watched = function_mode_count() > in_twin or in_dispatch_mode()
    return watched or in_forward_mode() or transforms_active()


def _any_requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                return True
        elif isinstance(value, (list, tuple)) and _any_requires_grad(value):
            return True
    return False


def is_active() -> bool:
    """Whether a call made here would meet the twins."""
    return any(isinstance(mode, TwinMode) for mode in function_modes())


class _HigherOrder(Block):
    @contextmanager
    def _block(self) -> Iterator[None]:
        modes = function_modes()
        with ErrorTranslation():
            if modes and isinstance(modes[-1], TwinMode):
                yield
            else:
                with one_block(), patched(), TwinMode():
                    yield
                if not scope.blocks:
                    age_roots()


def higher_order() -> Block:
    """Inside this block or decorated function, derivatives of every order are right.

    Blocks nest, and `backward()` may be called after the block has ended.
    """
    return _HigherOrder()


@contextmanager
def higher_order_as(mode: TwinMode, more_patches: AbstractContextManager[Any]) -> Iterator[None]:
    """The same, for a mode that does more. Its patches wrap those of the twins."""
    with ErrorTranslation(), one_block(), patched(), more_patches, mode:
        yield


def without_twins() -> AbstractContextManager[Any]:
    """Spares calls that need no twin the cost of the mode, if it is the first to see them."""
    modes = function_modes()
    return without_innermost_mode() if modes and is_twin_mode(modes[-1]) else nullcontext()


def is_twin_mode(mode: TorchFunctionMode) -> bool:
    return isinstance(mode, TwinMode)
