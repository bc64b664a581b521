"""Seeing inside PyTorch's functions that are written in Python.

`multi_head_attention_forward` and its kind hand the whole call to a function mode, which is then
off while their body runs. A copy of the function that skips this hand-over lets the mode stay on.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

from gradgrad._autodiff.registry import FORWARD_ONLY, TWINS, registry_version
from gradgrad._autodiff.reverse import is_pushing_forward
from gradgrad._torch.interception import in_forward_mode

_HAND_OVERS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _WithoutHandOver(dict[str, Any]):
    """A live view of a module's globals in which no argument has `__torch_function__`."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__(dict.fromkeys(_HAND_OVERS, lambda *_: False))
        # Python reads these two without calling `__missing__`.
        self.update(__builtins__=module["__builtins__"], __name__=module["__name__"])
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


@cache
def opened(function: FunctionType) -> Callable[..., Any]:
    """A copy of `function` that runs its body although a function mode is on."""
    copy = FunctionType(
        function.__code__,
        _WithoutHandOver(function.__globals__),
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def hides_twins(function: FunctionType) -> bool:
    """Whether the body of `function`, or of a helper beside it, names an operator with a twin."""
    return _hides_twins(function, in_forward_mode() or is_pushing_forward(), registry_version())


@lru_cache(maxsize=1024)
def _hides_twins(function: FunctionType, forward: bool, _version: int) -> bool:
    if not any(name in _HAND_OVERS for name in function.__code__.co_names):
        return False
    twinned = {
        getattr(op, "__name__", "").removeprefix("linalg_").removeprefix("special_")
        for op in TWINS
        if forward or op not in FORWARD_ONLY
    }
    pending, seen = [function], {function}
    while pending:
        names = pending.pop().__code__.co_names
        if not twinned.isdisjoint(names):
            return True
        for helper in map(function.__globals__.get, names):
            if not isinstance(helper, FunctionType):
                continue
            if helper.__module__ == function.__module__ and helper not in seen:
                seen.add(helper)
                pending.append(helper)
    return False
