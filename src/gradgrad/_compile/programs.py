"""Which program serves a recording."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradgrad._backend import backends
from gradgrad._compile.stages import CLOCKS, CompiledStage
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.walk import nodes_below
from gradgrad._ir.dump import dump
from gradgrad._record.printer import recording_text
from gradgrad._record.probes import refusal
from gradgrad._record.recording import Recording, Structure
from gradgrad._record.traces import Trace
from gradgrad._record.variants import Match, Variants
from gradgrad._record.work import Work
from gradgrad._rewrite.rewriting import HEAVIEST, rewritten
from gradgrad._torch.engine import function_class
from gradgrad._torch.placeholders import clean_slate
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.stages import TracedStage

# Each new trace frees the numbers that have changed, so only those that cannot be free use these.
_MOST_VARIANTS = 10
_KEPT_REQUESTS = 16
_WRONG_GUESSES = 8


class BackendChoice(NamedTuple):
    backend: str
    cuda_graphs: bool


class Request(NamedTuple):
    """What a program of some structure gives. `loss` is an output whose gradients it gives too."""

    outputs: tuple[int, ...]
    attach: bool
    loss: int | None
    target: BackendChoice
    twins: int  # The version of their registry.


class Built(NamedTuple):
    stage: CompiledStage
    lifted: list[int]  # The numbers that it takes as tensors, after the recording's inputs.
    account: str  # How its derivatives were rewritten, if they were.
    work: Work

    def lifted_numbers(self, recording: Recording) -> list[torch.Tensor]:
        scalars: Any = recording.structure.scalars
        return [
            torch.full((), recording.numbers[i], dtype=scalars[i][0], device=scalars[i][1])
            for i in self.lifted
        ]


class Usage:
    """What the user's code has done with recordings of one structure, and the programs for it."""

    def __init__(self) -> None:
        self.runs = 0
        self.forgone = 0.0  # What a program would have saved, since the last one was built.
        self.has_run_eagerly = False
        self.is_light = False  # Whether it is too small to say if a step counts as compiled.
        self.spent: dict[
            int, list[int]
        ] = {}  # For a loss, the values that its backward pass frees.
        self.families: dict[tuple[int, ...], Any] = {}  # How these results stand to one another.
        self.wanted: set[int] = set()  # Values that later work needs.
        self.loss: int | None = None  # The value from which a backward pass tends to follow.
        self._reads = 0  # Since the last backward pass.
        self._periods = (0, 0)  # The reads that each of the last two left unused.
        self.samples: Variants[Any] = Variants()
        self._missed: Counter[int] = Counter()
        self._programs: dict[Request, Variants[Built | Untraceable]] = {}

    def start_over(self) -> None:
        self.runs, self.forgone = 0, 0.0

    def went_back(self, loss: int, runs: int = 1) -> None:
        """A backward pass has gone through the value at `loss` of the last `runs` runs."""
        self._periods = self._periods[1], self._reads - runs
        self.loss, self._reads = loss, 0

    def guess(self) -> int | None:
        """The value whose gradients are worth computing with this read.

        A loop that validates after each step makes the same calls with no backward pass.
        """
        self._reads += 1
        period = self._periods[0] if len({*self._periods}) == 1 else 0
        if self._reads > period + _WRONG_GUESSES:
            self.loss = None
        return self.loss if self._reads > period else None

    def missed(self, position: int) -> None:
        """Later work has had to compute this value again. A rare log is not worth keeping."""
        self._missed[position] += 1
        if self._missed[position] * 4 >= self.runs:
            self.wanted.add(position)

    def find(
        self, request: Request, numbers: Sequence[Any]
    ) -> tuple[Built | Untraceable, tuple[int, ...]] | None:
        variants = self._programs.get(request)
        return variants and variants.find(numbers)  # type: ignore[return-value]

    def build(
        self, recording: Recording, request: Request
    ) -> tuple[Built | Untraceable, tuple[int, ...]]:
        structure, numbers = recording.structure, recording.numbers
        with CLOCKS.timing_a_build(), exclusively(), clean_slate():
            if (found := self.find(request, numbers)) is not None:
                return found
            if len(self._programs) >= _KEPT_REQUESTS and request not in self._programs:
                return Untraceable("reads other values from one step to the next"), ()
            variants = self._programs.setdefault(request, Variants())
            labels = self.samples.labels()
            if len(variants.made) >= _MOST_VARIANTS:
                return _keeps_changing(structure, labels), ()
            dump("recording", recording_text, structure, numbers, request.outputs)
            fixed = [
                label if scalar else None
                for label, scalar in zip(labels, structure.scalars, strict=True)
            ]
            # Some of PyTorch works only on plain numbers.
            for each in dict.fromkeys(map(tuple, (labels, fixed, [None] * len(labels)))):
                made, match = _traced(recording, request, each)
                if isinstance(made, Built):
                    break
            variants.add(match, made)
            return made, match(numbers) or ()


