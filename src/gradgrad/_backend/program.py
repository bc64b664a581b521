"""What a back end gives."""

from collections.abc import Sequence
from textwrap import indent
from typing import Protocol

import torch


class BadIndex(IndexError):
    """A program on a GPU met an index that is out of range, and the GPU is still usable.

    PyTorch's own kernel would assert on the device, after which the process cannot use it.
    """


class Fresh(list[torch.Tensor]):
    """Results that a caller need not check: each is new, no view, and laid out as traced."""

    __slots__ = ()


class Program(Protocol):
    """A graph, ready to run. Call it with autograd and autocast off; it changes no input."""

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        """Run on `inputs`, given the values of `Graph.sizes`."""

    def explain(self, sizes: tuple[int, ...]) -> str:
        """An account of the plan for these sizes."""


class Headed:
    """`program`, with a line to explain it."""

    def __init__(self, heading: str, program: Program) -> None:
        self._heading, self._program = heading, program

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        return self._program(inputs, sizes)

    def explain(self, sizes: tuple[int, ...]) -> str:
        return f"{self._heading}:\n{indent(self._program.explain(sizes), '  ')}"
