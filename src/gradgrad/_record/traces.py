"""A recording, run on stand-ins. The numbers that have been seen to change stay free."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import sympy
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.roots import with_its_own_roots
from gradgrad._autodiff.scope import eagerly, one_call
from gradgrad._backend.source import Source
from gradgrad._record.recording import Structure
from gradgrad._record.variants import Match
from gradgrad._torch.placeholders import clean_slate
from gradgrad._torch.symbolic import expression
from gradgrad._torch.tracing import traceable
from gradgrad._trace.calls import CallMode
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.tracer import Tracer


class Trace:
    """Stand-ins for the inputs and numbers of `structure`.

    Numbers with the same label share a symbolic size, and those labelled `None` are constants.
    """

    def __init__(self, structure: Structure, numbers: Sequence[Any], labels: Sequence[Any]) -> None:
        tracer = self.tracer = Tracer()
        self.numbers: list[Any] = list(numbers)
        self.lifted: list[int] = []  # The numbers that are inputs, after the structure's own.
        self.symbols: dict[Any, int] = {}
        sizes: dict[Any, Any] = {}
        for position, (label, value) in enumerate(zip(labels, numbers, strict=True)):
            if label is not None and (scalar := structure.scalars[position]) is not None:
                self.numbers[position] = tracer.placeholder((), *scalar)
                self.lifted.append(position)
            elif label is not None and type(value) is int and abs(value) > 1:
                if label not in sizes:
                    sizes[label] = tracer.shapes.sizes.new(abs(value))
                self.numbers[position] = sizes[label] if value > 0 else -sizes[label]
        self._sizes = {p: expression(n) for p, n in enumerate(self.numbers) if p not in self.lifted}
        self.inputs: list[Tensor] = []
        rest = iter(self.numbers)
        for form in structure.forms:
            shape = [next(rest) for _ in form.axes]
            tensor = tracer.placeholder(shape, form.dtype, form.device, form.strides(shape))
            self.inputs.append(tensor.requires_grad_(form.requires_grad))

    @contextmanager
    def running(self) -> Iterator[None]:
        tracer = self.tracer
        with (
            clean_slate(),
            eagerly(),
            one_call(alone=True),
            traceable(),
            tracer,
            CallMode(tracer),
            with_its_own_roots(),
            higher_order(),
        ):
            yield
        if tracer.refusals:
            raise tracer.refusals[0].copy()
        if tracer.captured:
            raise Untraceable("reads a tensor that it was not given")

    def match(self, ignored: Sequence[int] = ()) -> Match:
        """The test of a call's numbers. Those at `ignored` may be anything."""
        sizes, source = self.tracer.shapes.sizes, Source({})
        self.symbols.update((s, n) for s, n in sizes.symbols.items() if sizes.resolved(s) == s)
        defined: dict[sympy.Symbol, str] = {}
        fixed, tests = {}, []
        for position, size in self._sizes.items():
            if isinstance(size, sympy.Basic):
                for symbol in size.free_symbols & self.symbols.keys():
                    defined.setdefault(symbol, f"{'-' * (size != symbol)}numbers[{position}]")
                size = sizes.resolved(size)
            if isinstance(size, sympy.Basic):
                tests.append(f"numbers[{position}] == {source.text(size)}")
            elif position not in ignored:
                fixed[position] = size
        if fixed:
            getter = itemgetter(*fixed)
            tests.insert(0, f"{source.name_of(getter)}(numbers) == {source.name_of(getter(fixed))}")
        tests = [*(f"{symbol} > 1" for symbol in self.symbols), *tests]
        for condition in sizes.conditions():
            if getattr(condition, "free_symbols", set()) <= self.symbols.keys():
                tests.append(source.text(condition))
        source.lines = [f"{symbol} = {spelled}" for symbol, spelled in defined.items()]
        free = source.text(tuple(self.symbols))
        source.lines.append(f"return {free} if {' and '.join(tests) or True} else None")
        return source.function("numbers")