def usage_of(structure: Structure) -> Usage:
    if structure.usage is None:
        structure.usage = Usage()
    return structure.usage


def _traced(
    recording: Recording, request: Request, labels: Sequence[Any]
) -> tuple[Built | Untraceable, Match]:
    structure, numbers = recording.structure, recording.numbers
    cheaper = rewritten(structure, numbers, labels, request.outputs)
    trace, outputs, account = cheaper or (Trace(structure, numbers, labels), [], "")
    tracer, count = trace.tracer, len(structure.forms)
    lines = [slot.where for slot in recording.calls]
    try:
        if cheaper is None:
            if structure.weight > HEAVIEST:
                raise too_long(structure)
            with trace.running():
                outputs = structure.replay(trace.inputs, trace.numbers, request.outputs)
        inputs = [*trace.inputs, *(trace.numbers[position] for position in trace.lifted)]
        traced = TracedStage(
            tracer,
            [*inputs],
            [*map(tracer.value_of, inputs)],
            [y if request.attach else None for y in outputs],
            [*map(tracer.value_of, outputs)],
            tracer.effects[:],
        )
        build = partial(backends.build, **request.target._asdict())
        stage = CompiledStage(
            traced,
            build,
            trace.symbols,
            lambda x, n: structure.replay(x[:count], n, request.outputs, lines=lines),
            usage_of(structure).has_run_eagerly,
        )
        # Float16 gradients of a unit seed may underflow before a scaler's factor can lift them.
        values = (value for node in tracer.tape.nodes for value in node.results if value)
        if request.loss is not None and all(value.dtype is not torch.float16 for value in values):
            loss = request.outputs.index(request.loss)
            nodes = nodes_below([outputs[loss].grad_fn])
            stage.fuse(loss, linear=not any(map(_is_users_backward, nodes)))
        if tracer.shapes.sizes.assumes_about_data():
            raise Untraceable("combines tensors whose lengths depend on data in different ways")
    except Exception as error:
        return refusal(error), trace.match()
    return Built(stage, trace.lifted, account, recording.work()), trace.match()


def too_long(structure: Structure) -> Untraceable:
    cure = "Write a long loop with gg.scan."
    return Untraceable(f"takes {structure.weight} operators in one step", cure)


def _is_users_backward(node: Any) -> bool:
    """A backward pass that a user wrote need not be linear: it may clip, or take a sign."""
    written = getattr(function_class(node), "__mro__", ())[: -len(torch.autograd.Function.__mro__)]
    return any(not base.__module__.startswith("gradgrad.") for base in written)


def _keeps_changing(structure: Structure, labels: Sequence[Any]) -> Untraceable:
    rest = iter(labels[structure.sizes :])
    for op, _ in structure.calls:
        own = [(next(rest), scalar) for scalar in op.scalars]
        if any(label is not None and scalar is None for label, scalar in own):
            cure = "Change it less often, or write the formula with plain arithmetic."
            return Untraceable(f"gives {op.name} a number that keeps changing", cure, op.where)
    return Untraceable("has sizes that keep changing, and cannot stay free", "Pad to a few sizes.")
