"""A compiled module: another handle on the same parameters, buffers and attributes."""

from typing import Any

from torch import nn

from gradgrad._compile.function import CompiledFunction, Options
from gradgrad._torch.internals import MODULE_SHARED_METHODS, MODULE_SHARED_STATE


class CompiledModule(nn.Module):
    """Only its forward and backward hooks are its own. They run eagerly, around the trace."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        own = {k: v for k, v in vars(nn.Module()).items() if k not in MODULE_SHARED_STATE}
        vars(self).update(own, __wrapped__=module, _compiled=CompiledFunction(module, options))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """An account of how a call with these arguments runs."""
        return self._compiled.explain(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name in ("__class__", "forward"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.__wrapped__), "explain"})

    def __repr__(self) -> str:
        return f"gg.compile({self.__wrapped__!r})"


def _delegate(name: str) -> None:
    def method(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    method.__name__ = name
    setattr(CompiledModule, name, method)


for _name in MODULE_SHARED_METHODS:
    _delegate(_name)
