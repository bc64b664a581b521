"""`gradient_penalty` and `jacobian_penalty`."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Literal, overload

import torch
from torch import Tensor

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.reverse import Pullback
from gradgrad._ir.location import user_location
from gradgrad._losses.norms import root, row_axes, squared_norm
from gradgrad._operators.arguments import describe, require_callable
from gradgrad._operators.pointwise import jacobian
from gradgrad._operators.primals import evaluate
from gradgrad._operators.rows import RowCheck

Reduction = Literal["mean", "sum", "none"]

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "none": lambda rows: rows,
}


@overload
def gradient_penalty(
    f: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    target: float | Tensor = ...,
    one_sided: bool = ...,
    reduction: Reduction = ...,
    return_output: Literal[False] = ...,
) -> Tensor: ...
@overload
def gradient_penalty(
    f: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    target: float | Tensor = ...,
    one_sided: bool = ...,
    reduction: Reduction = ...,
    return_output: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def gradient_penalty(
    f: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    target: float | Tensor = 0.0,
    one_sided: bool = False,
    reduction: Reduction = "mean",
    return_output: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(‖∇ₓ f(x).sum()‖ − target)²` for each row of `x`: R1 at 0, WGAN-GP at 1.

    Args:
        f: The model or function, evaluated once. It may mix rows.
        x: A batch `(N, ...)`. It counts as a constant, so no gradient flows to what made it.
        target: The norm to aim for: a number, or a tensor with one entry or one for each row.
        one_sided: Penalise only norms above `target`.
        reduction: `"mean"` or `"sum"` over the rows, or `"none"`.
        return_output: Give `(penalty, f(x))`, which saves a second forward pass.
    """
    _check_arguments("gradient_penalty", f, x, reduction)
    _check_target(target, x)

    def compute() -> Tensor | tuple[Tensor, Tensor]:
        pull = Pullback(lambda x: (_output("gradient_penalty", f, x), None), [x.detach()])
        (gradient,) = pull([torch.ones_like(pull.output)])
        rows = squared_norm(gradient, row_axes(x))
        # At a target of 0 the square needs no root, and so is smooth at a gradient of 0.
        if isinstance(target, Tensor) or target != 0:
            excess = root(rows) - target
            rows = (excess.relu() if one_sided else excess).square()
        penalty = _REDUCTIONS[reduction](rows)
        return (penalty, pull.output) if return_output else penalty

    return run_operator("gradient_penalty", compute)


def jacobian_penalty(
    f: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    samples: int | None = None,
    generator: torch.Generator | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The squared Frobenius norm of the Jacobian of `f` at each row of `x`.

    Args:
        f: From `(N, *in)` to `(N, *out)`, row by row. One that mixes rows is refused.
        x: A batch `(N, *in)`.
        samples: Estimate the norm without bias from this many random projections, at one backward
            pass each. By default it is exact.
        generator: Draws the projections.
        reduction: `"mean"` or `"sum"` over the rows, or `"none"`.
    """
    _check_arguments("jacobian_penalty", f, x, reduction)
    if samples is not None and (type(samples) is not int or samples < 1):
        error = ValueError if type(samples) is int else TypeError
        raise error(
            f"{user_location()}: `samples` is a whole number of at least 1, or None for the exact "
            f"norm, and got {samples!r}."
        )

    def exact() -> Tensor:
        matrix = jacobian(f)(x)
        return squared_norm(matrix, row_axes(matrix))

    def estimated(count: int) -> Tensor:
        pull = Pullback(row_by_row, [x])
        squares = []
        for _ in range(count):
            signs = 2 * torch.empty_like(pull.output).bernoulli_(0.5, generator=generator) - 1
            squares.append(squared_norm(pull([signs])[0], row_axes(x)))
        return sum(squares[1:], squares[0]) / count

    def row_by_row(root: Tensor) -> tuple[Tensor, None]:
        rows = RowCheck(partial(_output, "jacobian_penalty", f), [root])
        y = rows.evaluate()
        if y.ndim == 0 or y.shape[0] != x.shape[0]:
            raise ValueError(
                f"{user_location()}: jacobian_penalty needs `f` to return a row for each row of "
                f"`x`, and it returned {describe(y)} for {describe(x)}."
            )
        rows.refuse_mixing(y)
        return y, None

    return run_operator(
        "jacobian_penalty",
        lambda: _REDUCTIONS[reduction](exact() if samples is None else estimated(samples)),
    )


def _output(operator: str, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    output, _ = evaluate(operator, lambda: f(x), [x], has_aux=False)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise TypeError(
            f"{user_location()}: {operator} needs `f` to return a floating-point tensor, and it "
            f"returned {describe(output)}. Pick one, as in `lambda x: model(x).logits`."
        )
    return output


def _check_arguments(operator: str, f: object, x: object, reduction: str) -> None:
    require_callable(operator, f)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(
            f"{user_location()}: {operator} needs a floating-point tensor as `x`, and got "
            f"{describe(x)}. Convert it with `.float()`; for tokens, pass their embeddings."
        )
    if x.ndim == 0:
        raise ValueError(f"{user_location()}: {operator} needs a batch as `x`. Write `x[None]`.")
    if reduction not in _REDUCTIONS:
        raise ValueError(
            f"{user_location()}: `reduction` is 'mean', 'sum' or 'none', and got {reduction!r}."
        )


def _check_target(target: object, x: Tensor) -> None:
    if isinstance(target, Tensor):
        if target.shape not in ((), (1,), x.shape[:1]):
            raise ValueError(
                f"{user_location()}: `target` holds one norm, or one for each row as (N,), and got "
                f"{describe(target)}."
            )
    elif not isinstance(target, Real):
        raise TypeError(f"{user_location()}: `target` is a number, and got {describe(target)}.")
    elif not float(target) >= 0:
        raise ValueError(f"{user_location()}: `target` is a norm, at least 0, and got {target}.")
