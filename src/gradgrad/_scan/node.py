"""A loop as one autograd node, whose backward is the same node over the step's derivative."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgrad._ir.graph import Loop
from gradgrad._scan.body import StepBody
from gradgrad._scan.execution import execute
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import function_mode_count


@dataclass(frozen=True)
class ScanCall:
    body: StepBody
    length: int
    reverse: bool
    recompute: bool
    residuals: bool = False


def run(plan: ScanCall, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The last carries, the sums and the stacked `ys`, from carries, `xs` and invariants."""
    attached = torch.is_grad_enabled() and (
        transforms_active() or any(operand.requires_grad for operand in operands)
    )
    if function_mode_count():
        # `apply` hides its arguments from function modes, which may need to swap them.
        operands = [torch.ops.aten.alias.default(operand) for operand in operands]
    results = _Scan.apply(replace(plan, residuals=attached), *operands)
    return results[: len(plan.body.outputs) - len(plan.body.residuals)]


class _Scan(torch.autograd.Function):
    """The residuals are results too, so that a second derivative finds its way through them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(plan: ScanCall, *operands: Tensor) -> tuple[Tensor, ...]:
        body, count = plan.body, len(plan.body.carries)
        sums = [
            torch.zeros(term.shape, dtype=term.dtype, device=term.device) for term in body.terms
        ]
        return execute(
            Loop(body.graph(plan.residuals), plan.reverse, plan.recompute),
            [*operands[:count], *sums],
            operands[count : count + len(body.xs)],
            operands[count + len(body.xs) :],
            plan.length,
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        plan, *operands = inputs
        body, ctx.plan = plan.body, plan
        if plan.residuals:
            moving = body.moving(ctx.needs_input_grad[1:])
            ctx.mark_non_differentiable(
                *(y for index, y in enumerate(output) if not body.sources[index] & moving)
            )
            ctx.set_materialize_grads(False)
            residuals = output[len(output) - len(body.residuals) :]
            ctx.save_for_backward(*residuals, *operands[len(body.carries) :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, wanted, saved = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        body = plan.body
        derivative = body.derivative([seed is not None for seed in cotangents], wanted)
        gradients: list[Tensor | None] = [None] * len(wanted)
        if derivative.gives:
            sliced = len(body.residuals) + len(body.xs)
            operands = [
                *(
                    torch.zeros_like(saved[index][0]) if seed is None else seed
                    for index, seed in enumerate(cotangents)
                    if index in derivative.carried
                ),
                *(cotangents[index] for index in derivative.stacked),
                *saved[:sliced],
                *(cotangents[index] for index in derivative.summed),
                *saved[sliced:],
                *derivative.captured,
            ]
            results = run(replace(plan, body=derivative.body, reverse=not plan.reverse), operands)
            for index, gradient in zip(derivative.gives, results, strict=True):
                gradients[index] = gradient if wanted[index] else None
        return None, *gradients
