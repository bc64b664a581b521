"""One trace of a function, made into a call: its guard, its step, and its effects on tensors."""

import enum
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from gradgrad._backend.source import Code, Source
from gradgrad._compile.guards import Guard
from gradgrad._compile.running import Build, Step
from gradgrad._parallel.replicas import announce
from gradgrad._torch.standins import StandIn
from gradgrad._torch.symbolic import SYMBOLIC
from gradgrad._torch.tracing import has_hooks_or_history, set_grad_enabled, storage_id, version
from gradgrad._trace.calls import entangled, entanglement, history
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.run import Run
from gradgrad._trace.stages import Session, Stage
from gradgrad._trace.state import is_value
from gradgrad._trace.structures import taken_apart
from gradgrad._trace.watcher import described

_CONSTANTS = (type, enum.Enum, torch.dtype, torch.layout, torch.memory_format)


class Variant:
    """Traces `run`, or raises. With `attach`, results have gradients."""

    def __init__(self, run: Run, build: Build, *, attach: bool) -> None:
        recorder = run.recorder
        with run.undone_afterwards():
            self._outputs: list[Tensor] = []
            self._returned: list[Tensor] = []
            self._rebuild = self._builder(run, run())
            run.inputs = [*run.placeholders, *recorder.captured.values()]
            returned, refreshed = len(self._outputs), run.refreshed()
            self._stores = [(read.key, self._position(run, read.now())) for read in refreshed]
            inputs = [*run.placeholders, *recorder.captured.values()]
            position = {id(tensor): index for index, tensor in enumerate(inputs)}
            self._returned_at = [position[id(tensor)] for tensor in self._returned]
            self._targets = [position[key] for key in run.calls.targets]
            # Batch norm, and writes through `.data`, leave the version as it was.
            self._writes = [
                (position[id(x)], self._output(x), version(x) != recorder.versions[id(x)])
                for x in (memory.source for memory in recorder.written)
                if x is not None
            ]
            self._flags = [
                (position[id(tensor)], tensor.requires_grad)
                for tensor, before in run.calls.flags.values()
                if tensor.requires_grad != before
            ]
            results = [recorder.value_of(y) for y in self._outputs]
            values = [*run.values, *recorder.captured]
            # An input that was written to is attached only if the write gave it a new history.
            outputs = [
                y if attach and y.grad_fn is not recorder.histories.get(id(y)) else None
                for y in self._outputs
            ]
            stage = Stage(
                Session(recorder),
                [*map(_leaf, inputs)],
                values,
                outputs,
                results,
                recorder.effects[:],
            )
            symbols: dict[Any, int] = {}
            self.step = Step(stage, build, symbols)
            if self.step.attached:
                with run.watcher:
                    self._trace_backward(run, returned)
        if run.refusals():
            raise run.refusals()[0]
        run.changes = [c for c in run.changes if not any(c is read for read in refreshed)]
        if run.changes:
            raise described(run.changes[0])
        sizes = recorder.shapes.sizes
        if sizes.assumes_about_data():
            raise Untraceable(
                "combines tensors whose lengths depend on data in different ways",
                "Index them with one mask, or use torch.where.",
            )
        symbols.update((s, n) for s, n in sizes.symbols.items() if sizes.resolved(s) == s)
        self.guard = Guard(run, [*inputs, *(read.owner.thing for read in refreshed)], refreshed)
        self.check = self.guard.check
        self._wrappers = run.wrappers
        self._has_effects = bool(self._writes or self._flags or self._returned_at or self._stores)
        self.has_objections = bool(self._targets or self._writes)
        self._inputs = len(inputs)

    def _trace_backward(self, run: Run, returned: int) -> None:
        step = self.step
        seeded = [i for i in step.attached if i < returned] or step.attached
        first, *others = [y for i in seeded if (y := step.stage.outputs[i]) is not None]
        values = (value for node in run.recorder.tape.nodes for value in node.results if value)
        # Float16 gradients of a unit seed may underflow before a scaler's factor can lift them.
        half = any(value.dtype is torch.float16 for value in values)
        if others or half or any(type(n) is not int or n != 1 for n in _sizes(run, first)):
            step.derivative(tuple(seeded), False)
        else:
            nodes = [first.grad_fn, *history([first])]
            step.fuse(linear=not run.calls.hooked and not any(map(_is_users_backward, nodes)))

    def _builder(self, run: Run, result: Any) -> Callable[[list[Tensor]], Any]:
        """A function from a call's tensors to a structure like `result`."""
        source = Source({})
        source.lines = [f"return {self._spelled(run, result, source)}"]
        return source.function("tensors")

    def _spelled(self, run: Run, result: Any, source: Source) -> Code:
        if isinstance(result, Tensor):
            return Code(f"tensors[{self._position(run, result)}]")
        if isinstance(result, torch.Size):
            result = torch.Size(map(int, result))
        elif isinstance(result, SYMBOLIC):
            result = dict(zip(SYMBOLIC, (int, float, bool), strict=True))[type(result)](result)
        elif (apart := taken_apart(result)) is not None:
            parts = [self._spelled(run, part, source) for part in apart[0]]
            if type(result) is dict:
                pairs = zip(map(source.name_of, result), parts, strict=True)
                return Code(f"{{{', '.join(map(':'.join, pairs))}}}")
            if type(result) in (tuple, list):
                return source.text(type(result)(parts))
            return source.call(apart[1], [parts], {})
        shared = type(result) is FunctionType and id(result) in run.state.known
        if not (is_value(result) or isinstance(result, _CONSTANTS) or shared):
            raise Untraceable(
                f"returns a {type(result).__name__}",
                "Return tensors and numbers, in tuples, lists, dicts or dataclasses.",
            )
        return source.name_of(result)

    def _position(self, run: Run, tensor: Tensor) -> int:
        """Where a call's tensors hold `tensor`. Inputs that are returned count from the end."""
        if run.recorder.cell(tensor).memory.source is tensor:
            self._returned.insert(0, tensor)
            return -len(self._returned)
        if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
            raise Untraceable(
                "returns a tensor on which it called requires_grad_()",
                "Call that outside the function, or return the tensor detached.",
            )
        return self._output(tensor)

    def _output(self, tensor: Tensor) -> int:
        if not any(tensor is output for output in self._outputs):
            self._outputs.append(tensor)
        return [id(output) for output in self._outputs].index(id(tensor))

    def objection(self, inputs: list[Tensor]) -> Untraceable | None:
        """Why this trace does not serve for `inputs`, though its guard holds."""
        inputs = inputs[: self._inputs]
        suspect = self._targets and has_hooks_or_history(inputs)
        if suspect and entangled([inputs[i] for i in self._targets], inputs):
            return entanglement()
        if self._writes:
            memories = [*map(storage_id, inputs)]
            for index, _, _ in self._writes:
                if memories.count(memories[index]) > 1 or 0 in inputs[index].stride():
                    return Untraceable(
                        "writes to a tensor that shares memory with another that it reads",
                        "Pass a clone.",
                    )
        return None

    def __call__(self, inputs: list[Any], sizes: tuple[int, ...]) -> Any:
        step, given = self.step, inputs
        for wrapper in self._wrappers:
            announce(wrapper)
        if self._has_effects:
            given = inputs[: self._inputs]
            for index, required in self._flags:
                inputs[index].requires_grad_(required)
            if step.attached:
                # The backward pass computes the forward pass again, from the old contents.
                for index, _, _ in self._writes:
                    given[index] = inputs[index].clone()
        if step.attached:
            results = step(given, sizes)
        elif torch.is_grad_enabled():
            try:
                set_grad_enabled(False)
                results = step.run(given, sizes)
            finally:
                set_grad_enabled(True)
        else:
            results = step.run(given, sizes)
        if self._has_effects:
            for index, output, counted in self._writes:
                with torch.set_grad_enabled(results[output].requires_grad):
                    (inputs[index] if counted else inputs[index].data).copy_(results[output])
            for table, (name, index) in zip(inputs[self._inputs :], self._stores, strict=True):
                table[name] = results[index]
            returned = [inputs[index] for index in self._returned_at]
            results += returned if torch.is_grad_enabled() else map(_detached, returned)
        return self._rebuild(results)


def _leaf(tensor: Tensor) -> Tensor | None:
    """What to differentiate by, for the gradient of the input `tensor` as it came in."""
    if type(tensor) is StandIn and not tensor.is_leaf:
        return getattr(tensor, "leaf", None)
    return tensor


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _sizes(run: Run, tensor: Tensor) -> list[Any]:
    return [run.recorder.shapes.sizes.settled(size) for size in tensor.shape]


def _is_users_backward(node: Any) -> bool:
    """A backward pass that a user wrote need not be linear: it may clip, or take a sign."""
    function = getattr(node, "_forward_cls", None)
    written = getattr(function, "__mro__", ())[: -len(torch.autograd.Function.__mro__)]
    return any(not base.__module__.startswith("gradgrad.") for base in written)
