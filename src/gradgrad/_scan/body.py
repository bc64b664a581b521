"""A traced step, and the step of its derivative.

The step runs once, on stand-ins, and keeps its autograd graph. To differentiate it, autograd walks
that graph while the same tape records, so `detach`, `no_grad` and custom backwards all hold, and no
traced graph is ever differentiated. The step of each order is a slice of the one tape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.reverse import pull_back
from gradgrad._ir.graph import Graph, Node
from gradgrad._scan.tracer import StepTracer
from gradgrad._torch.hooks import as_bare_leaves


@dataclass(eq=False)
class StepBody:
    """Takes carries, slices of `xs` and invariants; gives next carries, `ys` and terms to sum.

    In a derivative the three kinds swap sides: `ys` become `xs`, and sums become invariants.
    """

    tape: StepTracer
    carries: list[Tensor]
    xs: list[Tensor]
    invariants: list[Tensor]
    next_carries: list[Tensor]
    ys: list[Tensor]
    terms: list[Tensor] = field(default_factory=list)
    draws: list[Tensor] = field(default_factory=list)  # Random values, which cannot be recomputed.
    checks: list[Node] = field(default_factory=list)
    _derivatives: dict[object, "StepDerivative"] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.carries, *self.xs, *self.invariants]

    @property
    def residuals(self) -> list[Tensor]:
        """What the derivative needs of each step, besides the inputs of the loop."""
        return [*self.carries, *self.draws]

    @property
    def outputs(self) -> list[Tensor]:
        return [*self.next_carries, *self.terms, *self.ys, *self.residuals]

    @cached_property
    def sources(self) -> list[set[int]]:
        """For each output, the inputs that it has a derivative by."""
        return self.tape.sources(self.outputs, self.inputs)

    def graph(self, residuals: bool) -> Graph:
        """The step for a `Loop`, where each sum is one more carry."""
        tape = self.tape
        with tape.session(), torch.no_grad():
            sums = [tape.like(term) for term in self.terms]
            next_sums = [total + term for total, term in zip(sums, self.terms, strict=True)]
        inputs = [*self.carries, *sums, *self.xs, *self.invariants]
        outputs = [*self.next_carries, *next_sums, *self.ys, *(self.residuals if residuals else ())]
        return tape.tape.graph(
            [*map(tape.value_of, inputs)], [*map(tape.value_of, outputs)], self.checks
        )

    def moving(self, operands: Sequence[bool]) -> set[int]:
        """The inputs that, at some step, depend on one of the marked operands of the loop."""
        moving = {index for index, marked in enumerate(operands) if marked}
        while more := {
            index
            for index in range(len(self.carries))
            if index not in moving and self.sources[index] & moving
        }:
            moving |= more
        return moving

    def derivative(self, seeded: Sequence[bool], wanted: Sequence[bool]) -> "StepDerivative":
        """The step that pulls cotangents of the `seeded` outputs back to the `wanted` inputs."""
        key = *seeded, *wanted, torch.is_grad_enabled()
        if key not in self._derivatives:
            self._derivatives[key] = self._differentiate(seeded, self.moving(wanted))
        return self._derivatives[key]

    def _differentiate(self, seeded: Sequence[bool], moving: set[int]) -> "StepDerivative":
        tape, inputs, outputs, attach = (
            self.tape,
            self.inputs,
            self.outputs,
            torch.is_grad_enabled(),
        )
        count, first_y = len(self.carries), len(self.carries) + len(self.terms)
        live = {
            index for index, given in enumerate(seeded) if given and self.sources[index] & moving
        }
        # A carry has a cotangent if anything that has one depends on it at the step after.
        while True:
            reached = moving & set().union(*(self.sources[index] for index in live))
            if not (more := {index for index in reached if index < count} - live):
                break
            live |= more
        carried = sorted(index for index in live if index < count)
        summed = sorted(index for index in live if count <= index < first_y)
        stacked = sorted(index for index in live if index >= first_y)
        targets = sorted(reached.union(carried) & moving)

        # The caller's own tensors among the inputs must run neither their hooks nor their history.
        direct = [tensor for tensor in inputs if not tape.made(tensor)]
        with as_bare_leaves(direct), tape.session() as session:
            seeds = {index: tape.like(outputs[index], attach) for index in sorted(live)}
            found = pull_back(
                [outputs[index] for index in seeds],
                [inputs[index] for index in targets],
                [*seeds.values()],
                attach=attach,
            )
            slopes = {
                i: slope for i, slope in zip(targets, found, strict=True) if slope is not None
            }
            next_carries = [
                slopes[index] if index in slopes else torch.zeros_like(seeds[index])
                for index in carried
            ]
        first_invariant = count + len(self.xs)
        by_slice = [index for index in slopes if count <= index < first_invariant]
        by_invariant = [index for index in slopes if index >= first_invariant]
        known = {id(tensor) for tensor in inputs}
        captured = [tensor for tensor in tape.captured.values() if id(tensor) not in known]
        body = StepBody(
            tape,
            carries=[seeds[index] for index in carried],
            xs=[*(seeds[index] for index in stacked), *self.residuals, *self.xs],
            invariants=[*(seeds[index] for index in summed), *self.invariants, *captured],
            next_carries=next_carries,
            ys=[slopes[index] for index in by_slice],
            terms=[slopes[index] for index in by_invariant],
            draws=session.draws,
            checks=session.checks,
        )
        return StepDerivative(
            body, carried, stacked, summed, captured, carried + by_invariant + by_slice
        )


class StepDerivative(NamedTuple):
    """A body, with where its operands come from and where its results go."""

    body: StepBody
    carried: list[int]  # The outputs whose cotangents are its carries,
    stacked: list[int]  # its first `xs`,
    summed: list[int]  # and its first invariants.
    captured: list[Tensor]  # Its last invariants: tensors that only a custom backward reads.
    gives: list[int]  # For each of its results, the input that this is the gradient of.
