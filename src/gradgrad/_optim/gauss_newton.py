"""`GaussNewton`: what a step does with the user's function."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgrad._ir.location import user_location
from gradgrad._optim import ranks
from gradgrad._optim.base import SecondOrder
from gradgrad._optim.marquardt import Walk
from gradgrad._optim.weights import Weights

if TYPE_CHECKING:
    from gradgrad._optim.residuals import Reading, Residuals


class GaussNewton(SecondOrder):
    """Minimises a weighted sum of squares, from the Jacobian of its residuals by the weights.

    Args:
        params: Parameters, or groups of them.
        lr: Has no effect. Trainers pass it, and their schedulers change it.
        max_iter: The most iterations in one step.
    """

    _method = "GaussNewton"

    def __init__(self, params: ParamsT, lr: float = 1.0, *, max_iter: int = 10) -> None:
        super().__init__(params, lr, max_iter=max_iter)

    def step(self, closure: Callable[[], Any]) -> Tensor:  # type: ignore[override]
        """Make up to `max_iter` iterations, and give the loss at the weights that they end on.

        `closure` computes the loss, calls `backward()` on it, and returns it. Or it calls no
        `backward()`, and returns a tensor or a pytree of tensors that should be zero. The loss is
        then the sum of their mean squares.
        """
        self._check_closure(closure)
        # The compiler takes a while to import, and most programs never come here.
        from gradgrad._optim.capture import backend_of_block, outside_blocks
        from gradgrad._optim.residuals import Residuals, mean_squares

        backend = backend_of_block()
        with outside_blocks(), torch.inference_mode(False), torch.enable_grad():
            iterations, weights = self._option("max_iter"), self._begin()
            walk, grads = Walk(weights, self._shared), [p.grad for p in weights.parameters]
            ranks.refuse_unequal(walk.accepted, self._method)
            try:
                residuals = Residuals(closure, weights, mean_squares, backend)
                loss = self._descend(residuals, walk, iterations)
            except BaseException:
                for p, grad in zip(weights.parameters, grads, strict=True):
                    p.grad = grad
                raise
            finally:
                weights.write(walk.accepted)
            self._end(loss, weights)
            return walk.accepted.new_tensor(loss)

    def _descend(self, residuals: "Residuals", walk: Walk, iterations: int) -> float:
        """Iterate on the recording of one call, and ask the function whether it still holds.

        It does not if the function's Python branches on a value, or reads the weights by a way
        that the recorder cannot see. The step then starts again, and calls it at every point.
        """
        weights, (first, linear, compiled) = walk.weights, residuals.linearised()

        def at(point: Tensor) -> "Reading":
            weights.write(point)
            return residuals.evaluated()

        def again(point: Tensor) -> Any:
            weights.write(point)
            return residuals.linearised()[1]

        def mean_loss(reading: "Reading") -> float:
            return ranks.total(reading.loss, weights.device) / ranks.rank_count()

        known = [first]
        self._first_loss(
            lambda: mean_loss(known.pop() if known else residuals.evaluated()), weights
        )
        last = None
        if not ranks.total(compiled is None, weights.device):
            assert compiled is not None
            walk.iterate(iterations, linear, compiled.linearised, compiled.residual)
            last = at(walk.accepted)
            if not _holds(last.residual, compiled.residual(walk.accepted), walk):
                walk.start_again()
                linear, last = again(walk.accepted), None
        if last is None:
            walk.iterate(iterations, linear, again, lambda point: at(point).residual)
            last = at(walk.accepted)
        if _rose_unseen(first, last, weights):
            walk.start_again()
            raise ValueError(
                f"{user_location()}: the loss rose while the squares in it fell. A part of it "
                "changes with the weights but has no gradient, such as a branch of torch.where or "
                "a detached term. Use gg.optim.Broyden, which compares the loss itself."
            )
        if self._shared["stall"]:
            # Noise that began in mid-step would otherwise pass for rounding.
            self._last_loss = None
            self._first_loss(lambda: mean_loss(residuals.evaluated()), weights)
        return mean_loss(last)


def _rose_unseen(first: "Reading", last: "Reading", weights: Weights) -> bool:
    """Whether the loss rose by a part that is no square, and was taken for a constant."""
    rise = ranks.total(last.loss - first.loss, weights.device)
    squares = ranks.total(last.squares - first.squares, weights.device)
    size = ranks.total(abs(first.loss) + first.squares, weights.device)
    # The loss may be computed in single precision, whatever the weights are.
    return min(rise, rise - squares) > 1e-3 * size


def _holds(real: Tensor, replayed: Tensor, walk: Walk) -> bool:
    """Whether, on every rank, the programs give the function's residuals but for rounding."""
    weights = walk.weights
    # Near a solution, residuals are small differences of terms of about this size.
    terms = math.sqrt(walk.scale) * walk.accepted.abs().max()
    tolerance = weights.epsilon ** (2 / 3) * (real.norm() + terms)
    agrees = real.shape == replayed.shape and bool((real - replayed).norm() <= tolerance)
    return not ranks.total(not agrees, weights.device)
