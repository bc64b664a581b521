"""Straight-line Python functions, written out so that a call pays for no interpreter."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch

from gradgrad._torch.sizes import SIZE_FUNCTIONS, size_source


class Code(str):
    """An argument that is Python source already."""


class Source:
    def __init__(self, symbols: Mapping[sympy.Symbol, int]) -> None:
        self.symbols = dict(symbols)
        self.lines: list[str] = [f"[{', '.join(map(str, symbols))}] = sizes"]
        self._globals: dict[str, Any] = {"torch": torch, **SIZE_FUNCTIONS}

    def name_of(self, thing: Any) -> Code:
        name = f"g{id(thing):x}"
        self._globals[name] = thing
        return Code(name)

    def text(self, argument: Any) -> Code:
        """Source that evaluates to `argument`, with its symbolic sizes worked out."""
        if isinstance(argument, Code):
            return argument
        if isinstance(argument, sympy.Basic):
            return Code(size_source(argument))
        if isinstance(argument, list | tuple):
            items = "".join(f"{self.text(item)}, " for item in argument)
            return Code(f"[{items}]" if isinstance(argument, list) else f"({items})")
        if argument is None or type(argument) in (int, bool):
            return Code(argument)
        return self.name_of(argument)

    def call(self, op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Code:
        named = [f"{name}={self.text(item)}" for name, item in kwargs.items()]
        return Code(f"{self.name_of(op)}({', '.join([*map(self.text, args), *named])})")

    def function(self, parameters: str, more: Mapping[str, Any] = {}) -> Callable[..., Any]:
        """The lines as a function, with `more` globals. The first line reads `sizes`."""
        body = "".join(f"    {line}\n" for line in self.lines)
        self._globals.update(more)
        exec(compile(f"def run({parameters}):\n{body}", "<frozen gradgrad>", "exec"), self._globals)
        return self._globals.pop("run")
