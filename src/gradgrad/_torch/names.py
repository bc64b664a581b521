"""Looking up private names that a release of PyTorch may lack."""

from importlib import import_module
from typing import Any

import torch

from gradgrad.errors import DerivativeError


def private(module: str, name: str, otherwise: Any = None) -> Any:
    """`name` in `module`, or else `otherwise`.

    Without `otherwise`, a missing name gives a function that raises. As the key of a twin it is
    harmless: a PyTorch that lacks an operator never calls it.
    """
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        if otherwise is not None:
            return otherwise

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise DerivativeError(
            f"PyTorch {torch.__version__} lacks {module}.{name}. Upgrade gradgrad."
        )

    return missing


class Private:
    """A private module, whose attributes are looked up by `private`."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = private(self._module, name)
        return found
