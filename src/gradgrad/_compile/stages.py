"""A traced stage made into a program, which is checked against eager mode on its first run."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter
from typing import Any

import sympy
import torch
from torch import Tensor

from gradgrad._autodiff.reverse import pull_back
from gradgrad._backend.program import Fresh, Program
from gradgrad._backend.source import Source
from gradgrad._compile.checking import Results, difference
from gradgrad._compile.replays import Replay, pullback_of, replaying
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.walk import leaves_below
from gradgrad._ir.graph import Graph, is_random
from gradgrad._ir.location import user_location
from gradgrad._record.counts import counts
from gradgrad._torch.tracing import autocast_is_on, is_view, storage_id, without_autocast
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.stages import TracedStage

Build = Callable[[Graph], Program]

# If its operators write more than this, eager mode may need memory that only the program saves.
_MOST_CHECKED_BYTES = 2 << 30
_TIMINGS, _TIMING_SECONDS = 3, 0.03


class _Clocks:
    """Seconds, for reports alone: spent on building programs, and saved by running them."""

    building = saved = 0.0

    @contextmanager
    def timing_a_build(self) -> Iterator[None]:
        before, start = self.building, perf_counter()
        try:
            yield
        finally:
            self.building = before + perf_counter() - start


CLOCKS = _Clocks()


class WrongProgram(Exception):
    """The check has found this program to differ from eager mode. It must not be run."""


class CompiledStage:
    """A stage, ready to run. Its results are the stage's, and then any gradients.

    `replay` computes the stage in eager mode. With `fits_eagerly`, it is known to fit in memory.
    """

    def __init__(
        self,
        stage: TracedStage,
        build: Build,
        symbols: dict[Any, int],
        replay: Replay,
        fits_eagerly: bool,
    ) -> None:
        if any(is_random(node) for node in stage.effects):
            raise Untraceable("draws at random in a backward pass")
        self.stage, self._build, self._symbols, self.replay = stage, build, symbols, replay
        self.attached = [
            i for i, y in enumerate(stage.outputs) if y is not None and y.requires_grad
        ]
        self.sources = [i for i, x in enumerate(stage.inputs) if x is not None and x.requires_grad]
        # For each attached output, the sources that autograd's own graph would lead to from it.
        inputs, outputs = (
            [tensors[i] for i in places]
            for tensors, places in ((stage.inputs, self.sources), (stage.outputs, self.attached))
        )
        self.reach = leaves_below(outputs, inputs)
        self.whole = [*range(len(outputs))], sorted(frozenset().union(*self.reach))
        self.where = user_location()
        self.count = len(stage.results)
        self.fused: list[int] | None = None  # The sources whose gradients it computes at once.
        self.loss = 0  # Those are of this one of the attached outputs.
        self.linear = False  # Whether they may be scaled, to serve for any seed.
        self.fault: Untraceable | None = None  # What the check has found.
        self.is_unchecked = False  # Whether the check was left out.
        self._fits_eagerly, self._has_run, self._eager_seconds = fits_eagerly, False, 0.0
        self._gradients: TracedStage | None = None
        self._derivatives: dict[Any, tuple[CompiledStage, list[int]] | None] = {}

    def fuse(self, output: int, *, linear: bool) -> None:
        """Compute the gradients of `output`, a scalar, along with it."""
        self._gradients, reached = self.stage.derivative(
            [output], self.sources, again=False, unit=True
        )
        if any(is_random(node) for node in self._gradients.effects):
            raise Untraceable("draws at random in a backward pass")
        self.fused, self.linear = [self.sources.index(i) for i in reached], linear
        self.loss = self.attached.index(output)

    @cached_property
    def graph(self) -> Graph:
        results, more = self.stage.results, self._gradients
        with exclusively():
            graph = self.stage.graph(
                results + (more.results if more else []), more.effects if more else ()
            )
        graph.sizes = self._symbols
        return graph

    @cached_property
    def program(self) -> Program:
        graph = self.graph
        self._constants = [storage_id(tensor) for tensor in graph.constants.values()]
        self._row_major = [value.order is None for value in graph.outputs]
        with exclusively():
            return self._build(graph)

    def run(
        self, inputs: list[Tensor], sizes: tuple[int, ...], numbers: Sequence[Any]
    ) -> list[Tensor]:
        """The results, each in memory of its own. Grad mode must be off."""
        if not self._has_run:
            return self._first_run(inputs, sizes, numbers)
        start = perf_counter()
        results = self._results(inputs, sizes)
        CLOCKS.saved += self._eager_seconds and self._eager_seconds - (perf_counter() - start)
        return results

    def _results(self, inputs: list[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        if autocast_is_on():
            with without_autocast():
                return self._results(inputs, sizes)
        results = self.program(inputs, sizes)
        if type(results) is Fresh:
            return results
        results = list(results)
        taken = {*map(storage_id, inputs), *self._constants}
        for index, result in enumerate(results):
            memory = storage_id(result)
            if memory in taken:
                results[index] = result.detach().clone()
            elif not result.is_contiguous() and (self._row_major[index] or 0 in result.stride()):
                results[index] = result.contiguous()
            elif is_view(result):
                results[index] = result.detach()
            taken.add(memory)
        return results

    def _first_run(
        self, inputs: list[Tensor], sizes: tuple[int, ...], numbers: Sequence[Any]
    ) -> list[Tensor]:
        if self.fault is not None:
            raise WrongProgram
        with CLOCKS.timing_a_build():
            results = self._results(inputs, sizes)
            written = sympy.sympify(0 if self._fits_eagerly else counts(self.graph.nodes)[1])
            written = written.xreplace(dict(zip(self._symbols, sizes, strict=True)))
            self.is_unchecked = bool(sympy.sympify(written > _MOST_CHECKED_BYTES) is sympy.true)
            how = None if self.is_unchecked else self._difference(results, inputs, numbers)
        if how is None:
            self._has_run = True
            return results
        what = f"was given a program that differs from eager mode ({how})"
        self.fault = Untraceable(what, "Please report this as a bug of gradgrad's.", self.where)
        warnings.warn(
            f"gradgrad has dropped the program that it compiled at {self.where}, since it differs "
            f"from eager mode: {how}. That work runs eagerly, so your results are right. Please "
            "report this, with the output of GRADGRAD_DUMP=all.",
            RuntimeWarning,
            stacklevel=2,
        )
        raise WrongProgram

    def _difference(
        self, results: list[Tensor], inputs: list[Tensor], numbers: Sequence[Any]
    ) -> str | None:
        def evaluate(given: list[Tensor]) -> Results:
            start = perf_counter()
            given = [x.detach().requires_grad_(i in moving) for i, x in enumerate(given)]
            outputs: list[Any] = self.replay(given, numbers)
            if self.fused is not None:
                loss, targets = outputs[self.attached[self.loss]], [given[i] for i in self.sources]
                outputs += pull_back([loss], targets, [torch.ones_like(loss)], attach=False)
            times.append(perf_counter() - start)
            return [None if y is None else y.detach() for y in outputs]

        times: list[float] = []
        moving, found = set(self.sources), [*results[: self.count]]
        if self.fused is not None:
            gradients = dict(zip(self.fused, results[self.count :], strict=True))
            found += map(gradients.get, range(len(self.sources)))  # type: ignore[arg-type]
        dtypes = {value.dtype for node in self.graph.nodes for value in node.results if value}
        with replaying():
            given = [x.clone() if x.is_inference() else x.detach() for x in inputs]
            how = difference(found, evaluate, given, torch.float32 in dtypes)
            # The first call of a kernel is slow, which would flatter the report.
            while len(times) < _TIMINGS and sum(times) < _TIMING_SECONDS:
                evaluate(given)
        self._eager_seconds = min(times)
        return how

    def derivative(
        self, seeded: tuple[int, ...], again: bool
    ) -> "tuple[CompiledStage, list[int]] | None":
        """The stage that pulls back seeds for the outputs `seeded`, and the sources it reaches."""
        if (seeded, again) not in self._derivatives:
            with CLOCKS.timing_a_build(), exclusively():
                try:
                    traced, reached = self.stage.derivative(seeded, self.sources, again=again)
                    replay = pullback_of(self.replay, seeded, reached)
                    stage = CompiledStage(
                        traced, self._build, self._symbols, replay, self._fits_eagerly
                    )
                    made = stage, [self.sources.index(i) for i in reached]
                except Exception:  # Eager mode has the derivative, or the error for its lack.
                    made = None
                self._derivatives[seeded, again] = made
        return self._derivatives[seeded, again]

    @cached_property
    def sizes_fit(self) -> Callable[..., bool]:
        """A derivative may be traced after its function, and assume more about sizes."""
        sizes, source = self.stage.tracer.shapes.sizes, Source(self._symbols)
        conditions = [
            c for c in sizes.conditions() if getattr(c, "free_symbols", set()) <= {*self._symbols}
        ]
        pinned = [f"{s} == {source.text(sizes.resolved(s))}" for s in self._symbols]
        source.lines.append(
            f"return {' and '.join(['True', *map(source.text, conditions), *pinned])}"
        )
        return source.function("sizes")
