"""The tracer of a step, and the border between the step's autograd graph and the caller's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradgrad._autodiff.reverse import is_differentiable
from gradgrad._effects.walk import leaf_of, nodes_below
from gradgrad._ir.graph import Node, is_random
from gradgrad._scan.steps import Unrollable
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.isolation import isolated
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.schemas import schema
from gradgrad._torch.standins import StandIn
from gradgrad._torch.tracing import traceable
from gradgrad._trace.tracer import Tracer


@dataclass
class StepEffects:
    """What one stretch of tracing did besides computing values."""

    draws: list[Tensor] = field(default_factory=list)
    checks: list[Node] = field(default_factory=list)


class StepTracer(Tracer):
    traces_step = True

    def __init__(self, parent: Tracer | None) -> None:
        super().__init__(parent)
        self._session = StepEffects()

    @contextmanager
    def session(self) -> Iterator[StepEffects]:
        self._session, start = StepEffects(), len(self.effects)
        with isolated(), traceable(), self:
            yield self._session
        self._session.checks += [node for node in self.effects[start:] if not node.results]

    def like(self, tensor: Tensor, requires_grad: bool = False, *, sliced: bool = False) -> Tensor:
        """A new input, shaped as `tensor` or as one slice of it."""
        with without_function_modes():
            new = self.placeholder(tensor.shape[sliced:], tensor.dtype, tensor.device)
            new.requires_grad = requires_grad and is_differentiable(new)
        return new

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().run(op, args, kwargs)
        if schema(op).random:
            # RReLU leaves its draws in an argument.
            given = dict(zip(schema(op).names, args, strict=False)) | kwargs
            self._keep_draws((result, [given[name] for name in schema(op).written]))
        return result

    def emit(self, op: Any, args: tuple[Any, ...], results: Sequence[Any]) -> list[Tensor]:
        traced = super().emit(op, args, results)
        if is_random(self.tape.nodes[-1]):
            self._keep_draws(traced)
        # `outer_writes` never sees a traced loop make its results, and would refuse a write to
        # one. It does see these clones.
        return [tensor.clone() for tensor in traced]

    def _keep_draws(self, result: Any) -> None:
        kept = {self.value_of(draw) for draw in self._session.draws}
        for ref in map(self.read, tensors_in(result)):
            if ref.value not in kept:
                kept.add(ref.value)
                # A tensor of its own, since dropout goes on to scale its mask in place.
                self._session.draws.append(self.tensors(ref))

    def made(self, tensor: Tensor) -> bool:
        if type(tensor) is StandIn and tensor.cell.tracer is self:
            return True
        return id(tensor) in self._cells and all(tensor is not t for t in self.captured.values())

    def sources(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[set[int]]:
        """For each of `outputs`, the places in `inputs` that its autograd graph reaches."""
        with without_function_modes():
            border = {_edge(x): place for place, x in enumerate(inputs) if x.requires_grad}
            return [self._reached(y, border) if y.requires_grad else set() for y in outputs]

    def _reached(self, output: Tensor, border: dict[object, int]) -> set[int]:
        ends: list[Any] = [_edge(output)]
        leaves = [output] if output.grad_fn is None else []
        if ends[0] not in border:
            for node in nodes_below([output.grad_fn], lambda *edge: edge not in border):
                ends += node.next_functions
                if (leaf := leaf_of(node)) is not None:
                    leaves.append(leaf)
        if any(id(x) not in border and x.requires_grad and not self.made(x) for x in leaves):
            raise Unrollable("hands a custom Function a tensor that nothing reads")
        return {border[end] for end in (*ends, *map(id, leaves)) if end in border}


def _edge(tensor: Tensor) -> object:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)
