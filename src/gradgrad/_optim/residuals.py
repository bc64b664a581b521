"""Runs the user's function once, and picks the fastest way that reproduces what it did."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import pull_back
from gradgrad._effects.walk import nodes_below
from gradgrad._optim.compiled import Backward, Compiled, Programs
from gradgrad._optim.linearisation import Eager, Linearisation, evaluate, flat
from gradgrad._optim.programs import structure
from gradgrad._optim.tracer import ResidualTracer
from gradgrad._optim.weights import Weights
from gradgrad._torch.engine import function_class
from gradgrad._torch.interception import without_function_modes
from gradgrad._trace.tracer import Tracer

_KEPT_PROGRAMS = 8
_CALLS_FOR_EACH_TABLE = 200
_MOST_PASSES_TO_CHECK = 64


class _Cache(threading.local):
    def __init__(self) -> None:
        self.programs: OrderedDict[Any, Programs] = OrderedDict()  # By their graph's structure.
        self._calls = 0
        self._parent: Tracer | None = None

    def parent(self) -> Tracer:
        """A tracer whose table of shapes grows with each new size, so it is renewed at times."""
        if self._parent is None or not self._calls % _CALLS_FOR_EACH_TABLE:
            self._parent = Tracer()
        self._calls += 1
        return self._parent

    def keep(self, key: Any, programs: Programs) -> None:
        self.programs[key] = programs
        self.programs.move_to_end(key)
        if len(self.programs) > _KEPT_PROGRAMS:
            self.programs.popitem(last=False)


_cache = _Cache()


class Residuals:
    """The user's function, for as long as nothing but the weights changes."""

    def __init__(self, function: Callable[[], Any], weights: Weights) -> None:
        self._function, self._weights = function, weights
        self._replay: Compiled | None = None
        self._first_key: Any = None
        self._is_traceable = True

    @property
    def replays(self) -> bool:
        """Whether programs stand in for the function."""
        return self._replay is not None

    def called(self) -> list[Tensor]:
        """The flat residuals, from the function itself."""
        return flat(evaluate(self._function))

    def values(self) -> list[Tensor]:
        return self.called() if self._replay is None else self._replay.evaluate()

    def linearised(self) -> Linearisation:
        """The residuals and their Jacobian at the weights that the parameters hold."""
        if self._replay is not None:
            self._replay.values = self._replay.evaluate()
            return self._replay
        if not self._is_traceable:
            return Eager(self._function, evaluate(self._function), self._weights)
        tracer = ResidualTracer(self._weights.parameters, _cache.parent())
        outputs = None
        # `Subclass(tensor)` fails under any dispatch mode. An error of the user's comes again.
        with suppress(RuntimeError), tracer.following():
            outputs = evaluate(self._function)
        if outputs is None:
            self._is_traceable = False
            return self.linearised()
        compiled, is_opaque = None, _has_custom_backward(outputs)
        # Whatever fails here is done again by autograd, which raises if the fault is the user's.
        with suppress(Exception):
            compiled = tracer.is_complete and self._compile(tracer, outputs, is_opaque=is_opaque)
        if not compiled:
            self._is_traceable = False
            return Eager(self._function, outputs, self._weights)
        # Python that has seen a value may do something else at other weights.
        if not (tracer.has_leaked or is_opaque):
            self._replay = compiled
        return compiled

    def _compile(
        self, tracer: ResidualTracer, outputs: list[Tensor], *, is_opaque: bool
    ) -> Compiled | None:
        weights, seeds = self._weights, _probes(outputs)
        results, backwards = list(outputs), list[Backward]()
        gradient = torch.zeros_like(weights.read())
        for index, (output, seed) in enumerate(zip(outputs, seeds, strict=True)):
            tracer.vary(seed)
            with tracer.following(), higher_order():
                found = pull_back([output], weights.parameters, [seed], attach=False)
            if output.numel() and (reached := [g for g in found if g is not None]):
                numbers = count(len(results))
                places = tuple(None if g is None else next(numbers) for g in found)
                backwards.append(Backward(index, len(backwards), places))
                results += reached
                gradient += weights.joined(found)
        with without_function_modes():
            traced = tracer.graph([seeds[backward.residual] for backward in backwards], results)
            if traced is None:
                return None
            graph, inputs = traced
            key = structure(graph), *backwards, *weights.sizes
            self._first_key = self._first_key or key
            # A graph that changes with the weights would be compiled for a single use.
            native = key == self._first_key
            known = _cache.programs.get(key) if native else None
            programs = known or Programs(
                graph, len(outputs), backwards, weights.sizes, compiled=native
            )
            compiled = Compiled(programs, inputs, weights, flat(outputs))
            if not _agrees(compiled, weights, seeds, gradient, thoroughly=is_opaque or not known):
                return None
            if native:
                _cache.keep(key, programs)
            return compiled


def _probes(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Seeds in general position, which leave the user's generator alone."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(y.shape, generator=generator, dtype=y.dtype, device="cpu").to(y.device)
        for y in outputs
    ]


def _agrees(
    compiled: Compiled, weights: Weights, seeds: list[Tensor], gradient: Tensor, *, thoroughly: bool
) -> bool:
    """Whether the programs give what the real evaluation did.

    They do not if an extension wrote to memory without an operator, or if a custom backward pass
    is not linear in its seed.
    """
    real = torch.cat(compiled.values)
    tolerance = max(weights.epsilon, *(torch.finfo(s.dtype).eps for s in seeds)) ** 0.5
    # Near a solution, residuals are small differences of terms of about this size.
    terms = gradient.norm() * weights.read().abs().max()
    if not (torch.cat(compiled.evaluate()) - real).norm() <= tolerance * (real.norm() + terms):
        return False
    if not thoroughly:
        return True
    seeds = [seed.flatten() for seed in seeds]
    if compiled.passes() > _MOST_PASSES_TO_CHECK:
        again = -compiled.pull([-seed for seed in seeds])
    else:
        again = torch.zeros_like(gradient)
        for index, entries, rows in compiled.blocks():
            again += seeds[index][entries].to(rows.dtype) @ rows
    return bool((again - gradient).norm() <= tolerance * gradient.norm())


def _has_custom_backward(outputs: Sequence[Tensor]) -> bool:
    """No mode sees what a custom `backward` reads through NumPy or in an extension."""
    kinds = map(function_class, nodes_below(output.grad_fn for output in outputs))
    return any(k and k.__module__.partition(".")[0] not in ("gradgrad", "torch") for k in kinds)
